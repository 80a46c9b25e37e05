"""Importing this module imports Megatron, without the notices that our users can do nothing about."""

import contextlib
import gc
import logging
import sys
import warnings
from collections.abc import Iterator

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


@contextlib.contextmanager
def _quickly() -> Iterator[None]:
    """Imports make no garbage worth looking for. Megatron's timers, which we do not use, would import wandb: half a
    second, and two temporary folders that a killed rank leaves behind."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        if "wandb" not in sys.modules:
            sys.modules["wandb"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "wandb")
        yield


with _quickly():
    import megatron.core.models.gpt.experimental_attention_variant_module_specs  # making a config imports it
    import megatron.core.models.gpt.gpt_layer_specs
    import megatron.core.models.mimo  # building an optimizer imports it
    import megatron.core.optimizer  # noqa: F401
