"""Measures and samples each row's distribution from vocabulary-parallel logits, exchanging only scalars per row."""

import torch
from torch import Tensor

from mdlm_megatron.inference.inverse_cdf import inverse_cdf
from mdlm_megatron.inference.laws import COPIES, Laws, at_tokens, logits_of, peak_of, total
from mdlm_megatron.inference.options import Decoding
from mdlm_megatron.inference.selection import Confidence
from mdlm_megatron.model.head import chunks, combine
from mdlm_megatron.model.language_model import Rows
from mdlm_megatron.model.softmax import EXCLUDED, VocabShard


def measure(rows: Rows, options: Decoding) -> Confidence:
    parts = [
        _measure(logits_of(rows, rows.hidden[part]), rows.shard, options)
        for part in chunks(len(rows.hidden), rows.chunk)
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
    targets, parts = targets.to(rows.hidden.device), []
    for part in chunks(len(targets), rows.chunk):
        logits = logits_of(rows, rows.hidden[part])
        picked = at_tokens(logits.sub_(peak_of(logits, rows.shard)[:, None]), rows.shard, targets[part])
        parts.append(torch.stack([picked - total(logits.exp_(), rows.shard).log(), (picked >= 0).float()]))
    return torch.cat(parts, dim=1)


def draw(rows: Rows, hidden: Tensor, uniforms: Tensor, options: Decoding, tempered: bool = False) -> Tensor:
    """hidden [n, h] and float64 uniforms [n] -> [2, n] float64: tokens, and their logprobs as `Laws` gives them."""
    result = uniforms.new_empty(2, len(hidden))
    for part in chunks(len(hidden), max(rows.chunk // COPIES, 1)):
        laws = Laws(rows, hidden[part], options, tempered)
        tokens = inverse_cdf(laws.weights, rows.shard, uniforms[part])
        result[0, part], result[1, part] = tokens, laws.logprob(tokens)
    return result
