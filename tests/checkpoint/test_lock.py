"""A live job keeps its run directory, and a dead one does not."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import time

import pytest

from mdlm_megatron.checkpoint import lock
from mdlm_megatron.checkpoint.lock import RunLock, holder
from mdlm_megatron.errors import RunError, UserError

HOLD = """
import socket, sys
from pathlib import Path
from mdlm_megatron.checkpoint import lock
lock.BEAT_SECONDS = 0.05
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
with lock.RunLock(Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)


def no_locks(*_):
    raise OSError(errno.ENOSYS, "as on Lustre without flock")


@pytest.mark.parametrize("where", ["here", "another node", "no file locks"])
def test_a_holder_is_respected_until_it_is_killed(tmp_path, monkeypatch, where):
    if where == "no file locks":
        monkeypatch.setattr(fcntl, "flock", no_locks)
    arguments = [sys.executable, "-c", HOLD, str(tmp_path), "n2" * (where == "another node")]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(UserError, match=f"in use by a live job .*process {job.pid} on"), RunLock(tmp_path):
            pass
        job.kill()
    assert (tmp_path / "lock").exists()
    with RunLock(tmp_path):
        assert f"process {os.getpid()} on" in holder(tmp_path)
    assert not holder(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_dead_nodes_file_lock_does_not_block_and_its_job_can_not_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 3600)  # so the holder is silent, as a suspended one is
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lock.socket, "gethostname", lambda: "n2")
        suspended = RunLock(tmp_path)
    with suspended:
        suspended.check()
        os.utime(tmp_path / "lock", (0, time.time() - 700))
        successor = RunLock(tmp_path).__enter__()
        with pytest.raises(RunError, match="another job has taken over"):
            suspended.check()
        assert json.loads((tmp_path / "lock").read_text())["host"] != "n2"
        successor.__exit__()
        with pytest.raises(RunError, match="another job has taken over"):
            suspended.check()
