"""A bounded folder of shards that all processes of a node share.

Its only locks are `flock`s, which end with their process, and a shard gets its name by a rename once it is whole.
So a killed job leaves nothing that blocks or misleads the next.
"""

import fcntl
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from mdlm_megatron.errors import RunError, UserError
from mdlm_megatron.stored import why_not_writable

_KEY = re.compile(r"[0-9a-f]{32}")  # nothing else in the folder is ever deleted
_POLL_SECONDS = 0.02
_DISK_MARGIN = 1 << 28  # bytes left to other programs, where dropping shards can free them


def cache_folder(named: str | None) -> Path:
    """Makes the folder."""
    folder = Path(named).expanduser() if named else Path(tempfile.gettempdir(), f"mdlm-cache-{os.getuid()}")
    if why := why_not_writable(folder):
        raise UserError(f"data.cache_dir={folder} can't be written, since {why}; choose another")
    folder.mkdir(0o777 if named else 0o700, parents=True, exist_ok=True)
    if not named and folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user; set data.cache_dir")
    return folder


class NodeCache:
    """Readers hold a shard open only while they copy a sample, so deleting one frees its room at once."""

    def __init__(self, folder: Path, limit: int, patience: float = 600) -> None:
        self.folder, self._limit, self._patience = folder, limit, patience
        self._shards, self._incoming = folder / "shards", folder / "incoming"

    def open(self, key: str) -> FileIO | None:
        try:
            file = open(f"{self._shards}/{key}", "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            return None
        with suppress(PermissionError):  # another user's, in a folder that they share
            os.utime(file.fileno())
        return file

    def discard(self, key: str) -> None:
        (self._shards / key).unlink(missing_ok=True)

    def fetch(self, key: str, name: str, room: int, make: Callable[[Path], Path], wait: bool = True) -> FileIO | None:
        """Opens the shard, which one process of the node makes while the others wait, or get None.

        `make` may use `room` bytes in the folder that it is given. If it fails, the next process tries for itself.
        """
        if room > self._limit:
            raise UserError(f"{name} needs {room / 1e9:.3g} GB, but data.cache_gb={self._limit / 1e9:g}; raise it")
        deadline, work = time.monotonic() + self._patience, self._incoming / key
        with ExitStack() as stack:
            while True:
                with self._alone(deadline, name):
                    if file := self.open(key):
                        return file
                    claims = self._live_claims()
                    if key not in claims and (free := self._limit - sum(claims.values()) - room) >= 0:
                        self._shrink_to(free, spare=sum(claims.values()) + room + _DISK_MARGIN)
                        work.mkdir()
                        claim = stack.enter_context((work / "claim").open("wb", buffering=0))
                        fcntl.flock(claim, fcntl.LOCK_EX)
                        claim.write(b"%d" % room)
                        break
                if not wait:
                    return None
                self._pause(deadline, name)
            try:
                made = make(work)
                with made.open("rb") as written:
                    os.fsync(written.fileno())
                with self._alone(time.monotonic() + self._patience, name):
                    made.replace(self._shards / key)
                    return self.open(key)
            finally:
                with self._alone(time.monotonic() + self._patience, name):
                    stack.close()
                    shutil.rmtree(work, ignore_errors=True)

    @contextmanager
    def _alone(self, deadline: float, name: str) -> Iterator[None]:
        """Held for bookkeeping only, never during a download."""
        for folder in (self._shards, self._incoming):
            folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("ab") as lock:
            while not _took(lock):
                self._pause(deadline, name)
            yield

    def _pause(self, deadline: float, name: str) -> None:
        if time.monotonic() > deadline:
            raise RunError(f"waited {self._patience:g} s for {name}: another process that uses {self.folder} is stuck")
        time.sleep(_POLL_SECONDS)

    def _live_claims(self) -> dict[str, int]:
        """The room of each download under way. Removes what dead processes left."""
        claims = {}
        for work in filter(lambda path: _KEY.fullmatch(path.name), self._incoming.iterdir()):
            with (work / "claim").open("a+b") as claim:
                if not _took(claim):
                    claim.seek(0)
                    claims[work.name] = int(claim.read())
            if work.name not in claims:
                shutil.rmtree(work)
        return claims

    def _shrink_to(self, size: int, spare: int) -> None:
        """Also until the disk has `spare` bytes free. The least recently read go first."""
        held = []
        for entry in os.scandir(self._shards):
            with suppress(FileNotFoundError):
                if _KEY.fullmatch(entry.name):
                    held.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        excess = max(sum(taken for _, taken, _ in held) - size, spare - shutil.disk_usage(self.folder).free)
        for _, taken, key in sorted(held):
            if excess <= 0:
                break
            self.discard(key)
            excess -= taken


def _took(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
