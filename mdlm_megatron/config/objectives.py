"""From the `objective` section to an objective."""

from typing import assert_never

from mdlm_megatron.config.schema import ObjectiveConfig
from mdlm_megatron.diffusion.any_order import AnyOrder
from mdlm_megatron.diffusion.block import Block
from mdlm_megatron.diffusion.block_sizes import BlockSizes
from mdlm_megatron.diffusion.causal import Causal
from mdlm_megatron.diffusion.mdlm import MDLM
from mdlm_megatron.diffusion.noise import Noise
from mdlm_megatron.diffusion.objective import Objective
from mdlm_megatron.vocabulary import Vocabulary


def build_objective(config: ObjectiveConfig, vocabulary: Vocabulary) -> Objective:
    if config.name == "causal":
        return Causal()
    noise, sizes = Noise(config.estimator, config.max_weight, config.normalize), BlockSizes(config.block_sizes)
    if config.name == "any_order":
        return AnyOrder(vocabulary.mask_id, sizes, config.prompt_share)
    if config.name == "block":
        return Block(vocabulary.mask_id, sizes, noise, config.prompt_share, config.ar_weight > 0, config.ar_weight)
    if config.name == "mdlm":
        return MDLM(vocabulary.mask_id, noise)
    assert_never(config.name)
