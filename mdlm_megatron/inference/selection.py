"""Which positions a decoding step fills. No rule sees the tokens that will be drawn there."""

from dataclasses import dataclass

import numpy as np

from mdlm_megatron.inference.canvas import Canvas
from mdlm_megatron.inference.options import Decoding

# Masks often tie exactly, as all do after an empty prompt. Rounding differs between layouts and batches, and must
# not be what breaks such a tie.
TIE_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Confidence:
    """For each candidate [n], at temperature 1. `score` is the rule's own measure: higher goes first."""

    score: np.ndarray
    top_probability: np.ndarray
    predicts_stop: np.ndarray


class Schedule:
    """The rules that ignore the logits: each position's turn is fixed before the first step."""

    def __init__(self, canvas: Canvas) -> None:
        self._options = options = canvas.options
        if options.order == "left_to_right":
            self._turns = np.broadcast_to(canvas.positions, canvas.tokens.shape)
            return
        self._turns = canvas.uniforms("order")
        if options.order == "ancestral":
            # Under MDLM's reverse process with T steps, a position's step is uniform and independent of the others'.
            # A step that unmasks nothing is never taken, so it costs no forward pass.
            block_lengths = np.stack(
                [
                    np.bincount(blocks, to_fill)[blocks]
                    for blocks, to_fill in zip(canvas.blocks, canvas.open, strict=True)
                ]
            )
            self._turns = np.floor(self._turns * np.ceil(block_lengths / options.tokens_per_step))

    def select(self, candidates: np.ndarray) -> np.ndarray:
        """[b, L] bool -> [b, L] bool."""
        turns = np.where(candidates, self._turns, np.inf)
        last = 0 if self._options.order == "ancestral" else min(self._options.tokens_per_step, turns.shape[1]) - 1
        return candidates & (turns <= np.partition(turns, last, axis=1)[:, last, None])


def select_confident(samples: np.ndarray, confidence: Confidence, options: Decoding) -> np.ndarray:
    """`samples` [n] says whose each candidate is, sorted by sample and position. Returns [n] bool."""
    deferred = confidence.predicts_stop & options.defer_stop
    by_score = np.lexsort((-confidence.score, deferred, samples))
    unit = np.ones(len(samples)) if options.order == "entropy" else confidence.top_probability
    gap = -np.diff(confidence.score[by_score]) > TIE_TOLERANCE * unit[by_score][:-1]
    apart = gap | (np.diff(samples[by_score]) != 0) | np.diff(deferred[by_score])
    tier = np.concatenate([[0], apart.cumsum()])
    rank = np.empty(len(samples), np.int64)
    # Inside a tier of ties, the leftmost goes first.
    rank[by_score[np.lexsort((by_score, tier))]] = np.arange(len(samples)) - np.searchsorted(samples, samples)
    if options.threshold is None:
        return rank < options.tokens_per_step
    only_stops_left = np.bincount(samples, ~deferred)[samples] == 0
    return (rank == 0) | ((confidence.top_probability >= options.threshold) & (~deferred | only_stops_left))
