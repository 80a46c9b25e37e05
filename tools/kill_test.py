"""Kills a run again and again at seeded random moments, and checks that it ends in the weights of an untouched one.

Every other kill comes while a checkpoint is being written. The victim is one rank or the whole job.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch.distributed import checkpoint

from mdlm_megatron.checkpoint.folder import step_folders
from mdlm_megatron.checkpoint.index import saved_shapes
from mdlm_megatron.data.documents import Corpus
from mdlm_megatron.data.prepare import prepare

_CONFIG = Path(__file__).parents[1] / "configs" / "tiny.yaml"
_MODEL = ["model.layers=2", "model.hidden=64", "train.global_batch=8", "train.micro_batch=null", "eval.samples=8"]
_RHYTHM = ["checkpoint.every=3", "checkpoint.keep_last=2", "eval.every=5", "log.every=1", "parallel.timeout_minutes=5"]
_STEPS_PER_KILL = 12


def logged(run: Path) -> list[tuple[int, float, float]]:
    """(step, loss, gradient norm or validation bound) of each whole line."""
    path = run / "metrics.jsonl"
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [(line["step"], line.get("loss", 0), line.get("grad_norm") or line["val_nelbo"]) for line in lines]


def final_tensors(run: Path) -> dict[str, torch.Tensor]:
    folder = next(iter(step_folders(run).values()))
    tensors = {name: torch.empty(shape) for name, shape in saved_shapes(folder).items()}
    checkpoint.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def kill_once(command: list[str], run: Path, during_save: bool, rng: random.Random) -> tuple[str, bool]:
    """Returns what happened, and whether an unfinished checkpoint was left."""

    def saving() -> set[Path]:
        return set((run / "checkpoints").glob(".step-????????.partial"))

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            if job.poll() is not None:
                sys.exit(f"the job ended by itself, with status {job.returncode}; see {run.parent / 'log'}")
            time.sleep(0.001)

    def starts() -> int:
        return len(history.read_bytes()) if history.exists() else 0

    history = run / "history.jsonl"
    before, target = starts(), max(step_folders(run), default=0) + rng.randint(1, _STEPS_PER_KILL // 2)
    environment = os.environ | {"TMPDIR": str(run.parent)}  # a killed launcher leaves its temporary folder
    with (run.parent / "log").open("a") as log:
        job = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, env=environment)
    try:
        wait_for(lambda: starts() > before)
        processes = psutil.Process(job.pid).children(recursive=True)
        ranks = [process for process in processes if process.ppid() != job.pid]
        stale = saving()
        wait_for(lambda: any(step >= target for step, _, _ in logged(run)))
        if during_save:
            wait_for(lambda: saving() - stale)
        time.sleep(rng.uniform(0, 0.02 if during_save else 0.1))
        whole_job = not ranks or rng.random() < 0.5
        if not whole_job:
            rng.choice(ranks).kill()
            job.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    torn = bool(saving() - stale)
    what = f"{'the job' if whole_job else 'one rank'} at step {logged(run)[-1][0]}"
    return f"{what}{', during a save' * torn}; checkpoints {sorted(step_folders(run))}", torn


def main(folder: Path, options: argparse.Namespace) -> None:
    rng, corpus = random.Random(options.seed), folder / "corpus.jsonl"
    texts = (" ".join(str(rng.randrange(1000)) for _ in range(30)) for _ in range(500))
    corpus.write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
    prepare(Corpus([corpus]), folder / "data", "bytes", 32, val_fraction=0.05)

    def command(run: Path) -> list[str]:
        paths = [
            f"data.path={folder / 'data'}",
            f"run.dir={run}",
            f"train.steps={_STEPS_PER_KILL * options.kills + 24}",
        ]
        return [
            sys.executable,
            "-m",
            "mdlm_megatron",
            "train",
            str(_CONFIG),
            *paths,
            *_MODEL,
            *_RHYTHM,
            *options.layout,
        ]

    killed, untouched, torn = folder / "killed", folder / "untouched", 0
    for number in range(options.kills):
        what, during_save = kill_once(command(killed), killed, number % 2 == 1, rng)
        torn += during_save
        print(f"kill {number + 1}: {what}", flush=True)
    for run in (killed, untouched):
        subprocess.run(command(run), check=True, stdout=subprocess.DEVNULL)
    if logged(killed) != logged(untouched):
        sys.exit("the metrics differ")
    torch.testing.assert_close(final_tensors(killed), final_tensors(untouched), rtol=0, atol=0)
    print(f"{options.kills} kills, {torn} of them during a save: metrics, weights and moments are equal, bit for bit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="an empty folder to work in, which is kept")
    parser.add_argument("layout", nargs="*", default=["parallel.dp=2"], help="default: parallel.dp=2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.dir or Path(scratch), arguments)
