"""Top-k and top-p on vocabulary-parallel weights [n, V/tp] in float32, of which the largest is 1."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mdlm_megatron.inference.inverse_cdf import is_split
from mdlm_megatron.model.softmax import VocabShard

_ONE_AS_BITS = 0x3F800000  # float32 values from 0 to 1 are ordered as their bits are


def top_k(weights: Tensor, shard: VocabShard, k: int) -> Tensor:
    ranked = weights.topk(min(k, weights.shape[1])).values
    counts = torch.ones_like(ranked).cumsum(1, dtype=torch.float64)
    return weights * (weights >= _cut_off(ranked, counts, torch.full_like(counts[:, :1], min(k, shard.size)), shard))


def top_p(weights: Tensor, shard: VocabShard, p: float) -> Tensor:
    # On a CPU numpy's sort, which makes no indices, is many times faster.
    ranked = weights.sort(descending=True).values if weights.is_cuda else -torch.from_numpy(np.sort(-weights.numpy()))
    sums = ranked.cumsum(1, dtype=torch.float64)
    return weights * (weights >= _cut_off(ranked, sums, p * shard.gather(sums[:, -1:]).sum(0), shard))


def _cut_off(ranked: Tensor, sums: Tensor, needed: Tensor, shard: VocabShard) -> Tensor:
    """[n, 1]: the weight at which the shards' running `sums` along their descending weights reach `needed`."""
    if not is_split(shard):
        return ranked.gather(1, torch.searchsorted(sums, needed).clamp_(max=ranked.shape[1] - 1))
    # Bisects on its bits, so that only one scalar per row is exchanged at a time.
    keys, sums = -ranked.view(torch.int32), F.pad(sums, (1, 0))
    low = keys.new_zeros(len(keys), 1)
    for bit in reversed(range(_ONE_AS_BITS.bit_length())):
        trial = low + (1 << bit)
        above = sums.gather(1, torch.searchsorted(keys, -trial, right=True))
        low = torch.where(shard.gather(above).sum(0) >= needed, trial, low)
    return low.view(torch.float32)
