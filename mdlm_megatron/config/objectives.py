"""From the `objective` section to an objective."""

from mdlm_megatron.config.schema import ObjectiveConfig
from mdlm_megatron.diffusion.causal import Causal
from mdlm_megatron.diffusion.mdlm import MDLM
from mdlm_megatron.diffusion.noise import Noise
from mdlm_megatron.diffusion.objective import Objective
from mdlm_megatron.vocabulary import Vocabulary


def build_objective(config: ObjectiveConfig, vocabulary: Vocabulary) -> Objective:
    if config.name == "causal":
        return Causal()
    return MDLM(vocabulary.mask_id, Noise(config.estimator, config.max_weight, config.normalize))
