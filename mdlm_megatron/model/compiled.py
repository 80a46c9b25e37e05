"""Whole layers under torch.compile: for the local layers without TP, whose forward pass then has no collective."""

from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.utils import ensure_params_ready

from mdlm_megatron.model.language_model import DiffusionLM


def compile_layers(model: DiffusionLM) -> None:
    """The layers share one graph for each kind of visibility."""
    # Its one-time warning about TP would break the first graph.
    layers.linear_with_grad_accumulation_and_async_allreduce.warned = True
    for layer in model.decoder.layers:
        layer.forward = torch.compile(layer.forward)


def gather_outside_layers(ddp: Any) -> None:
    """DDP waits for a parameter's gather in a hook on its module, which would break a compiled layer's graph."""
    for layer in ddp.module.decoder.layers:
        if "forward" not in vars(layer):
            continue  # not compiled
        for module in layer.modules():
            ddp.remove_forward_pre_hook_handles[module].remove()
        layer.register_forward_pre_hook(lambda module, _: ensure_params_ready(module.parameters()))
