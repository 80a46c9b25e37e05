"""Which keys each query sees, as two ranges per query."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Visibility:
    """`ranges` is [b, s, 4] int32: context_start, context_end, own_start, own_end.

    The two other kinds carry no tensor: attention picks its fastest kernel without reading the device.
    """

    kind: Literal["everything", "causal", "ranges"]
    ranges: Tensor | None = None

    @classmethod
    def of(cls, context_start: Tensor, context_end: Tensor, own_start: Tensor, own_end: Tensor) -> Self:
        bounds = torch.broadcast_tensors(context_start, context_end, own_start, own_end)
        return cls("ranges", torch.stack(bounds, dim=-1).int())

    @classmethod
    def context_and_self(cls, start: Tensor, end: Tensor) -> Self:
        """Each row sees [start, end) and itself, so no softmax is ever empty."""
        row = torch.arange(end.shape[1])
        return cls.of(start, end, row, row + 1)

    def as_ranges(self, samples: int, length: int) -> Tensor:
        if self.ranges is not None:
            return self.ranges
        row = torch.arange(length).expand(samples, length)
        end = row if self.kind == "causal" else torch.full_like(row, length)
        return Visibility.context_and_self(torch.zeros_like(row), end).as_ranges(samples, length)

    def padded(self, samples: int, length: int, slots: Tensor) -> Self:
        """With one more row for each of `slots`, which sees only the key in that slot: its own."""
        if self.kind == "causal":
            return self
        own = slots.expand(samples, -1)
        padding = Visibility.of(own, own, own, own + 1).as_ranges(samples, len(slots))
        return type(self)("ranges", torch.cat([self.as_ranges(samples, length), padding], dim=1))


def sees(ranges: Tensor, keys: Tensor) -> Tensor:
    """ranges [..., 4] and key indices [k] -> [..., k] bool. For tiles: never call it on a whole long batch."""
    context_start, context_end, own_start, own_end = ranges.unsqueeze(-1).unbind(-2)
    return ((keys >= context_start) & (keys < context_end)) | ((keys >= own_start) & (keys < own_end))
