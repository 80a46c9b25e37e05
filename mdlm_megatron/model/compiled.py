"""Layers under torch.compile: for the local layers without TP, whose forward pass then has no collective."""

from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import layers
from megatron.core.utils import ensure_params_ready

from mdlm_megatron.model.language_model import DiffusionLM


def compile_layers(model: DiffusionLM) -> None:
    """Two graphs that all layers share: the projection to normed queries, keys and values, and the whole MLP half.

    The layer's own `forward` would be compiled once per layer, since it reports its number, and again for each kind
    of visibility.
    """
    # Megatron's linear layers warn from inside, which would break a graph: once about TP, and in each call on
    # rank 0 because the row-parallel one passes no group.
    layers.linear_with_grad_accumulation_and_async_allreduce.warned = True
    for layer in model.decoder.layers:
        attention, down = layer.self_attention, layer.mlp.linear_fc2
        down._forward_impl = partial(_with_group, down._forward_impl, model.tp_group)
        attention.get_query_key_value_tensors = torch.compile(attention.get_query_key_value_tensors)
        layer._forward_mlp = torch.compile(layer._forward_mlp)


def _with_group(linear: Any, group: Any, **arguments: Any) -> Any:
    return linear(**arguments | {"tp_group": group})


def overlap_around_compiled_layers(ddp: Any) -> None:
    """Adapts a DDP that overlaps its collectives. Does nothing if the layers are not compiled."""
    compiled = [layer for layer in ddp.module.decoder.layers if "_forward_mlp" in vars(layer)]
    for layer in compiled:
        # DDP waits for a parameter's gather in a hook on its module, which would break the graph.
        for module in layer.modules():
            ddp.remove_forward_pre_hook_handles[module].remove()
        layer.register_forward_pre_hook(lambda module, _: ensure_params_ready(module.parameters()))
    if compiled:
        _reduce_in_order(ddp.bucket_groups)


def _reduce_in_order(buckets: list[Any]) -> None:
    """DDP reduces a bucket once its gradients are in. A graph gives several at once, so their order changes if one
    rank's graph breaks, and ranks would then sum one bucket with another."""
    starts = [bucket.start_grad_sync for bucket in buckets]
    ready: dict[int, dict[str, Any]] = {}
    due = 0

    def start_when_due(index: int, **arguments: Any) -> None:
        nonlocal due
        ready[index] = arguments
        while due in ready:
            starts[due](**ready.pop(due))
            due = (due + 1) % len(buckets)

    for index, bucket in enumerate(buckets):
        bucket.start_grad_sync = partial(start_when_due, index)
