"""The comparisons of tools/benchmark.py. Each module that it names has `run(bench)`."""
