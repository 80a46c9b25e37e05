"""Decides which text is held out for validation, by its content, so that no text is on both sides."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

_BUCKETS = 1 << 20
MIN_FRACTION = 1e-5  # some ten buckets


def _bucket(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode()) % _BUCKETS


@dataclass(frozen=True)
class Holdout:
    """Equal documents hash to one bucket, and so share their fate.

    The buckets below `cutoff` are held out whole. A bucket that outweighs the whole validation share, as one
    long file does, gives the end of each of its documents instead.
    """

    fraction: float
    cutoff: int
    heavy: frozenset[int]
    total_bytes: int

    @classmethod
    def plan(cls, documents: Iterable[str], fraction: float) -> Self:
        sizes = np.zeros(_BUCKETS, np.int64)
        for text in documents:
            sizes[_bucket(text)] += len(text.encode())
        total = int(sizes.sum())
        if not fraction:
            return cls(0, 0, frozenset(), total)
        heavy = np.flatnonzero(sizes > fraction * total)
        sizes[heavy] = 0
        held = sizes.cumsum()
        miss = np.abs(held - fraction * held[-1])
        if not len(heavy):
            miss[held == 0] = np.inf
        return cls(fraction, int(miss.argmin()) + 1, frozenset(heavy.tolist()), total)

    def split(self, text: str) -> Iterator[tuple[str, str]]:
        """(split, text) for each part of a document."""
        bucket = _bucket(text)
        if bucket not in self.heavy:
            yield "val" if bucket < self.cutoff else "train", text
            return
        held = round(len(text) * self.fraction)
        cut = len(text) - held
        # Start at a line or a word, where one is near.
        for separator in "\n ":
            if (found := text.find(separator, cut, cut + min(held // 20, 1000))) >= 0:
                cut = found + 1
                break
        yield from ((name, part) for name, part in (("train", text[:cut]), ("val", text[cut:])) if part)
