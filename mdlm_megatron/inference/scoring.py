"""Exact log-probabilities of trajectories, and the bound for plain text. Collectives over one replica."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np
import torch

from mdlm_megatron.diffusion.causal import Causal
from mdlm_megatron.diffusion.objective import Objective
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.diffusion.trajectory import UNFILLED, trajectory_batch
from mdlm_megatron.inference.bound import Estimate, estimate, slot_losses
from mdlm_megatron.inference.requests import Scored
from mdlm_megatron.parallel.pipeline import Pipeline


def score_trajectories(
    pipeline: Pipeline, items: Sequence[Scored], mask_id: int, micro_batch: int
) -> list[list[float]]:
    """One pass. Each position's log-probability, 0 where nothing was generated; all 0 off the last stage."""
    if not items:
        return []
    micro_batch = min(micro_batch, len(items))
    # Micro-batches share one shape, so that they can follow each other through the pipeline.
    shape = len(items) + -len(items) % micro_batch, max(1, *(len(item.tokens) for item in items))
    tokens, steps, ordered = np.zeros(shape, np.int64), np.full(shape, UNFILLED), np.zeros(shape[0], bool)
    for row, item in enumerate(items):
        tokens[row, : len(item.tokens)], steps[row, : len(item.tokens)], ordered[row] = (
            item.tokens,
            item.steps,
            item.ordered,
        )
    masks = int((steps > 0).sum(1).max())
    parts = zip(*(torch.from_numpy(x).split(micro_batch) for x in (tokens, steps, ordered)), strict=True)
    batches = [pipeline.fit(trajectory_batch(t, s, mask_id, ordered=o, masks=masks)) for t, s, o in parts]

    logprobs = torch.zeros(shape)
    for part, batch, logp in zip(logprobs.split(micro_batch), batches, pipeline.logp(batches), strict=False):
        part[batch.row_samples, batch.row_positions] = logp.cpu()
    return [row[: len(item.tokens)].tolist() for row, item in zip(logprobs, items, strict=False)]


def score_left_to_right(
    pipeline: Pipeline, items: Sequence[Scored], eos_id: int, micro_batch: int
) -> list[list[float]]:
    """The same for a causal model. As in decoding, a first token that was generated follows an end-of-text token."""
    found = []
    for part in batched(items, micro_batch):
        tokens = np.full((len(part), 1 + max(len(item.tokens) for item in part)), eos_id)
        generated, leads = np.zeros(tokens.shape, bool), []
        for row, item in enumerate(part):
            assert item.steps is not None
            leads.append(lead := int(item.steps[:1].sum() > 0))
            columns = slice(lead, lead + len(item.tokens))
            tokens[row, columns], generated[row, columns] = item.tokens, item.steps > 0
        samples = Samples.of(torch.from_numpy(tokens), trainable=torch.from_numpy(generated))
        batch = pipeline.fit(Causal().batch(samples, Draw(0, 0, range(len(part)), len(part))))
        logprobs = torch.zeros(tokens.shape)
        for logp in pipeline.logp([batch]):
            logprobs[batch.row_samples, batch.row_positions + 1] = logp.cpu()
        found += [
            row[lead:][: len(item.tokens)].tolist() for row, lead, item in zip(logprobs, leads, part, strict=True)
        ]
    return found


def score_text(
    pipeline: Pipeline, objective: Objective, sample: Samples, draws: int, seed: int, micro_batch: int
) -> Estimate:
    """Every text gets the same noise, so a text's score does not depend on where it stands. Zero off the last stage."""

    def copies(slots: Sequence[int]) -> Samples:
        return sample.repeated(len(slots))

    draw = Draw(seed, 0, range(draws), draws)
    found = estimate(*slot_losses(pipeline, objective.bound(), copies, draw, micro_batch).numpy())
    return replace(found, tokens=found.tokens // draws)
