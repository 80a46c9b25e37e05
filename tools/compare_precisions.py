"""Trains a config twice, from the same weights on the same data and noise, and compares the loss curves.

python tools/compare_precisions.py configs/1b.yaml train.steps=500 train.global_batch=32 run.dir=runs/compare
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

from mdlm_megatron.config.files import load_config

WINDOWS = 10


def train(config: str, overrides: list[str], run_dir: Path, precision: str) -> list[dict[str, float]]:
    """In a process of its own, since Transformer Engine's state is global."""
    settings = [*overrides, f"run.dir={run_dir}", f"train.precision={precision}", "log.every=1"]
    if precision != "fp8":
        settings.append("fp8.attention=auto")
    command = [sys.executable, "-m", "mdlm_megatron", "train", config, *settings]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit(status)
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--precisions", nargs=2, default=["bf16", "fp8"], metavar=("REFERENCE", "OTHER"))
    parser.add_argument("--tolerance", type=float, default=0.01, help="on the last tenth's mean loss (default: 1%%)")
    options = parser.parse_args()
    folder = Path(load_config(options.config, options.overrides).run.dir)
    # The one that may be refused goes first.
    runs = [train(options.config, options.overrides, folder / name, name) for name in reversed(options.precisions)][
        ::-1
    ]
    steps = [[line for line in run if "loss" in line] for run in runs]

    print(f"{'steps':>14}{options.precisions[0]:>10}{options.precisions[1]:>10}{'gap':>9}")
    count, gap = len(steps[0]), 0.0
    for start, end in itertools.pairwise(sorted({count * index // WINDOWS for index in range(WINDOWS + 1)})):
        reference, other = (statistics.mean(line["loss"] for line in run[start:end]) for run in steps)
        gap = other / reference - 1
        print(f"{f'{start + 1}-{end}':>14}{reference:10.4f}{other:10.4f}{gap:9.2%}")
    for key, digits in (("val_nelbo", 4), ("tokens_per_s", 0)):
        values = [[line[key] for line in run if key in line] for run in runs]
        if values[0]:
            reference, other = (found[-1] if key == "val_nelbo" else statistics.median(found) for found in values)
            print(f"{key:>14}{reference:10.{digits}f}{other:10.{digits}f}{other / reference - 1:9.2%}")
    return int(abs(gap) > options.tolerance)


if __name__ == "__main__":
    sys.exit(main())
