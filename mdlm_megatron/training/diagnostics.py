"""What a training batch says beside its loss: the unbiased bound, and the loss at each noise level."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.training.task import Figures

_BINS = 4
SIZE = 1 + 2 * _BINS


@dataclass(frozen=True)
class Diagnostics:
    """For each predicting row: its weight in the bound, and its quarter of the mask ratio or else -1."""

    weights: Tensor
    bins: Tensor

    @classmethod
    def of(cls, unbiased: Batch, objective: str, mask_id: int) -> Self:
        """`unbiased` has the rows of the batch that is trained on, and weights with no heuristic."""
        masked = unbiased.tokens.flatten()[unbiased.rows] == mask_id
        if objective == "causal":
            return cls(unbiased.weights, torch.full_like(unbiased.rows, -1))
        ratio = _unfilled_share(unbiased) if objective == "any_order" else _masked_share(unbiased, masked)
        bins = ((ratio * _BINS).ceil().long() - 1).clamp(0, _BINS - 1)
        return cls(unbiased.weights * masked, torch.where(masked, bins, -1))

    def sums(self, logp: Tensor) -> Tensor:
        """[SIZE] float64: the bound, then each bin's cross-entropy, then each bin's rows."""
        losses = -logp.cpu().double()
        inside = (self.bins == torch.arange(_BINS)[:, None]).double()
        return torch.cat([(self.weights.double() @ losses)[None], inside @ losses, inside.sum(1)])


def _masked_share(batch: Batch, masked: Tensor) -> Tensor:
    counts = torch.bincount(batch.row_samples[masked], minlength=len(batch.tokens))
    return (counts.double() / batch.trainable.clamp(min=1))[batch.row_samples]


def _unfilled_share(batch: Batch) -> Tensor:
    """The mask rows of a document follow each other in decoding order, and their contexts begin at one row."""
    starts = batch.visibility.as_ranges(*batch.tokens.shape)[batch.row_samples, batch.row_columns, 0]
    _, document, sizes = torch.unique_consecutive(
        batch.row_samples * batch.tokens.shape[1] + starts, return_inverse=True, return_counts=True
    )
    return (sizes.cumsum(0)[document] - torch.arange(len(document))).double() / sizes[document]


def figures(sums: list[float], tokens: float) -> Figures:
    bound, losses, rows = sums[0], sums[1 : 1 + _BINS], sums[1 + _BINS :]
    by_ratio = {
        f"ce_masked_{100 * index // _BINS}_{100 * (index + 1) // _BINS}": loss / count
        for index, (loss, count) in enumerate(zip(losses, rows, strict=True))
        if count
    }
    return {"nelbo": bound / max(tokens, 1), **by_ratio}
