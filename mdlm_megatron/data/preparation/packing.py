"""Pads fine-tuning examples, and packs them into rows."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mdlm_megatron.data.preparation.shards import encode_sample

ROOM = 10.0


class Example(NamedTuple):
    given: np.ndarray
    answer: np.ndarray  # ends in the end-of-text token
    text_bytes: int


def draw_pads(examples: Sequence[Example], room: float, seq_len: int, seed: int) -> np.ndarray:
    """How many more end-of-text tokens follow each answer. With them it takes up to `room` times its own length.

    One more than the number is log-uniform: every scale of spare room is as common, and large ones stay rare enough
    not to drown the answers.
    """
    given, answer = np.array([(len(example.given), len(example.answer)) for example in examples]).T
    most = np.minimum(np.floor((room - 1) * answer), seq_len - given - answer)
    uniforms = np.random.Generator(np.random.PCG64(seed)).random(len(examples))
    return np.minimum((most + 2) ** uniforms - 1, most).astype(np.int64)


def best_fit(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """The items of each row. Longest first, each goes to the fullest row that has room."""
    rows: list[list[int]] = []
    by_room: dict[int, list[int]] = {}
    rooms: list[int] = []
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        if (at := bisect_left(rooms, lengths[item])) == len(rooms):
            room, row = seq_len, len(rows)
            rows.append([])
        else:
            room, row = rooms[at], by_room[rooms[at]].pop()
            if not by_room[room]:
                del by_room[room], rooms[at]
        rows[row].append(item)
        if (left := room - lengths[item]) not in by_room:
            insort(rooms, left)
        by_room.setdefault(left, []).append(row)
    return rows


def pack(examples: Sequence[Example], pads: np.ndarray, seq_len: int, dtype: np.dtype) -> list[bytes]:
    """Stored samples, as `Examples` reads them."""
    padded = [
        np.concatenate([given, answer, answer[-1:].repeat(count)], dtype=dtype, casting="unsafe")
        for (given, answer, _), count in zip(examples, pads, strict=True)
    ]
    rows = []
    for items in best_fit(list(map(len, padded)), seq_len):
        ends = np.cumsum([len(padded[item]) for item in items])
        answers = ends - [len(examples[item].answer) + pads[item] for item in items]
        spans = np.stack([answers, ends], axis=1).astype(np.uint32)
        rows.append(encode_sample([spans, np.concatenate([padded[item] for item in items])]))
    return rows
