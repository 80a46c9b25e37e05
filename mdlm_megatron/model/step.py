"""What a forward step returns to Megatron's schedules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.model.head import Prediction

Loss = tuple[Tensor, Tensor, dict[str, Tensor]]


def forward_batch(batch: Batch, model: torch.nn.Module) -> tuple[Any, Callable[[Prediction], Loss]]:
    """Every tensor-parallel rank of every stage must be given the same batch."""

    def loss_func(prediction: Prediction) -> Loss:
        # Megatron divides the gradient by this count, summed over the global batch.
        tokens = batch.trainable.sum().int()
        loss = prediction.loss.detach()
        report = torch.stack([loss, torch.full_like(loss, int(tokens))])
        return prediction.loss, tokens, {"lm loss": report}

    return model(batch), loss_func
