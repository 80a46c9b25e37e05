"""Monte Carlo estimates of the bound, with their standard errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.objective import Objective
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.parallel.pipeline import Pipeline

_MICRO_BATCHES_PER_CALL = 32


@dataclass(frozen=True)
class Estimate:
    """In nats per token. `stderr` is None when there is too little to estimate it from."""

    nelbo: float
    stderr: float | None
    tokens: int


def slot_losses(
    pipeline: Pipeline,
    objective: Objective,
    samples_in: Callable[[Sequence[int]], Samples],
    draw: Draw,
    micro_batch: int,
    advance: Callable[[int], None] | None = None,
) -> Tensor:
    """[2, global_batch] float64: the summed loss and trainable tokens of `draw.slots`, on the last stage; else 0."""
    totals = torch.zeros(2, draw.global_batch, dtype=torch.float64)
    micro_batch = min(micro_batch, max(len(draw.slots), 1))

    def build(slots: Sequence[int]) -> Batch:
        whole = [*slots, *[slots[0]] * (micro_batch - len(slots))]  # micro-batches share one shape
        return pipeline.fit(objective.batch(samples_in(whole), replace(draw, slots=whole)))

    for parts in batched(batched(draw.slots, micro_batch), _MICRO_BATCHES_PER_CALL):
        batches = [build(slots) for slots in parts]
        for slots, batch, logp in zip(parts, batches, pipeline.logp(batches), strict=False):
            totals[:, list(slots)] = torch.stack([sample_losses(batch, logp), batch.trainable])[:, : len(slots)]
        if advance:
            advance(sum(map(len, parts)))
    return totals


def sample_losses(batch: Batch, logp: Tensor) -> Tensor:
    """[b] float64, on the host."""
    losses = -batch.weights.double() * logp.cpu().double()
    return torch.zeros(len(batch.tokens), dtype=torch.float64).index_add_(0, batch.row_samples, losses)


def estimate(losses: np.ndarray, tokens: np.ndarray) -> Estimate:
    """From each slot's summed loss and trainable tokens.

    The two slots of an antithetic pair are one draw. Pairs are taken as independent, which ignores the
    stratification and so errs on the large side.
    """
    total = tokens.sum()
    nelbo = losses.sum() / max(total, 1)
    residuals = np.add.reduceat(losses - nelbo * tokens, np.arange(0, len(losses), 2))
    pairs = len(residuals)
    stderr = float(np.sqrt(np.square(residuals).sum() * pairs / (pairs - 1)) / max(total, 1)) if pairs > 1 else None
    return Estimate(float(nelbo), stderr, int(total))
