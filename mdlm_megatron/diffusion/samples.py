"""Clean sequences, as an objective receives them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from mdlm_megatron.diffusion.randomness import Draw


@dataclass(frozen=True)
class Samples:
    """All on the host.

    tokens     [b, L]
    lengths    [b]     tokens past a sample's length are padding
    trainable  [b, L]  may be masked and predicted; the other tokens are given
    documents  [b, L]  non-decreasing ids; a token sees only its own document. None: one document
    """

    tokens: Tensor
    lengths: Tensor
    trainable: Tensor
    documents: Tensor | None = None

    @classmethod
    def of(cls, tokens: Tensor, lengths: Tensor | None = None, trainable: Tensor | None = None) -> Self:
        if tokens.dim() != 2:
            raise ValueError(f"tokens must have shape [batch, length], not {list(tokens.shape)}")
        count, width = tokens.shape
        lengths = torch.full((count,), width) if lengths is None else lengths.cpu()
        real = torch.arange(width) < lengths[:, None]
        trainable = real if trainable is None else real & trainable.cpu().bool()
        return cls(tokens.cpu().long(), lengths, trainable)

    @property
    def real(self) -> Tensor:
        """[b, L]: not padding."""
        return torch.arange(self.tokens.shape[1]) < self.lengths[:, None]

    @property
    def positions(self) -> Tensor:
        """[b, L]: 0 to L - 1."""
        return torch.arange(self.tokens.shape[1]).expand_as(self.tokens)

    def repeated(self, times: int) -> Self:
        parts = (self.tokens, self.lengths, self.trainable)
        documents = None if self.documents is None else self.documents.repeat_interleave(times, 0)
        tokens, lengths, trainable = (part.repeat_interleave(times, 0) for part in parts)
        return type(self)(tokens, lengths, trainable, documents)

    def split_at(self, eos_id: int) -> Self:
        """Ends a document after each end-of-text token."""
        ends = (self.tokens == eos_id).long()
        return replace(self, documents=ends.cumsum(1) - ends)

    def sometimes_shortened(self, share: float, draw: Draw) -> Self:
        """In `share` of the steps, cuts all samples to one uniform length. Shapes stay as they are."""
        if draw.shared("shorten") >= share:
            return self
        length = 1 + int(draw.shared("length") * self.tokens.shape[1])
        trainable = self.trainable & (self.positions < length)
        return replace(self, lengths=self.lengths.clamp(max=length), trainable=trainable)

    def sometimes_prompted(self, share: float, draw: Draw) -> Self:
        """In `share` of the samples, a prefix of uniform length becomes given text. The last token never does."""
        if not share:
            return self
        chosen, fraction = draw.uniforms("prompt", 2).unbind(1)
        given = (fraction * self.lengths).long() * (chosen < share)
        return replace(self, trainable=self.trainable & (self.positions >= given[:, None]))

    def spans(self) -> tuple[Tensor, Tensor]:
        """Start and end, each [b, L], of every token's document. A padding token's span is empty."""
        documents = torch.zeros_like(self.tokens) if self.documents is None else self.documents
        start = torch.searchsorted(documents, documents)
        end = torch.searchsorted(documents, documents, right=True).minimum(self.lengths[:, None])
        return start * self.real, end * self.real
