"""Block diffusion (Arriola et al. 2025, arXiv:2503.09573): masked diffusion in a block, given the blocks before."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.block_sizes import BlockSizes
from mdlm_megatron.diffusion.causal import next_tokens
from mdlm_megatron.diffusion.noise import Noise
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.diffusion.visibility import Visibility


@dataclass(frozen=True)
class Block:
    """L clean rows, then L noised ones. Blocks are counted from the start of a document.

    `ar_weight` adds next-token prediction on the clean rows, which then must not see the rest of their block.
    """

    mask_id: int
    block_sizes: BlockSizes
    noise: Noise = field(default_factory=Noise)
    prompt_share: float = 0.0
    causal_context: bool = False
    ar_weight: float = 0.0

    def __post_init__(self) -> None:
        if self.ar_weight and not self.causal_context:
            raise ValueError("ar_weight needs causal_context=True, or a clean row would see the token it predicts")

    def batch(self, samples: Samples, draw: Draw) -> Batch:
        samples = samples.sometimes_prompted(self.prompt_share, draw)
        tokens, positions, length = samples.tokens, samples.positions, samples.tokens.shape[1]
        masked, weight = self.noise.apply(samples.trainable, draw.levels(), draw.uniforms("mask", length))
        predicts_next, following = next_tokens(samples)

        start, end = samples.spans()
        size = self.block_sizes.draw(draw, length)
        first = torch.where(samples.real, positions - (positions - start) % size, positions)
        last = torch.where(samples.real, (first + size).minimum(end), positions + 1)
        before_block = first * samples.real
        own_start, own_end = (positions, positions + 1) if self.causal_context else (first, last)
        return Batch.predicting(
            _both(predicts_next & (self.ar_weight > 0), masked),
            tokens=_both(tokens, tokens.masked_fill(masked, self.mask_id)),
            positions=_both(positions, positions),
            visibility=Visibility.of(
                _both(start, start),
                _both(own_start * samples.real, before_block),
                _both(own_start, length + first),
                _both(own_end, length + last),
            ),
            targets=_both(following, tokens),
            weights=_both(torch.full(tokens.shape, self.ar_weight), weight[:, None].float().expand_as(tokens)),
            trainable=samples.trainable.sum(1),
        )

    def bound(self) -> "Block":
        return Block(self.mask_id, self.block_sizes.for_validation(), causal_context=self.causal_context)


def _both(clean: Tensor, noised: Tensor) -> Tensor:
    return torch.cat([clean, noised], dim=1)
