"""`mdlm prepare` against the bare tokenizer on the same cores, and at ten times the input.

The bare tokenizer is timed on `encode_batch_fast` alone, with the texts in memory. The command is timed whole:
starting, reading, checking, splitting and writing. Memory is the peak over its processes together.
"""

import json
import os
import random
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import psutil
import tokenizers
from stdlib_corpus import documents

from benchmarks.bench import Bench
from benchmarks.measure import Comparison, Figure, Measurement

_TOKENIZER = "openai-community/gpt2"
_BYTES = 25_000_000  # of the smaller input


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float | None = None


def write_corpus(path: Path, least: int) -> list[str]:
    """Documents of 1 to 20 paragraphs, 2.5 kB on average."""
    rng, paragraphs = random.Random(0), [line for text in documents() for line in text.split("\n")]
    texts, size = [], 0
    while size < least:
        texts.append("\n".join(rng.choices(paragraphs, k=rng.randint(1, 20))))
        size += len(texts[-1])
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return texts


def bare(tokenizer: Path, texts: list[str]) -> Cost:
    backend = tokenizers.Tokenizer.from_file(str(tokenizer))
    wall, cpu = time.perf_counter(), time.process_time()
    for batch in batched(texts, 1000):
        backend.encode_batch_fast(list(batch), add_special_tokens=False)
    return Cost(time.perf_counter() - wall, time.process_time() - cpu)


def command(source: Path, out: Path, tokenizer: str) -> Cost:
    line = ["-m", "mdlm_megatron", "prepare", str(source), f"--out={out}", f"--tokenizer={tokenizer}", "--seq-len=4096"]
    wall, cpu, peak = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), 0
    with psutil.Popen([sys.executable, *line], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.25)  # looking takes time from the cores that are measured
    if process.returncode:
        raise SystemExit(process.returncode)
    return Cost(time.perf_counter() - wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu, peak / 1e6)


def run(bench: Bench) -> Iterator[Comparison]:
    """One round, since it takes minutes."""
    os.environ.pop("TOKENIZERS_PARALLELISM", None)
    folder, size = bench.folder, bench.scaled(_BYTES)
    corpus, stored = folder / "corpus.jsonl", folder / "1" / "tokenizer" / "tokenizer.json"
    write_corpus(corpus, size)
    small = command(corpus, folder / "1", _TOKENIZER)
    texts = write_corpus(corpus, 10 * size)
    # Half before and half after, since a machine's speed drifts.
    before, large, after = (
        bare(stored, texts[::2]),
        command(corpus, folder / "10", _TOKENIZER),
        bare(stored, texts[1::2]),
    )
    alone = Cost(before.wall_s + after.wall_s, before.cpu_s + after.cpu_s)
    costs = {"prepare, 1x": small, "prepare, 10x": large, "the bare tokenizer, 10x": alone}
    figures = [
        Figure("speed against the bare tokenizer", alone.wall_s / large.wall_s, at_least=0.8),
        Figure("the same by CPU time", alone.cpu_s / large.cpu_s),
        Figure("the same without starting", 0.9 * alone.wall_s / (large.wall_s - small.wall_s)),
        Figure("time at 10x", large.wall_s / small.wall_s),
        Figure("memory at 10x", (large.peak_mb or 0) / (small.peak_mb or 1)),
    ]
    results = {name: Measurement([cost.wall_s], cost.peak_mb) for name, cost in costs.items()}
    cores = len(os.sched_getaffinity(0))
    yield Comparison(f"Preparing with {_TOKENIZER}: 1x = {size / 1e6:g} MB, {cores} cores", results, figures)
