"""Measures and samples each row's distribution from vocabulary-parallel logits, exchanging only scalars per row."""

import torch
from torch import Tensor

from mdlm_megatron.inference.options import Decoding
from mdlm_megatron.inference.selection import Confidence
from mdlm_megatron.model.head import chunks, combine
from mdlm_megatron.model.language_model import Rows
from mdlm_megatron.model.softmax import EXCLUDED, VocabShard

_ONE_AS_BITS = 0x3F800000  # float32 values from 0 to 1 are ordered as their bits are


def _logits(rows: Rows, hidden: Tensor) -> Tensor:
    """[n, V/tp] float32. For a few rows, a CPU is twice as fast with the large matrix on the left."""
    logits = hidden @ rows.weight.t() if hidden.is_cuda else (rows.weight @ hidden.t()).t()
    return rows.shard.exclude_(logits.float())


def measure(rows: Rows, options: Decoding) -> Confidence:
    parts = [
        _measure(_logits(rows, rows.hidden[part]), rows.shard, options) for part in chunks(len(rows.hidden), rows.chunk)
    ]
    score, top, stops = torch.cat(parts, dim=1).double().cpu().numpy()
    return Confidence(score, top, stops > 0)


def _measure(logits: Tensor, shard: VocabShard, options: Decoding) -> Tensor:
    peak = logits.amax(1)
    nothing = torch.full_like(peak, EXCLUDED)
    stops = [token - shard.start for token in options.stop if 0 <= token - shard.start < logits.shape[1]]
    best_stop = logits[:, stops].amax(1) if stops and options.defer_stop else nothing
    second = logits.topk(2).values[:, 1] if options.order == "margin" else nothing
    shifted = logits.sub_(peak[:, None])
    if options.order == "entropy":
        exps = shifted.exp()
        moment = shifted.mul_(exps).sum(1)
    else:
        exps, moment = shifted.exp_(), torch.zeros_like(peak)
    gathered = shard.gather(torch.stack([peak, exps.sum(1), torch.zeros_like(peak), moment, second, best_stop]))

    peak, log_total, _, entropy = combine(gathered[:, :4])
    top = (-log_total).exp()
    runner_up = torch.cat([gathered[:, 0], gathered[:, 4]]).topk(2, dim=0).values[1]
    scores = {"confidence": top, "entropy": -entropy, "margin": -top * (runner_up - peak).expm1()}
    return torch.stack([scores[options.order], top, (gathered[:, 5].amax(0) >= peak).float()])


def judge(rows: Rows, targets: Tensor) -> Tensor:
    """targets [n] -> [2, n]: their log-probabilities, and 1 where no token is likelier."""
    columns = targets.to(rows.hidden.device) - rows.shard.start
    parts = []
    for part in chunks(len(columns), rows.chunk):
        logits = _logits(rows, rows.hidden[part])
        own = columns[part].clamp(0, logits.shape[1] - 1)
        picked = logits.gather(1, own[:, None])[:, 0].masked_fill(own != columns[part], EXCLUDED)
        peak, picked = rows.shard.gather(torch.stack([logits.amax(1), picked])).amax(0)
        total = rows.shard.gather(logits.sub_(peak[:, None]).exp_().sum(1)).sum(0)
        parts.append(torch.stack([picked - peak - total.log(), (picked >= peak).float()]))
    return torch.cat(parts, dim=1)


def draw(rows: Rows, hidden: Tensor, uniforms: Tensor, options: Decoding, tempered: bool = False) -> Tensor:
    """hidden [n, h] and float64 uniforms [n] -> [2, n] float64: tokens, and their logprobs.

    Those are at temperature 1, or if `tempered` at that of `options`, which must then be above 0.
    """
    parts = chunks(len(hidden), max(rows.chunk // 4, 1))  # each logit has a float64 twin here
    return torch.cat(
        [_draw(_logits(rows, hidden[part]), rows.shard, uniforms[part], options, tempered) for part in parts], dim=1
    )


def _draw(logits: Tensor, shard: VocabShard, uniforms: Tensor, options: Decoding, tempered: bool) -> Tensor:
    """The inverse CDF, in float64: float32 can't reach the tail, which lowers the temperature (arXiv:2409.02908)."""
    logits = logits.contiguous()
    shifted = logits.sub_(shard.gather(logits.amax(1)).amax(0)[:, None])
    weights = shifted.double().exp_()
    mass = weights.sum(1)
    if options.temperature == 0:
        weights, uniforms = (shifted == 0).double(), torch.zeros_like(uniforms)
    elif options.temperature != 1:
        weights = shard.exclude_(shifted.double().div_(options.temperature)).exp_()
        mass = weights.sum(1) if tempered else mass
    if options.top_k:
        weights *= _largest(weights, shard, torch.ones_like(weights), options.top_k)
    if options.top_p and options.top_p < 1:
        weights *= _largest(weights, shard, weights, options.top_p * shard.gather(weights.sum(1)).sum(0))

    cdf = weights.cumsum_(1)
    ends = shard.gather(cdf[:, -1]).cumsum(0)
    point = torch.minimum(uniforms * ends[-1], _just_below(ends[-1]))
    owner = (ends <= point).sum(0, keepdim=True)
    before = torch.cat([torch.zeros_like(ends[:1]), ends]).gather(0, owner)[0]
    # Every rank looks the point up as if it were the owner; the clamps keep rounding off tokens of weight 0.
    local = torch.minimum(point - before, _just_below(cdf[:, -1]))
    column = torch.searchsorted(cdf, local[:, None], right=True).clamp_(max=cdf.shape[1] - 1)
    found = shard.gather(
        torch.stack([(column[:, 0] + shard.start).double(), shifted.gather(1, column)[:, 0].double(), mass])
    )
    token, logit = found[:, :2].gather(0, owner.clamp(max=len(found) - 1).expand(1, 2, -1))[0]
    return torch.stack([token, logit / (options.temperature if tempered else 1) - found[:, 2].sum(0).log()])


def _just_below(values: Tensor) -> Tensor:
    return torch.nextafter(values, torch.zeros_like(values))


def _largest(weights: Tensor, shard: VocabShard, sizes: Tensor, needed: Tensor | int) -> Tensor:
    """Marks the fewest largest weights, and their equals, whose `sizes` sum to `needed` over all shards.

    Bisects on the cut-off, so nothing is sorted or gathered. The largest weight is 1.
    """
    keys = weights.float().view(torch.int32)
    low = keys.new_zeros(len(keys), 1)
    for bit in reversed(range(_ONE_AS_BITS.bit_length())):
        trial = low + (1 << bit)
        enough = shard.gather(torch.where(keys >= trial, sizes, 0).sum(1)).sum(0) >= needed
        low = torch.where(enough[:, None], trial, low)
    return keys >= low
