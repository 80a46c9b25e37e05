"""One float64 uniform picks a token: first its shard, then a segment of that, then its place in the segment.

A float32 CDF can't reach the tail, which lowers the temperature (arXiv:2409.02908), and a float64 one over the whole
vocabulary is slow. Each level here has a short float64 CDF, so a token keeps its probability to float32's relative
precision however small it is.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mdlm_megatron.model.softmax import VocabShard

_SEGMENT = 64
_BELOW_ONE = 1 - 2**-53


def inverse_cdf(weights: Tensor, shard: VocabShard, uniforms: Tensor) -> Tensor:
    """weights [n, V/tp] of any scale, and uniforms [n] -> tokens [n], the same on every rank."""
    size = math.gcd(weights.shape[1], _SEGMENT)
    segments = weights.unflatten(1, (-1, size))
    sums, point, owner = segments.sum(2), uniforms[:, None], None
    if is_split(shard):
        owner, point = _enter(shard.gather(sums.sum(1, dtype=torch.float64)).t(), point)
    # Every rank goes on as if it were the owner.
    segment, point = _enter(sums, point)
    place = _find(_cdf(segments.gather(1, segment[:, :, None].expand(-1, 1, size))[:, 0]), point)
    tokens = place.add_(segment, alpha=size)[:, 0]
    return tokens if owner is None else shard.gather(tokens + shard.start).gather(0, owner.t())[0]


def is_split(shard: VocabShard) -> bool:
    return shard.group is not None and shard.group.size() > 1


def _cdf(weights: Tensor) -> Tensor:
    """Ends at exactly 1, above every point, so no point falls on a weight of 0."""
    sums = weights.cumsum(1, dtype=torch.float64)
    return sums / sums[:, -1:]


def _find(cdf: Tensor, point: Tensor) -> Tensor:
    """The clamp is for a CDF of NaN: that of a shard with no weight, or of a broken model."""
    return torch.searchsorted(cdf.contiguous(), point.contiguous(), right=True).clamp_(max=cdf.shape[1] - 1)


def _enter(weights: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """weights [n, m] and point [n, 1] -> the part that holds the point, and how far into that part it lies."""
    cdf = _cdf(weights)
    part = _find(cdf, point)
    low, high = F.pad(cdf, (1, 0)).gather(1, part), cdf.gather(1, part)
    return part, ((point - low) / (high - low)).clamp_(0, _BELOW_ONE)
