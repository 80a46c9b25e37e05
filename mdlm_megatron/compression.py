"""Opens a user's file as bytes, whether or not it is compressed."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from mdlm_megatron.errors import UserError

_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # pzstd begins with a skippable frame
_BZIP2 = re.compile(rb"BZh[1-9]1AY&SY")


def content_suffix(path: Path) -> str:
    """`.json` for `A.JSON.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path).suffix.lower()


def open_file(path: Path) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def unpacked(raw: io.BufferedReader) -> Iterator[Any]:
    """Goes by the first bytes, since downloads often unpack a file and keep its name."""
    start = raw.peek(10)
    if not start and Path(raw.name).suffix.lower() in _SUFFIXES:
        raise BrokenArchive(raw.name, EOFError()) from EOFError()
    damage: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error)
    stream: Any = raw
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=raw)
    elif _ZSTD.match(start):
        stream, damage = io.BufferedReader(_Zstd(raw)), (*damage, import_module("zstandard").ZstdError)
    elif _BZIP2.match(start):
        stream = import_module("bz2").BZ2File(raw)
    elif start.startswith(b"\xfd7zXZ\0"):
        lzma = import_module("lzma")
        stream, damage = lzma.LZMAFile(raw), (*damage, lzma.LZMAError)
    try:
        yield stream
    except damage as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"cannot read {raw.name}: {error.strerror}") from error
        raise BrokenArchive(raw.name, error) from error


class BrokenArchive(UserError):
    def __init__(self, name: str, error: BaseException, after_line: int = 0) -> None:
        what = "is cut off" if isinstance(error, EOFError) else f"is damaged ({error})"
        place = f", after line {after_line}" if after_line else ""
        super().__init__(f"{name}{place}: the archive {what}; fetch it again, or leave it out")


class _Zstd(io.RawIOBase):
    """The library's own reader takes a cut-off file for a whole one."""

    def __init__(self, raw: io.BufferedReader) -> None:
        import zstandard

        self._raw, self._codec = raw, zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame, self._ready = self._codec.decompressobj(), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            # Small reads, since four bytes may unpack to 128 KiB.
            packed = self._frame.unused_data or self._raw.read(4096)
            if not packed:
                if self._frame.eof:
                    return 0
                raise EOFError
            if self._frame.eof:
                self._frame = self._codec.decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count
