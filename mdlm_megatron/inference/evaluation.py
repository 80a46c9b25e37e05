"""The bound on a prepared split, with noise that is the same for every run, step and layout."""

from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from mdlm_megatron.data.dataset import EMPTY, Dataset
from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.objective import Objective
from mdlm_megatron.diffusion.randomness import Draw, permutation
from mdlm_megatron.parallel.pipeline import Pipeline

_SEED = 0
_STEP = 0  # training counts from 1
_MICRO_BATCHES_PER_CALL = 32


@dataclass(frozen=True)
class Estimate:
    """In nats per token. `stderr` is None when there is too little to estimate it from."""

    nelbo: float
    stderr: float | None
    tokens: int


def evaluate(
    pipeline: Pipeline, objective: Objective, dataset: Dataset, micro_batch: int, limit: int | None = None
) -> Estimate:
    """Every sample counts once; with `limit`, a fixed random subset does. A collective."""
    world, objective = pipeline.world, objective.bound()
    # Shuffled, so that a sample's noise level has nothing to do with its place in the corpus.
    ids = permutation(len(dataset), _SEED, "validation")[:limit]
    stride = world.dp_size * micro_batch
    padded = len(ids) + -len(ids) % stride

    def build(first: int) -> Batch:
        slots = range(first, first + micro_batch)
        samples = dataset.samples([int(ids[slot]) if slot < len(ids) else EMPTY for slot in slots])
        draw = Draw(_SEED, _STEP, [min(slot, len(ids) - 1) for slot in slots], len(ids))
        return pipeline.fit(objective.batch(samples, draw))

    totals = torch.zeros(2, padded, dtype=torch.float64)
    for firsts in batched(range(world.dp_rank * micro_batch, padded, stride), _MICRO_BATCHES_PER_CALL):
        batches = [build(first) for first in firsts]
        for first, batch, logp in zip(firsts, batches, pipeline.logp(batches), strict=False):
            totals[0, first : first + micro_batch] = sample_losses(batch, logp)
            totals[1, first : first + micro_batch] = batch.trainable
    losses, tokens = world.sum_over_replicas(totals)[:, : len(ids)].cpu().numpy()
    return estimate(losses, tokens)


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
    stderr = float(np.sqrt(np.square(residuals).sum() * pairs / (pairs - 1)) / total) if pairs > 1 else None
    return Estimate(float(nelbo), stderr, int(total))
