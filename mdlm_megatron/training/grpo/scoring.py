"""Lays trajectories out for the one-pass scorer, with what each drawn token needs for the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.trajectory import UNFILLED, trajectory_batch
from mdlm_megatron.inference.canvas import Trajectory
from mdlm_megatron.inference.options import Decoding


@dataclass(frozen=True)
class Drawn:
    """A micro-batch, and for each of its predicting rows [n] the sampler's log-probability and the advantage."""

    batch: Batch
    logp: Tensor
    advantages: Tensor


def lay_out(
    trajectories: Sequence[Trajectory], advantages: Tensor, options: Decoding, mask_id: int, micro_batch: int
) -> list[Drawn]:
    """The micro-batches share one shape. Every drawn token predicts, to the right of a stop token too."""
    shape = len(trajectories), max(len(trajectory.tokens) for trajectory in trajectories)
    tokens, steps, logp = np.zeros(shape, np.int64), np.full(shape, UNFILLED), np.zeros(shape, np.float32)
    for row, trajectory in enumerate(trajectories):
        filled = row, slice(len(trajectory.tokens))
        tokens[filled], steps[filled], logp[filled] = trajectory.tokens, trajectory.steps, trajectory.logprobs
    masks, found = int((steps > 0).sum(1).max()), []
    columns = (*map(torch.from_numpy, (tokens, steps, logp)), advantages.float())
    for ids, when, drawn, gains in zip(*(column.split(micro_batch) for column in columns), strict=True):
        batch = trajectory_batch(ids, when, mask_id, ordered=options.ties == "ordered", masks=masks)
        # The loss is divided by the sum of these. A sample's own length would bias the gradient.
        batch = replace(batch, trainable=torch.full((len(ids),), options.length))
        found.append(Drawn(batch, drawn[batch.row_samples, batch.row_positions], gains[batch.row_samples]))
    return found
