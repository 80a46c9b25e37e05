"""Attention over two key ranges on a GPU: FlexAttention, with its block lists worked out from the ranges."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from mdlm_megatron.model.compiled import MOST_VARIANTS

BLOCK = 128
_SMALLEST_HEAD = 16  # that the CUDA kernel takes; zeros change no score


def block_mask(ranges: Tensor, keys: int) -> BlockMask:
    """ranges is [b, s, 4]. Compares queries with blocks of keys, so no s x s tensor is built."""
    samples, queries, _ = ranges.shape
    padded = F.pad(ranges, (0, 0, 0, -queries % BLOCK))
    context_start, context_end, own_start, own_end = (bound.contiguous() for bound in padded.unbind(-1))
    first = torch.arange(0, keys, BLOCK, device=ranges.device)

    def touches(start: Tensor, end: Tensor) -> Tensor:
        return (start[..., None] < first + BLOCK) & (end[..., None] > first) & (end > start)[..., None]

    def covers(start: Tensor, end: Tensor) -> Tensor:
        return (start[..., None] <= first) & (end[..., None] >= first + BLOCK)

    by_block = (samples, 1, -1, BLOCK, len(first))
    some = (touches(context_start, context_end) | touches(own_start, own_end)).view(by_block).any(3)
    full = (covers(context_start, context_end) | covers(own_start, own_end)).view(by_block).all(3)

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_context = (key >= context_start[sample, query]) & (key < context_end[sample, query])
        return in_context | ((key >= own_start[sample, query]) & (key < own_end[sample, query]))

    partial_counts, partial_blocks = _listed(some & ~full)
    full_counts, full_blocks = _listed(full)
    return BlockMask.from_kv_blocks(
        partial_counts,
        partial_blocks,
        full_counts,
        full_blocks,
        BLOCK_SIZE=BLOCK,
        mask_mod=visible,
        seq_lengths=(queries, keys),
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many key blocks each query block has, and their indices ahead of the others."""
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1).int(), order.int().contiguous()


# Uncompiled FlexAttention builds the whole score matrix; fullgraph makes that an error, not a fallback.
_compiled = cache(lambda: torch.compile(flex_attention, fullgraph=True))


def flex_kernel(ranges: Tensor, keys: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    mask = block_mask(ranges, keys)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size = query.shape[-1]
        if size < _SMALLEST_HEAD:
            query, key, value = (F.pad(x, (0, _SMALLEST_HEAD - size)) for x in (query, key, value))
        # Also where the layers are told to run uncompiled, and for the many shapes of scoring and rollouts.
        with torch.compiler.set_stance("default"), torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS):
            return _compiled()(query, key, value, block_mask=mask, scale=size**-0.5, enable_gqa=True)[..., :size]

    return attend
