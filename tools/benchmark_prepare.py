"""`mdlm prepare` against the bare tokenizer on the same cores, and at ten times the input.

The bare tokenizer is timed on `encode_batch_fast` alone, with the texts in memory. The command is timed whole:
starting, reading, checking, splitting and writing. Memory is the peak over its processes together.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path

import psutil
import tokenizers
from stdlib_corpus import documents


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float = 0.0


def write_corpus(path: Path, megabytes: float) -> list[str]:
    """Documents of 1 to 20 paragraphs, 2.5 kB on average."""
    rng, paragraphs = random.Random(0), [line for text in documents() for line in text.split("\n")]
    texts, size = [], 0
    while size < megabytes * 1e6:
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="any but bytes")
    parser.add_argument("--megabytes", type=float, default=25, help="of the smaller input")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ.pop("TOKENIZERS_PARALLELISM", None)
    costs = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for times in (1, 10):
            texts = write_corpus(folder / "corpus.jsonl", times * arguments.megabytes)
            if times == 10:  # half before and half after, since a machine's speed drifts
                before = bare(folder / "1" / "tokenizer" / "tokenizer.json", texts[::2])
            costs[f"prepare, {times}x"] = command(folder / "corpus.jsonl", folder / f"{times}", arguments.tokenizer)
        after = bare(folder / "1" / "tokenizer" / "tokenizer.json", texts[1::2])
        costs["bare, 10x"] = Cost(before.wall_s + after.wall_s, before.cpu_s + after.cpu_s)
    small, large, alone = costs.values()
    ratios = {
        "speed against bare": alone.wall_s / large.wall_s,
        "the same by CPU time": alone.cpu_s / large.cpu_s,
        "the same without starting": 0.9 * alone.wall_s / (large.wall_s - small.wall_s),
        "time at 10x": large.wall_s / small.wall_s,
        "memory at 10x": large.peak_mb / small.peak_mb,
    }
    if arguments.json:
        print(json.dumps({"costs": {name: asdict(cost) for name, cost in costs.items()}, "ratios": ratios}))
    else:
        print(f"{arguments.tokenizer}, 1x = {arguments.megabytes:g} MB, {len(os.sched_getaffinity(0))} cores")
        for name, cost in costs.items():
            memory = f"{cost.peak_mb:6.0f} MB" if cost.peak_mb else ""
            print(f"  {name:<26} {cost.wall_s:7.1f} s {cost.cpu_s:7.1f} CPU s {memory}")
        print("\n".join(f"  {name:<26} {ratio:7.2f}" for name, ratio in ratios.items()))
