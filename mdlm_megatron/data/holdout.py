"""Decides which text is held out for validation, by its content, so that no text is on both sides."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from mdlm_megatron.data.conversations import Conversation
from mdlm_megatron.data.long_text import LongText, chunks

_BUCKETS = 1 << 20
MIN_FRACTION = 1e-5  # some ten buckets
_SHORTEST_TO_CUT = 1 << 16


def _weigh(document: str | LongText | Conversation) -> tuple[int, int]:
    """Its bucket, and its bytes. A conversation weighs 1."""
    if isinstance(document, Conversation):
        return _weigh(document.opening)[0], 1
    if isinstance(document, str) and len(document) < _SHORTEST_TO_CUT:
        return xxhash.xxh3_64_intdigest(data := document.encode()) % _BUCKETS, len(data)
    digest, size = xxhash.xxh3_64(), 0
    for chunk in chunks(document):
        digest.update(data := chunk.encode())
        size += len(data)
    return digest.intdigest() % _BUCKETS, size


@dataclass(frozen=True)
class Holdout:
    """Equal documents hash to one bucket, and so share their fate.

    The buckets below `cutoff` are held out whole. A bucket that outweighs the whole validation share, as one
    long file does, gives the end of each of its documents instead. So does a document of over `longest` bytes.
    """

    fraction: float
    cutoff: int
    heavy: frozenset[int]
    total_bytes: int
    longest: int | None = None

    @classmethod
    def plan(cls, documents: Iterable[str | LongText | Conversation], fraction: float) -> Self:
        """Comes as near to `fraction` as whole buckets can, and holds out something."""
        sizes, whole = np.zeros(_BUCKETS, np.int64), False
        for document in documents:
            bucket, size = _weigh(document)
            sizes[bucket] += size
            whole = isinstance(document, Conversation)
        total = int(sizes.sum())
        if not fraction:
            return cls(0, 0, frozenset(), total)
        heavy = np.flatnonzero(sizes > (np.inf if whole else fraction * total))
        sizes[heavy] = 0
        held = sizes.cumsum()
        miss = np.abs(held - fraction * held[-1])
        if not len(heavy):
            miss[held == 0] = np.inf
        return cls(fraction, int(miss.argmin()) + 1, frozenset(heavy.tolist()), total)

    @classmethod
    def unseen(cls, fraction: float, stored_bytes: int) -> Self:
        """For a large corpus, which needs no first reading: 16 whole documents or more are expected in the share."""
        longest = max(int(fraction * stored_bytes / 16), _SHORTEST_TO_CUT)
        return cls(fraction, round(fraction * _BUCKETS), frozenset(), stored_bytes, longest)

    def side(self, conversation: Conversation) -> str:
        return "val" if _weigh(conversation)[0] < self.cutoff else "train"

    def split[T: (str, LongText)](self, text: T) -> Iterator[tuple[str, T]]:
        """(split, text) for each part of a document."""
        bucket, size = _weigh(text) if self.fraction else (0, 0)
        if bucket not in self.heavy and size <= (self.longest or size):
            yield "val" if bucket < self.cutoff else "train", text
            return
        held = round(len(text) * self.fraction)
        cut = len(text) - held
        # Start at a line or a word, where one is near.
        near = str(text[cut : cut + min(held // 20, 1000)])
        cut += near.find("\n") + 1 or near.find(" ") + 1
        yield from ((name, part) for name, part in (("train", text[:cut]), ("val", text[cut:])) if part)
