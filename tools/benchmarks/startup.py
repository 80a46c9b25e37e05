"""How long `mdlm --help` takes, beside a Python that does nothing."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.bench import Bench
from benchmarks.measure import Comparison, Figure, Measurement, compare

_COMMANDS = {"python": ["-c", ""], "mdlm --help": ["-m", "mdlm_megatron", "--help"]}


def run(bench: Bench) -> Iterator[Comparison]:
    start = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    works = {name: partial(start, [sys.executable, *words]) for name, words in _COMMANDS.items()}
    found, _ = compare(works, torch.device("cpu"), bench.repeats)
    results = {name: Measurement(result.times_s) for name, result in found.items()}
    yield Comparison("Start-up", results, [Figure("seconds to help", results["mdlm --help"].median_s, at_most=0.5)])
