"""A rank that dies takes the others down, with its own error on screen and no process left."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mdlm_megatron.errors import RunError, UserError
from tests.ranks import on_ranks
from tests.runs import command, curves, train


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def descendants(pid):
    children = [int(c) for task in Path(f"/proc/{pid}/task").iterdir() for c in (task / "children").read_text().split()]
    return children + [below for child in children for below in descendants(child)]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def rank_two_fails(world, how, folder):
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if world.rank == 2:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "memory":
            torch.empty(2**50)
        raise (UserError if how == "mistake" else ZeroDivisionError)("the real cause")
    if world.rank == 1:
        time.sleep(3600)
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("bug", RunError, r"(?s)^rank 2 failed:.*in rank_two_fails.*ZeroDivisionError: the real cause"),
        ("mistake", UserError, "^the real cause$"),
        ("memory", RunError, "^rank 2 ran out of memory; lower train.micro_batch"),
        ("killed", RunError, "^rank 2 was killed by SIGKILL"),
    ],
)
def test_the_failed_rank_is_blamed_and_the_others_end(tmp_path, how, kind, message):
    with pytest.raises(kind, match=message):
        on_ranks(rank_two_fails, how, tmp_path, dp=4)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 4
    assert not any(map(alive, pids))


def test_killing_the_launcher_leaves_no_orphan_and_the_run_resumes(data, tmp_path):
    settings = ("train.steps=40", "parallel.dp=2")
    run = tmp_path / "a run with 'quotes' and $signs"
    arguments = [sys.executable, "-m", "mdlm_megatron", *command(data, run, *settings)]
    with subprocess.Popen(arguments, env=os.environ | {"TMPDIR": str(tmp_path)}) as launcher:
        try:
            wait_until(lambda: (run / "checkpoints" / "step-00000004").exists() or launcher.poll() is not None)
            started = descendants(launcher.pid)
        finally:
            launcher.kill()
    assert len(started) >= 2
    wait_until(lambda: not any(map(alive, started)))
    assert not (run / "checkpoints" / "step-00000040").exists()
    assert curves(train(data, run, *settings)) == curves(train(data, tmp_path / "straight", *settings))
