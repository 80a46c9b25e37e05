"""checksums.json: the size and hash of every other file in a checkpoint."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from mdlm_megatron.stored import Stored

_READERS = 8


class Checksum(BaseModel, frozen=True):
    bytes: int
    xxh3_128: str


def checksums_of(folder: Path, paths: Iterable[Path]) -> dict[str, Checksum]:
    return {str(path.relative_to(folder)): Checksum(bytes=path.stat().st_size, xxh3_128=_hash(path)) for path in paths}


def _hash(path: Path) -> str:
    import xxhash

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[type-var]


class Checksums(Stored):
    FILE = "checksums.json"

    files: dict[str, Checksum]

    def damage(self, folder: Path, names: Iterable[str], read: bool = True) -> str:
        """What is wrong with the first of these files that is not as it was saved. Without `read`, by size alone."""

        def check(name: str) -> str:
            path, saved = folder / name, self.files.get(name)
            if saved is None or not path.is_file():
                return f"{path} is missing" if saved else f"{folder / self.FILE} does not list {name}"
            if (size := path.stat().st_size) != saved.bytes:
                return f"{path} has {size:,} bytes, not the {saved.bytes:,} that were saved"
            return f"{path} does not match its checksum" if read and _hash(path) != saved.xxh3_128 else ""

        with ThreadPoolExecutor(_READERS) as readers:
            return next(filter(None, readers.map(check, names)), "")
