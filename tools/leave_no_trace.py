"""Runs a command with a home and a temporary folder of its own, and fails if it leaves anything behind.

    python tools/leave_no_trace.py pytest

It looks for processes, shared memory, temporary files and new files in the checkout. It names and removes only what
the command made. `{scratch}` in an argument stands for a folder that the command may fill.
"""

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_SHARED_MEMORY = Path("/dev/shm")
# No one else uses this mask, so a new file's mode tells whether the command made it.
_UMASK, _OUR_MODES = 0o062, (0o004, 0o015)
# These are meant to outlive a job: the shard cache, torchrun's logs and torch.compile's cache.
_LASTING = ("mdlm-cache-", "torchelastic_", "torchinductor_")
_GRACE_SECONDS = float(os.environ.get("MDLM_GRACE_SECONDS", "10"))
_PR_SET_CHILD_SUBREAPER = 36


def paths() -> set[Path]:
    """Everything in the working directory, and the top of the folders that all programs share."""
    found = {path for top in {Path.home(), Path(tempfile.gettempdir()), Path("/tmp")} for path in top.glob("*")}
    for folder, folders, files in Path.cwd().walk():
        folders[:] = [name for name in folders if name != ".git"]
        found.update(folder / name for name in folders + files)
    return found | set(_SHARED_MEMORY.iterdir())


def has_our_mode(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.lstat().st_mode & 0o077 in _OUR_MODES
    return False


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def inodes_in_use() -> Iterator[int]:
    """Of the shared memory that the command has open or mapped. A semaphore is mapped under another name."""
    for process in descendants():
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
            yield from (int(line.split()[4]) for line in lines if f" {_SHARED_MEMORY}/" in line)
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if link.readlink().parent == _SHARED_MEMORY:
                        yield link.stat().st_ino


def reap() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended


def watch(pid: int) -> tuple[int, set[Path]]:
    """Returns the exit status, and the shared memory that was seen in the command's hands: its mode tells nothing."""
    seen, ours = set(_SHARED_MEMORY.iterdir()), set()
    while (status := dict(reap()).get(pid)) is None:
        time.sleep(0.05)
        if new := (now := set(_SHARED_MEMORY.iterdir())) - seen:
            used = set(inodes_in_use())
            for path in new:
                with contextlib.suppress(OSError):
                    ours |= {path} if path.stat().st_ino in used else set()
        seen, ours = now, ours & now
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code, ours


def end_processes() -> list[str]:
    """Servers that follow their parent get a moment to do so."""
    deadline = time.monotonic() + _GRACE_SECONDS
    left: dict[int, str] = {}
    while list(reap()) or descendants():
        for process in descendants() if time.monotonic() > deadline else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                left.setdefault(process.pid, f"process {process.pid}: {' '.join(process.cmdline())}")
                process.kill()
        time.sleep(0.05)
    return list(left.values())


def run(command: list[str], scratch: Path) -> tuple[int, list[str]]:
    before = paths()
    own = {"HOME": scratch / "home", "TMPDIR": scratch / "tmp"}
    for folder in own.values():
        folder.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    environment |= {name: str(folder) for name, folder in own.items()} | {"PYTHONDONTWRITEBYTECODE": "1"}
    environment["HYPOTHESIS_STORAGE_DIRECTORY"] = str(scratch / "hypothesis")

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # daemons and orphans stay our descendants
    os.umask(_UMASK)
    signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the command too
    pid = os.posix_spawnp(command[0], [part.replace("{scratch}", str(scratch)) for part in command], environment)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: os.kill(pid, signal.SIGINT))
    status, shared = watch(pid)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    processes = end_processes()
    files = {path for path in paths() - before if path in shared or has_our_mode(path)}
    files |= {path for path in own["TMPDIR"].iterdir() if not path.name.startswith(_LASTING)}
    tops = sorted(path for path in files if path.parent not in files)
    for path in tops:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    return status, [*processes, *map(str, tops)]


def main(command: list[str]) -> int:
    if not command or not shutil.which(command[0]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="t") as scratch:  # short, as the paths of sockets must be
        status, left = run(command, Path(scratch))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU time; left behind: {'' if left else 'nothing'}")
    print("".join(f"  {item}\n" for item in left), end="")
    return status or int(bool(left))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
