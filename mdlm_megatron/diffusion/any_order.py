"""Any-order training: the likelihood of each sample under a random trajectory that fills one token per step."""

from dataclasses import dataclass, field

import torch

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.block_sizes import BlockSizes
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.diffusion.trajectory import GIVEN, UNFILLED, trajectory_batch


@dataclass(frozen=True)
class AnyOrder:
    """Blocks go from left to right, and the order inside each is uniform. Every trainable token is a target."""

    mask_id: int
    block_sizes: BlockSizes = field(default_factory=BlockSizes)
    prompt_share: float = 0.0

    def batch(self, samples: Samples, draw: Draw) -> Batch:
        samples = samples.sometimes_prompted(self.prompt_share, draw)
        length = samples.tokens.shape[1]
        start, _ = samples.spans()
        # Blocks begin where a document's given text ends, as they do in decoding.
        earlier = samples.trainable.cumsum(1) - samples.trainable.long()
        block = (earlier - earlier.gather(1, start)) // self.block_sizes.draw(draw, length)
        steps = 1 + (block + draw.uniforms("order", length)).argsort(dim=1, stable=True).argsort(dim=1)
        steps = torch.where(samples.trainable, steps, torch.where(samples.real, GIVEN, UNFILLED))
        return trajectory_batch(samples.tokens, steps, self.mask_id, documents=samples.documents, masks=length)

    def bound(self) -> "AnyOrder":
        return AnyOrder(self.mask_id, self.block_sizes.for_validation())
