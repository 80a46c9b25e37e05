"""The forward step that Megatron's schedules call."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.model.head import Prediction

Report = dict[str, Tensor]


def forward_step(
    batches: Iterator[Batch], model: torch.nn.Module
) -> tuple[Any, Callable[[Prediction], tuple[Tensor, Tensor, Report]]]:
    """Every tensor-parallel rank of every stage must be given the same batches."""
    batch = next(batches)

    def loss_func(prediction: Prediction) -> tuple[Tensor, Tensor, Report]:
        # Megatron divides the gradient by this count, summed over the global batch.
        tokens = batch.trainable.sum().int()
        loss = prediction.loss.detach()
        return prediction.loss, tokens, {"lm loss": torch.stack([loss, torch.full_like(loss, int(tokens))])}

    return model(batch), loss_func
