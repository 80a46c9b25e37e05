"""The block size of each sample."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mdlm_megatron.diffusion.randomness import Draw


@dataclass(frozen=True)
class BlockSizes:
    """Each sample draws one of `choices`; None is the whole sequence. Validation uses the first."""

    choices: tuple[int | None, ...] = (None,)

    def __post_init__(self) -> None:
        if not self.choices or any(size is not None and size < 1 for size in self.choices):
            raise ValueError(f"block sizes must be positive or None, and at least one, not {self.choices}")

    def draw(self, draw: Draw, length: int) -> Tensor:
        """[b, 1]."""
        sizes = torch.tensor([min(size or length, length) for size in self.choices])
        if len(sizes) == 1:
            return sizes.expand(len(draw.slots), 1)
        return sizes[(draw.uniforms("block size", 1) * len(sizes)).long()]

    def for_validation(self) -> "BlockSizes":
        return BlockSizes(self.choices[:1])
