"""What every objective offers."""

from typing import Protocol

from mdlm_megatron.diffusion.batch import Batch
from mdlm_megatron.diffusion.randomness import Draw
from mdlm_megatron.diffusion.samples import Samples


class Objective(Protocol):
    def batch(self, samples: Samples, draw: Draw) -> Batch:
        """A sample's rows depend on that sample and its slot alone. Their number depends on L alone."""

    def bound(self) -> "Objective":
        """The variant whose loss is an unbiased estimate of the NELBO, with no training heuristics."""
