"""Importing this module imports Megatron, without the notices that our users can do nothing about."""

import logging
import warnings

_NOTICES = (
    "Transformer Engine and Apex are not installed",
    "Apex is not installed",
    "absl.logging is not installed",
    "MimoModelConfig is experimental",
    "full scope is deprecated",
    "The next bucket's parameter all-gather operation has already been dispatched",
    "When using (async grad allreduce|sequence parallelism) it is recommended",  # GPU training does set it
    "The argument order of load has been changed",
    "torch.distributed is disabled, unavailable or uninitialized, assuming the intent is to load",
    r"`torch.distributed.(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
)

for notice in _NOTICES:
    warnings.filterwarnings("ignore", message=notice)
logging.getLogger("torch.utils.cpp_extension").addFilter(
    lambda record: "No CUDA runtime is found" not in record.getMessage()
)

import megatron.core.models.gpt.gpt_layer_specs  # noqa: E402
import megatron.core.models.mimo  # noqa: E402 (building an optimizer imports it)
import megatron.core.optimizer  # noqa: E402, F401
