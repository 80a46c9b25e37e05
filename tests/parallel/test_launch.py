"""A rank that dies takes the others down, with its own error on screen and no process left."""

import contextlib
import gc
import multiprocessing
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


def surroundings(_):
    return [os.environ.get(name) for name in ("MDLM_OLD", "MDLM_NEW")], gc.isenabled(), set(sys.modules)


def test_ranks_have_the_launchers_present_variables_and_collect_garbage(monkeypatch):
    monkeypatch.setenv("MDLM_OLD", "old")
    assert on_ranks(surroundings, dp=2)[:2] == (["old", None], True)
    monkeypatch.delenv("MDLM_OLD")
    monkeypatch.setenv("MDLM_NEW", "new")
    assert on_ranks(surroundings, dp=2)[:2] == ([None, "new"], True)


def test_ranks_import_no_library_that_only_slows_their_start():
    unused = {"sklearn", "transformers", "wandb"} | (set() if torch.cuda.device_count() else {"torch._inductor.graph"})
    assert not unused & on_ranks(surroundings, dp=2)[2]


def name_of_a_lock(_):
    return multiprocessing.RLock()._semlock.name


def test_a_ranks_locks_have_no_name_that_could_outlive_it():
    assert on_ranks(name_of_a_lock, dp=2) is None


def network_threads(_):
    return [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()].count("gloo_tcp_loop\n")


def test_all_groups_of_a_rank_share_one_network_thread():
    assert on_ranks(network_threads, tp=2) == 1


def test_a_users_process_keeps_torchs_own_class_of_groups():
    from torch.distributed import ProcessGroupGloo, distributed_c10d

    on_ranks(network_threads)
    assert distributed_c10d.ProcessGroupGloo is ProcessGroupGloo


def test_killing_the_launcher_leaves_no_orphan_and_the_run_resumes(data, tmp_path, tmp_path_factory):
    settings = ("train.steps=40", "parallel.dp=2")
    temporary = tmp_path_factory.mktemp("t")  # short, as it holds a socket
    run = tmp_path / "a run with 'quotes' and $signs"
    arguments = [sys.executable, "-m", "mdlm_megatron", *command(data, run, *settings)]
    with subprocess.Popen(arguments, env=os.environ | {"TMPDIR": str(temporary)}) as launcher:
        try:
            wait_until(lambda: (run / "checkpoints" / "step-00000004").exists() or launcher.poll() is not None)
            started = descendants(launcher.pid)
        finally:
            launcher.kill()
    assert len(started) >= 2
    wait_until(lambda: not any(map(alive, started)))
    assert not list(temporary.glob("mdlm-*"))
    assert not (run / "checkpoints" / "step-00000040").exists()
    assert curves(train(data, run, *settings)) == curves(train(data, tmp_path / "straight", *settings))
