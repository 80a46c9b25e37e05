"""The learning rate and what is due, as functions of the step alone."""

import math

from mdlm_megatron.config.schema import OptimizerConfig


def is_due(step: int, every: int, last: int | None = None) -> bool:
    return step == last or (every > 0 and step % every == 0)


def warmup_steps(config: OptimizerConfig, steps: int) -> int:
    return min(config.warmup_steps, steps // 2)


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """`step` runs from 1 to `steps`. The first step after the warm-up has the peak rate."""
    warmup = warmup_steps(config, steps)
    if step <= warmup:
        return config.lr * step / (warmup + 1)
    peak_until = warmup + 1
    if config.schedule == "wsd":
        peak_until = max(peak_until, steps - (config.decay_steps or round(config.decay_share * steps)))
    if step <= peak_until:
        return config.lr
    progress = (step - peak_until) / (steps - peak_until)
    remaining = 1 - progress if config.schedule == "wsd" else (1 + math.cos(math.pi * progress)) / 2
    return config.lr * (config.final_lr_share + (1 - config.final_lr_share) * remaining)
