"""Clean sequences, as an objective receives them."""

from collections.abc import Sequence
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
    examples   [b]     the samples whose documents are fine-tuning examples. None: none is
    """

    tokens: Tensor
    lengths: Tensor
    trainable: Tensor
    documents: Tensor | None = None
    examples: Tensor | None = None

    @classmethod
    def of(cls, tokens: Tensor, lengths: Tensor | None = None, trainable: Tensor | None = None) -> Self:
        if tokens.dim() != 2:
            raise ValueError(f"tokens must have shape [batch, length], not {list(tokens.shape)}")
        count, width = tokens.shape
        lengths = torch.full((count,), width) if lengths is None else lengths.cpu()
        real = torch.arange(width) < lengths[:, None]
        trainable = real if trainable is None else real & trainable.cpu().bool()
        return cls(tokens.cpu().long(), lengths, trainable)

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> Self:
        """One after the other. All have the same L."""
        documents = [torch.zeros_like(part.tokens) if part.documents is None else part.documents for part in parts]
        return cls(
            torch.cat([part.tokens for part in parts]),
            torch.cat([part.lengths for part in parts]),
            torch.cat([part.trainable for part in parts]),
            None if all(part.documents is None for part in parts) else torch.cat(documents),
            None if all(part.examples is None for part in parts) else torch.cat([~part.is_text for part in parts]),
        )

    @property
    def is_text(self) -> Tensor:
        """[b]: running text, which may be cut or given from any place on. Examples may not."""
        return torch.ones(len(self.tokens), dtype=torch.bool) if self.examples is None else ~self.examples

    @property
    def real(self) -> Tensor:
        """[b, L]: not padding."""
        return torch.arange(self.tokens.shape[1]) < self.lengths[:, None]

    @property
    def positions(self) -> Tensor:
        """[b, L]: 0 to L - 1."""
        return torch.arange(self.tokens.shape[1]).expand_as(self.tokens)

    def repeated(self, times: int) -> Self:
        return self.picked(torch.arange(len(self.tokens)).repeat_interleave(times))

    def picked(self, index: Tensor | list[int]) -> Self:
        return replace(self, **{name: part[index] for name, part in vars(self).items() if part is not None})

    def split_at(self, eos_id: int) -> Self:
        """Ends a document after each end-of-text token."""
        ends = (self.tokens == eos_id).long()
        return replace(self, documents=ends.cumsum(1) - ends)

    def sometimes_shortened(self, share: float, draw: Draw) -> Self:
        """In `share` of the steps, cuts all samples of text to one uniform length. Shapes stay as they are."""
        if draw.shared("shorten") >= share:
            return self
        length = 1 + int(draw.shared("length") * self.tokens.shape[1])
        lengths = torch.where(self.is_text, self.lengths.clamp(max=length), self.lengths)
        return replace(self, lengths=lengths, trainable=self.trainable & (self.positions < lengths[:, None]))

    def sometimes_prompted(self, share: float, draw: Draw) -> Self:
        """In `share` of the samples of text, a prefix of uniform length becomes given. The last token never does."""
        if not share:
            return self
        chosen, fraction = draw.uniforms("prompt", 2).unbind(1)
        given = (fraction * self.lengths).long() * ((chosen < share) & self.is_text)
        return replace(self, trainable=self.trainable & (self.positions >= given[:, None]))

    def spans(self) -> tuple[Tensor, Tensor]:
        """Start and end, each [b, L], of every token's document. A padding token's span is empty."""
        documents = torch.zeros_like(self.tokens) if self.documents is None else self.documents
        start = torch.searchsorted(documents, documents)
        end = torch.searchsorted(documents, documents, right=True).minimum(self.lengths[:, None])
        return start * self.real, end * self.real
