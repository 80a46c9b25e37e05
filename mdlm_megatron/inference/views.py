"""How each decoder shows the canvas to the model: which rows go in at a step, and what stays in the KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from mdlm_megatron.diffusion.batch import SPARE_SLOT, Batch
from mdlm_megatron.diffusion.mdlm import bidirectional
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.diffusion.visibility import Visibility
from mdlm_megatron.inference.canvas import Canvas

_FIRST = SPARE_SLOT + 1
Integers = np.ndarray | int


class View(Protocol):
    slots: int  # of the KV cache; 0 for none

    def batch(self, asked: np.ndarray) -> Batch:
        """One predicting row for each position in `asked` [b, L], by sample and position. Called once per step."""


@dataclass(frozen=True)
class _Rows:
    """Rows of any samples, as flat arrays. Each sees the slots below `context_end`, and its own."""

    sample: np.ndarray
    token: Integers
    position: Integers
    slot: Integers
    context_end: Integers
    predicts: np.ndarray | bool


def _any_target(canvas: Canvas) -> torch.Tensor:
    """Decoding reads the rows' distributions, and never their targets."""
    return torch.tensor(canvas.vocabulary.eos_id)


def _pack(canvas: Canvas, *groups: _Rows) -> Batch:
    columns = np.concatenate([np.stack(np.broadcast_arrays(*vars(group).values())) for group in groups], axis=1)
    sample, *fields = columns[:, np.argsort(columns[0], kind="stable")]
    place = _ranks(sample)
    grid = np.zeros((len(fields), len(canvas.tokens), place.max() + 1), np.int64)
    grid[2] = SPARE_SLOT
    grid[:, sample, place] = fields
    tokens, positions, slots, context_end, predicts = torch.from_numpy(grid)
    rows = predicts.flatten().nonzero().squeeze(1)
    visibility = Visibility.of(torch.tensor(_FIRST), context_end, slots, slots + 1)
    targets, weights = _any_target(canvas).expand(len(rows)), torch.zeros(len(rows))
    return Batch(tokens, positions, visibility, rows, targets, weights, predicts.sum(1), slots, int(slots.max()) + 1)


def _ranks(sample: np.ndarray) -> np.ndarray:
    """0, 1, 2, ... within each run of a sorted array."""
    return np.arange(len(sample)) - np.searchsorted(sample, sample)


class AnyOrderView:
    """The tokens of the last step, which join the cache for good, and a mask for each position asked about."""

    def __init__(self, canvas: Canvas) -> None:
        self._canvas, self.slots = canvas, _FIRST + len(canvas.positions)
        self._ends = np.full(len(canvas.tokens), _FIRST)

    def batch(self, asked: np.ndarray) -> Batch:
        canvas, count = self._canvas, len(asked)
        sample, position = np.nonzero((canvas.steps == canvas.step) & asked.any(1, keepdims=True))
        before, self._ends = self._ends, self._ends + np.bincount(sample, minlength=count)
        slot = before[sample] + _ranks(sample)
        sees = slot if canvas.options.ties == "ordered" else before[sample]
        context_end = self._ends[sample] if canvas.step == 0 else sees
        filled = _Rows(sample, canvas.tokens[sample, position], position, slot, context_end, False)
        sample, position = np.nonzero(asked)
        end = self._ends[sample]
        return _pack(
            canvas, filled, _Rows(sample, canvas.vocabulary.mask_id, position, end + _ranks(sample), end, True)
        )


class BlockView:
    """The blocks that were finished since the last step, which join the cache, and all of the current one."""

    def __init__(self, canvas: Canvas, causal_context: bool) -> None:
        self._canvas, self._causal_context, self.slots = canvas, causal_context, _FIRST + len(canvas.positions)
        self._cached_blocks = np.zeros((len(canvas.tokens), 1), np.int64)

    def batch(self, asked: np.ndarray) -> Batch:
        canvas, size = self._canvas, self._canvas.block_size
        current = asked.argmax(1)[:, None] // size
        needed = canvas.real & (canvas.blocks >= self._cached_blocks) & (canvas.blocks <= current)
        sample, position = np.nonzero(needed & asked.any(1, keepdims=True))
        self._cached_blocks = current
        end = np.minimum((position // size + 1) * size, canvas.lengths[sample])
        if self._causal_context:
            end = np.where(position // size < current[sample, 0], position, end)
        where = sample, position
        return _pack(
            canvas, _Rows(sample, canvas.tokens[where], position, _FIRST + position, _FIRST + end, asked[where])
        )


class CausalView:
    """The tokens that are not cached yet. The last of them predicts; an empty prompt stands after end-of-text."""

    def __init__(self, canvas: Canvas) -> None:
        self._canvas, self.slots = canvas, _FIRST + 1 + len(canvas.positions)
        self._lead = canvas.open[:, 0].astype(np.int64)

    def batch(self, asked: np.ndarray) -> Batch:
        canvas = self._canvas
        sample, position = np.nonzero((canvas.steps == canvas.step) & asked.any(1, keepdims=True))
        slot = _FIRST + self._lead[sample] + position
        filled = _Rows(sample, canvas.tokens[sample, position], position, slot, slot, asked[sample, position + 1])
        return _pack(canvas, filled, _Rows(asked[:, 0].nonzero()[0], canvas.vocabulary.eos_id, -1, _FIRST, 0, True))


class WholeView:
    """Every row of every unfinished sample: under bidirectional attention each new token changes all keys."""

    slots = 0

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas

    def batch(self, asked: np.ndarray) -> Batch:
        active = asked.any(1)
        lengths = self._canvas.lengths[active]
        tokens, predicts = (torch.from_numpy(x[active, : lengths.max()]) for x in (self._canvas.tokens, asked))
        samples = Samples.of(tokens, torch.from_numpy(lengths))
        return Batch.predicting(
            predicts,
            tokens=tokens,
            positions=samples.positions,
            visibility=bidirectional(samples),
            targets=_any_target(self._canvas).expand_as(tokens),
            weights=torch.zeros(()),
            trainable=predicts.sum(1),
        )


def view_of(canvas: Canvas, causal_context: bool) -> View:
    if canvas.options.decoder == "block":
        return BlockView(canvas, causal_context)
    views: dict[str, Callable[[Canvas], View]] = {"any_order": AnyOrderView, "causal": CausalView, "mdlm": WholeView}
    return views[canvas.options.decoder](canvas)
