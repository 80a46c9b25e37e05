"""Next-token prediction, the baseline."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.diffusion.visibility import Visibility


@dataclass(frozen=True)
class Causal:
    """A sample's first token has no row before it, so it is neither predicted nor counted."""

    def batch(self, samples: Samples, draw: Draw) -> Batch:
        predicts, following = next_tokens(samples)
        start, _ = samples.spans()
        plain = not start.any()
        return Batch.predicting(
            predicts,
            tokens=samples.tokens,
            positions=samples.positions,
            visibility=Visibility("causal") if plain else Visibility.context_and_self(start, samples.positions),
            targets=following,
            weights=torch.ones(()),
            trainable=predicts.sum(1),
        )

    def bound(self) -> "Causal":
        return self


def next_tokens(samples: Samples) -> tuple[Tensor, Tensor]:
    """Each [b, L]: whether the token after a row is trainable, and that token."""
    trainable = samples.trainable
    if samples.examples is not None:  # one example must not predict the start of the next
        trainable = trainable & (samples.is_text[:, None] | (samples.spans()[0] < samples.positions))
    predicts = trainable.roll(-1, dims=1)
    predicts[:, -1] = False
    return predicts, samples.tokens.roll(-1, dims=1)
