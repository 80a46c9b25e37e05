"""The check that `make test` runs under."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

TOOL = [sys.executable, Path(__file__).parents[1] / "tools" / "leave_no_trace.py", sys.executable, "-c"]

UNTIDY = """
import _multiprocessing, os, subprocess, sys, tempfile, time
from pathlib import Path
semaphore = _multiprocessing.SemLock(1, 1, 1, "/" + sys.argv[1], False)
Path("kept/cache").mkdir()
Path("kept/cache/file").touch()
tempfile.mkdtemp(prefix="forgotten-")
daemon = subprocess.Popen(["sleep", "600"], env={}, start_new_session=True, stdout=subprocess.DEVNULL)
print(daemon.pid, flush=True)
sys.stdin.readline()
time.sleep(2)  # shared memory is told by who holds it
"""

TIDY = """
import sys, tempfile
from pathlib import Path
(Path.home() / ".cache").mkdir()
Path(sys.argv[1], "file").touch()
with tempfile.TemporaryDirectory():
    sys.exit(int(sys.argv[2]))
"""


@pytest.fixture
def options(tmp_path):
    for name in ("checkout/kept", "home", "tmp"):
        (tmp_path / name).mkdir(parents=True)
    own = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp"), "MDLM_GRACE_SECONDS": "0"}
    return {"cwd": tmp_path / "checkout", "env": os.environ | own, "stdout": subprocess.PIPE, "text": True}


def everything_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_what_the_command_left_is_named_and_removed_and_what_others_made_is_not(tmp_path, options):
    name = uuid.uuid4().hex
    ours, theirs = Path("/dev/shm", f"sem.{name}"), Path("/dev/shm", f"other-{name}")
    with subprocess.Popen([*TOOL, UNTIDY, name], stdin=subprocess.PIPE, **options) as tool:
        try:
            daemon = int(tool.stdout.readline())
            assert ours.exists()
            for path in (theirs, tmp_path / "checkout/kept/other", tmp_path / "home/other", tmp_path / "tmp/other"):
                path.touch(0o600)
            report, _ = tool.communicate("\n")
            assert theirs.exists() and not ours.exists()
        finally:
            theirs.unlink(missing_ok=True)
    assert tool.returncode == 1
    named = report.splitlines()[1:]
    assert len(named) == 4, report
    for part in (f"process {daemon}: sleep 600", str(ours), "checkout/kept/cache", "forgotten-"):
        assert any(part in line for line in named), report
    assert not psutil.pid_exists(daemon)
    assert everything_in(tmp_path) == {
        *("checkout", "checkout/kept", "checkout/kept/other"),
        *("home", "home/other", "tmp", "tmp/other"),
    }


@pytest.mark.parametrize("status", [0, 3])
def test_a_tidy_command_keeps_its_status_and_may_fill_its_own_folders(tmp_path, options, status):
    before = everything_in(tmp_path)
    done = subprocess.run([*TOOL, TIDY, "{scratch}", str(status)], **options)
    assert (done.returncode, done.stdout.endswith("left behind: nothing\n")) == (status, True)
    assert everything_in(tmp_path) == before
