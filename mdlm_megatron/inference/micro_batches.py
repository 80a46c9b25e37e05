"""Cuts a decoding step that has no cache into micro-batches, so that the pipeline's stages work at the same time.

A cached step stays whole: it has so few rows that a part of it would take a stage as long as all of it.
"""

from dataclasses import replace

import torch

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.parallel.world import World

_LEAST_ROWS = {"cpu": 256, "cuda": 4096}  # below which a stage's time goes to reading weights and starting kernels
_MOST_PER_STAGE = 4  # more would shorten the bubble by little


def micro_batches(batch: Batch, world: World) -> list[tuple[Batch, slice]]:
    """Each with its place among the predicting rows. They share one shape: the last may repeat a sample, unread."""
    samples, length = batch.tokens.shape
    count = min(samples, samples * length // _LEAST_ROWS[world.device.type], _MOST_PER_STAGE * world.layout.pp)
    if world.layout.pp == 1 or batch.slots is not None or count < 2:
        return [(batch, slice(None))]
    size = -(-samples // count)
    return [_part(batch, first, size) for first in range(0, samples, size)]


def _part(batch: Batch, first: int, size: int) -> tuple[Batch, slice]:
    samples, length = batch.tokens.shape
    own, ranges = torch.arange(first, first + size).clamp(max=samples - 1), batch.visibility.ranges
    place = slice(*torch.searchsorted(batch.rows, torch.tensor([first, first + size]) * length).tolist())
    part = Batch(
        tokens=batch.tokens[own],
        positions=batch.positions[own],
        visibility=replace(batch.visibility, ranges=None if ranges is None else ranges[own]),
        rows=batch.rows[place] - first * length,
        targets=batch.targets[place],
        weights=batch.weights[place],
        trainable=batch.trainable[own],
    )
    return part, place
