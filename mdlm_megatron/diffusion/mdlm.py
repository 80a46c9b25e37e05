"""Masked diffusion (Sahoo et al. 2024, arXiv:2406.07524): every row sees its whole document."""

from dataclasses import dataclass, field

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.noise import Noise
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples
from mdlm_megatron.diffusion.visibility import Visibility


@dataclass(frozen=True)
class MDLM:
    mask_id: int
    noise: Noise = field(default_factory=Noise)

    def batch(self, samples: Samples, draw: Draw) -> Batch:
        uniforms = draw.uniforms("mask", samples.tokens.shape[1])
        masked, weight = self.noise.apply(samples.trainable, draw.levels(), uniforms)
        return Batch.predicting(
            masked,
            tokens=samples.tokens.masked_fill(masked, self.mask_id),
            positions=samples.positions,
            visibility=bidirectional(samples),
            targets=samples.tokens,
            weights=weight[:, None],
            trainable=samples.trainable.sum(1),
        )

    def bound(self) -> "MDLM":
        return MDLM(self.mask_id)


def bidirectional(samples: Samples) -> Visibility:
    start, end = samples.spans()
    whole = end - start == samples.tokens.shape[1]
    return Visibility("everything") if whole.all() else Visibility.context_and_self(start, end)
