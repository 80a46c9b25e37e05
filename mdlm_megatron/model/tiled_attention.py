"""Attention over two key ranges on a CPU: tiles of queries, each against only the keys that it can see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mdlm_megatron.diffusion.visibility import sees

TILE = 256


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """[b, q, k] bool -> [b, 1, q, k] of 0 and -inf."""
    return torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None]


@dataclass(frozen=True)
class _Tile:
    queries: slice
    ranges: Tensor  # [b, q, 4]
    spans: list[slice]  # disjoint, and together they hold every key that a query of the tile sees

    def keys_of(self, x: Tensor) -> Tensor:
        parts = [x[:, :, span] for span in self.spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)

    def mask(self, dtype: torch.dtype) -> Tensor:
        keys = torch.cat([torch.arange(span.start, span.stop, dtype=torch.int32) for span in self.spans])
        return additive_mask(sees(self.ranges, keys), dtype)

    def add_to_keys(self, total: Tensor, grad: Tensor) -> None:
        sizes = [span.stop - span.start for span in self.spans]
        for span, part in zip(self.spans, grad.split(sizes, dim=2), strict=True):
            total[:, :, span] += part


def _spans(ranges: Tensor) -> list[slice]:
    hulls = []
    for start, end in (ranges[..., :2].unbind(-1), ranges[..., 2:].unbind(-1)):
        if (used := end > start).any():
            hulls.append((int(start[used].min()), int(end[used].max())))
    hulls.sort()
    if len(hulls) == 2 and hulls[1][0] <= hulls[0][1]:
        hulls = [(hulls[0][0], max(hulls[0][1], hulls[1][1]))]
    return [slice(*hull) for hull in hulls]


def tiled_kernel(ranges: Tensor, size: int = TILE) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """ranges is [b, s, 4], and every query must see some key."""
    rows = [slice(start, start + size) for start in range(0, ranges.shape[1], size)]
    tiles = [_Tile(queries, ranges[:, queries], _spans(ranges[:, queries])) for queries in rows]
    return lambda query, key, value: _TiledAttention.apply(query, key, value, tiles)


class _TiledAttention(torch.autograd.Function):
    """Builds each tile's mask again in the backward pass. Autograd would keep them all, which is quadratic."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[_Tile]) -> Tensor:
        out = torch.empty_like(query)
        log_sums = []
        for tile in tiles:
            out[:, :, tile.queries], log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, tile.queries],
                tile.keys_of(key),
                tile.keys_of(value),
                attn_mask=tile.mask(query.dtype),
            )
            log_sums.append(log_sum)
        ctx.tiles = tiles
        ctx.save_for_backward(query, key, value, out, *log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, out, *log_sums = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        wide = torch.promote_types(key.dtype, torch.float32)
        grad_key, grad_value = torch.zeros_like(key, dtype=wide), torch.zeros_like(value, dtype=wide)
        for tile, log_sum in zip(ctx.tiles, log_sums, strict=True):
            rows = tile.queries
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad[:, :, rows],
                query[:, :, rows],
                tile.keys_of(key),
                tile.keys_of(value),
                out[:, :, rows],
                log_sum,
                0.0,
                False,
                attn_mask=tile.mask(query.dtype),
            )
            grad_query[:, :, rows] = parts[0]
            tile.add_to_keys(grad_key, parts[1])
            tile.add_to_keys(grad_value, parts[2])
        return grad_query, grad_key, grad_value, None
