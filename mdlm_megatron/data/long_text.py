"""A text file that is too long to hold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mdlm_megatron.textfile import read_chunks

LONG = 1 << 22  # characters


@dataclass(frozen=True)
class LongText:
    """A slice of the file's text, which is its first `kept` characters and a line end. Each use reads the file."""

    path: Path
    kept: int
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, span=self.span[part])

    def __str__(self) -> str:
        return "".join(self.chunks())

    def chunks(self) -> Iterator[str]:
        at, end = 0, min(self.span.stop, self.kept)
        for chunk in read_chunks(self.path):
            if at >= end:
                break
            if part := chunk[max(self.span.start - at, 0) : end - at]:
                yield part
            at += len(chunk)
        if self.kept in self.span:
            yield "\n"


def read_document(path: Path) -> str | LongText:
    """Editors differ in how a file ends, so it always ends in one line end here. A blank file gives ""."""
    held, length, kept = [], 0, 0
    for chunk in read_chunks(path):
        if stripped := len(chunk.rstrip()):
            kept = length + stripped
        if length <= LONG:
            held.append(chunk)
        length += len(chunk)
    if kept > LONG:
        return LongText(path, kept, range(kept + 1))
    return "".join(held)[:kept] + "\n" if kept else ""


def chunks(text: str | LongText) -> Iterator[str]:
    if isinstance(text, LongText):
        return text.chunks()
    return (text[start : start + LONG] for start in range(0, len(text), LONG))
