"""What a shard's bytes must be, and where they come from."""

import hashlib
import os
from io import FileIO
from typing import NamedTuple

from mdlm_megatron.data.digest import digest_of
from mdlm_megatron.data.remote import is_remote
from mdlm_megatron.errors import UserError


class Damaged(UserError):
    """A file is not what its index says."""


class ShardFile(NamedTuple):
    """`size` and `checksum` are of the bytes as they are read, after decompression."""

    location: str
    size: int
    checksum: tuple[str, str] | None = None  # the algorithm and its value
    compression: str | None = None
    compressed_size: int = 0
    offset: int | None = None  # where the shard is a part of a larger file
    version: str = ""  # tells it from what was at that location before, where no checksum does

    @property
    def in_place(self) -> bool:
        return not self.compression and not is_remote(self.location)

    @property
    def key(self) -> str:
        return digest_of(repr(tuple(self)))

    def matches(self, file: FileIO) -> bool:
        if os.fstat(file.fileno()).st_size != self.size:
            return False
        if not self.checksum:
            return True
        import xxhash

        algorithm, value = self.checksum
        return hashlib.file_digest(file, getattr(xxhash, algorithm, algorithm)).hexdigest() == value


def damaged(location: str) -> Damaged:
    there = is_remote(location) or os.path.exists(location)
    what = "differs from what its index describes" if there else "is missing"
    return Damaged(f"{location} {what}; restore it, or prepare the data again")
