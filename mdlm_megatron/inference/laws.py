"""The distributions that tokens are drawn from: the model's, after the temperature, top-k and top-p."""

from functools import cached_property

import torch
from torch import Tensor

from mdlm_megatron.inference.inverse_cdf import is_split
from mdlm_megatron.inference.options import Decoding
from mdlm_megatron.inference.truncation import top_k, top_p
from mdlm_megatron.model.language_model import Rows
from mdlm_megatron.model.softmax import VocabShard

COPIES = 4  # of a row's logits that may exist at once, so a chunk here has that many times fewer rows than the head's
_FEW_ROWS = 128  # up to which a CPU is faster with the weight on the left
_LARGEST_SCALE = torch.finfo(torch.float32).max


def logits_of(rows: Rows, hidden: Tensor) -> Tensor:
    """[n, V/tp] float32."""
    if hidden.is_cuda or len(hidden) > _FEW_ROWS:
        logits = hidden @ rows.weight.t()
    elif len(hidden) > 2 and hidden.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # For so thin a product, oneDNN takes a third less time than BLAS.
        logits = torch.ops.mkldnn._linear_pointwise(rows.weight.detach(), hidden.contiguous(), None, "none", [], "").t()
    else:
        logits = (rows.weight @ hidden.t()).t()
    return rows.shard.exclude_(logits.float().contiguous())


def at_tokens(values: Tensor, shard: VocabShard, tokens: Tensor) -> Tensor:
    """values [n, V/tp] and tokens [n] -> [n], from whichever rank holds each token."""
    if not is_split(shard):
        return values.gather(1, tokens[:, None])[:, 0]
    columns = tokens - shard.start
    own = columns.clamp(0, values.shape[1] - 1)
    return total(values.gather(1, own[:, None]).masked_fill_((own != columns)[:, None], 0), shard)


def total(values: Tensor, shard: VocabShard) -> Tensor:
    """[n, V/tp] -> [n]."""
    return shard.gather(values.sum(1)).sum(0) if is_split(shard) else values.sum(1)


def peak_of(values: Tensor, shard: VocabShard) -> Tensor:
    """[n, V/tp] -> [n]."""
    return shard.gather(values.amax(1)).amax(0) if is_split(shard) else values.amax(1)


class Laws:
    """One for each row of hidden [n, h]. `weights` [n, V/tp] are float32, and a row's largest is 1.

    Log-probabilities are at temperature 1, or if `tempered` at that of `options`, which must then be above 0.
    """

    def __init__(self, rows: Rows, hidden: Tensor, options: Decoding, tempered: bool = False) -> None:
        self._shard = shard = rows.shard
        logits = logits_of(rows, hidden)
        self._logits = shifted = logits.sub_(peak_of(logits, shard)[:, None])
        if options.temperature == 0:
            self._exps, self.weights = None, _only_the_first_peak(shifted, shard)
            return
        if options.temperature != 1:
            shifted = shard.exclude_(shifted * min(1 / options.temperature, _LARGEST_SCALE))
        self._logits = shifted if tempered else self._logits
        self.weights = shifted.exp()
        self._exps = self.weights if shifted is self._logits else None
        if options.top_k:
            self.weights = top_k(self.weights, shard, options.top_k)
        if options.top_p and options.top_p < 1:
            self.weights = top_p(self.weights, shard, options.top_p)

    @cached_property
    def mass(self) -> Tensor:
        """[n]: the sum of each row's weights."""
        return total(self.weights, self._shard)

    def probability(self, tokens: Tensor) -> Tensor:
        """[n]: that of drawing each token."""
        return at_tokens(self.weights, self._shard, tokens) / self.mass

    def logprob(self, tokens: Tensor) -> Tensor:
        """[n]: the model's, before top-k and top-p."""
        exps = self._logits.exp() if self._exps is None else self._exps
        return at_tokens(self._logits, self._shard, tokens) - total(exps, self._shard).log_()


def _only_the_first_peak(shifted: Tensor, shard: VocabShard) -> Tensor:
    peak, column = shifted.max(1, keepdim=True)
    tokens = (column + shard.start).masked_fill_(peak != 0, shard.size)
    return torch.zeros_like(shifted).scatter_(1, column, (tokens == shard.gather(tokens).amin(0)).float())
