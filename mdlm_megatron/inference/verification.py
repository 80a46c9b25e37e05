"""Accepts or replaces drafts so that each token follows its target exactly, and draws the next drafts.

A draft d from q stands with probability min(1, p(d) / q(d)). The first that falls is replaced by a draw from
max(p - q, 0) (Leviathan et al. 2023; for any-order models arXiv:2504.20456). No exact rule keeps a draft more often.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mdlm_megatron.inference.inverse_cdf import inverse_cdf
from mdlm_megatron.inference.laws import COPIES, Laws, total
from mdlm_megatron.inference.options import Decoding
from mdlm_megatron.model.head import chunks
from mdlm_megatron.model.language_model import Rows


@dataclass(frozen=True)
class Proposal:
    """For a samples, with K = `options.speculate`. Columns count each sample's turns from its next one.

    drafts  [a, D]      D is K - 1, or 0 in the first pass
    bars    [a, D]      a uniform times q(draft): the draft stands if p(draft) is above it
    sources [a, K-1, h] the hidden states that gave q, which are far smaller than q itself
    final   [a, K]      the uniforms for a token that ends the round
    fresh   [a, 2K]     those for new drafts
    """

    drafts: Tensor
    bars: Tensor
    sources: Tensor
    final: Tensor
    fresh: Tensor


def verify(rows: Rows, proposal: Proposal, options: Decoding, tempered: bool) -> tuple[Tensor, Tensor]:
    """The rows are [a, D + 1, K] masks: for each number of drafts that may stand, the K turns after those.

    Returns the next drafts' sources, and [4, a, K] float64:
    how many drafts stand; the token after them, and then the next drafts; those drafts' q, in the same columns; and
    the log-probabilities of the drafts that stand and of the token after them.
    """
    count, drafts = proposal.drafts.shape
    masks = rows.hidden.unflatten(0, (count, drafts + 1, -1))
    parts = [
        _verify(rows, masks[part], Proposal(*(x[part] for x in vars(proposal).values())), options, tempered)
        for part in chunks(count, max(rows.chunk // (2 * COPIES * masks.shape[2]), 1))
    ]
    sources, outcomes = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (torch.cat(sources), torch.cat(outcomes, dim=1))


def _verify(rows: Rows, masks: Tensor, proposal: Proposal, options: Decoding, tempered: bool) -> tuple[Tensor, Tensor]:
    count, branches, turns, _ = masks.shape
    sample, turn = (torch.arange(size, device=masks.device) for size in (count, turns))
    target = Laws(rows, masks[:, :, 0].flatten(0, 1), options, tempered)
    tokens = torch.nn.functional.pad(proposal.drafts, (0, 1))
    stands = target.probability(tokens.flatten()).view(count, branches)[:, :-1] > proposal.bars
    kept = stands.cumprod(1).sum(1)

    # One product with the head gives the fallen draft's q again, in column 0, and the next drafts' after it.
    hidden = masks[sample, kept]
    hidden[:, 0] = proposal.sources[sample, kept.clamp(max=turns - 2)]
    draft, last = Laws(rows, hidden.flatten(0, 1), options), sample * branches + kept
    p = target.weights[last] / target.mass[last, None]
    q = draft.weights[::turns] * ((kept < branches - 1) / draft.mass[::turns])[:, None]
    residual = (p - q).clamp_(min=0)
    # Where p equals q, rounding alone may fell a draft and leave nothing to draw from.
    draft.weights[::turns] = torch.where(total(residual, rows.shard)[:, None] > 0, residual, p)
    uniforms = proposal.fresh.gather(1, kept[:, None] + turn)
    uniforms[:, 0] = proposal.final[sample, kept]
    drawn = inverse_cdf(draft.weights, rows.shard, uniforms.flatten())

    tokens.scatter_(1, kept[:, None], drawn[::turns, None])
    outcome = uniforms.new_zeros(4, count, turns)
    outcome[0], outcome[1] = kept[:, None], drawn.view(count, turns)
    outcome[2] = draft.probability(drawn).view(count, turns)
    outcome[3, :, :branches] = target.logprob(tokens.flatten()).view(count, branches)
    return hidden[:, 1:], outcome
