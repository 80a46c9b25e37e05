"""The rows of one cached decoding step, and the `Batch` that they make."""

from dataclasses import dataclass

import numpy as np
import torch

from mdlm_megatron.diffusion.batch import SPARE_SLOT, Batch
from mdlm_megatron.diffusion.visibility import Visibility
from mdlm_megatron.inference.canvas import Canvas

FIRST_SLOT = SPARE_SLOT + 1
Integers = np.ndarray | int


@dataclass(frozen=True)
class StepRows:
    """Rows of any samples, as arrays that broadcast. Each sees the slots below `context_end`, and its own."""

    sample: np.ndarray
    token: Integers
    position: Integers
    slot: Integers
    context_end: Integers
    predicts: np.ndarray | bool

    def table(self) -> np.ndarray:
        """[6, rows]."""
        fields = vars(self).values()
        table = np.empty((len(fields), *np.broadcast(*fields).shape), np.int64)
        for line, field in zip(table, fields, strict=True):
            line[...] = field
        return table.reshape(len(fields), -1)


def pack(canvas: Canvas, *groups: StepRows) -> Batch:
    """Each sample's rows keep their order. In numpy, whose calls on small arrays cost a fraction of torch's."""
    table = np.concatenate([group.table() for group in groups], axis=1)
    table = table[:, np.argsort(table[0], kind="stable")]
    sample, place = table[0], ranks(table[0])
    grid = np.zeros((len(table) - 1, len(canvas.tokens), place.max() + 1), np.int64)
    tokens, positions, slots, context_end, predicts = grid
    slots[...] = SPARE_SLOT
    grid[:, sample, place] = table[1:]
    ranges = np.stack([np.full_like(slots, FIRST_SLOT), context_end, slots, slots + 1], axis=-1, dtype=np.int32)
    rows = np.flatnonzero(predicts)
    return Batch(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(positions),
        visibility=Visibility("ranges", torch.from_numpy(ranges)),
        rows=torch.from_numpy(rows),
        targets=torch.full(rows.shape, canvas.vocabulary.eos_id),  # any: decoding reads only the distributions
        weights=torch.zeros(len(rows)),
        trainable=torch.from_numpy(predicts.sum(1)),
        slots=torch.from_numpy(slots),
        used_slots=int(ranges.max()),
    )


def ranks(sample: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each run of a sorted array."""
    return np.arange(len(sample)) - np.searchsorted(sample, sample)
