"""RoPE from each row's own position, in the half-split layout of Llama checkpoints."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from mdlm_megatron.config.model import Architecture


@dataclass(frozen=True)
class Rotation:
    """cos and sin are [s, b, 1, d/2] float32, worked out once per batch instead of twice per layer."""

    cos: Tensor
    sin: Tensor
    fused: bool

    @classmethod
    def at(
        cls, positions: Tensor, head_size: int, base: float, fused: bool, scaling: Architecture | None = None
    ) -> Self:
        """positions is [b, s]. `scaling` has the settings of Llama 3's."""
        exponents = torch.arange(0, head_size, 2, device=positions.device).float() / head_size
        frequencies = 1 / base**exponents
        if scaling and scaling.rope_factor != 1:
            turns = frequencies * (scaling.rope_original_length / math.tau)
            kept = ((turns - scaling.rope_low_turns) / (scaling.rope_high_turns - scaling.rope_low_turns)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / scaling.rope_factor, frequencies, kept)
        angles = positions.t().contiguous().float()[:, :, None, None] * frequencies
        return cls(angles.cos(), angles.sin(), fused)

    def __call__(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [s, b, heads, d]."""
        if self.fused:
            return _compiled()(query, key, self.cos, self.sin)
        return _Rotate.apply(query, self.cos, self.sin), _Rotate.apply(key, self.cos, self.sin)


def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.float().chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)

    return rotate(query), rotate(key)


_compiled = cache(lambda: torch.compile(_rotate_both, fullgraph=True))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    first, second = x.chunk(2, dim=-1)
    out_first, out_second = out.chunk(2, dim=-1)
    torch.mul(first, cos, out=out_first).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=out_second).addcmul_(first, sin, value=sign)
    return out.to(x.dtype)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation: a third of the passes that autograd makes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None
