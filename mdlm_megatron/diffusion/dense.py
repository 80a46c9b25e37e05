"""The MDLM loss on ordinary logits, for people with their own model."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from mdlm_megatron.diffusion.noise import loss_weight

_SCHEDULES = ("loglinear", "linear")  # two names for alpha_t = 1 - t


def mdlm_masked_forward_process(
    targets: Tensor,
    mask_token_id: int,
    t: Tensor | None = None,
    alpha_schedule: str = "loglinear",
    *,
    max_weight: float | None = 5.0,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Masks each token of `targets` [B, L] with probability `t` [B], which is uniform when not given.

    Returns `x_t` [B, L], `mask_positions` [B, L] and `loss_weights` [B] = min(1/t, max_weight).
    The default clamp is a training heuristic: the bound needs `max_weight=None`.
    """
    if alpha_schedule not in _SCHEDULES:
        raise ValueError(f"unknown alpha_schedule {alpha_schedule!r}; use 'loglinear' or 'linear'")
    if targets.dim() != 2:
        raise ValueError(f"targets must have shape (B, L), not {tuple(targets.shape)}")

    def uniform(*shape: int) -> Tensor:
        device = targets.device if generator is None else generator.device
        return torch.rand(shape, generator=generator, device=device).to(targets.device)

    t = uniform(len(targets)) if t is None else torch.as_tensor(t, device=targets.device).float()
    if t.shape != (len(targets),):
        raise ValueError(f"t must have shape ({len(targets)},), not {tuple(t.shape)}")
    if not ((t >= 0) & (t <= 1)).all():
        raise ValueError(f"t must lie in [0, 1], but runs from {t.min().item()} to {t.max().item()}")
    mask_positions = uniform(*targets.shape) < t[:, None]
    return targets.masked_fill(mask_positions, mask_token_id), mask_positions, loss_weight(t, max_weight)


def mdlm_rb_loss(
    logits: Tensor,
    targets: Tensor,
    mask_positions: Tensor,
    loss_weights: Tensor,
    ignore_index: int = -100,
    *,
    normalize: Literal["masked", "tokens"] = "masked",
) -> Tensor:
    """The mean over samples of the weighted float32 cross-entropy at masked positions; 0 if there are none.

    `logits` is [B, L, V] and `loss_weights` [B]. The default divides each sample by its masked count, a
    training heuristic. `normalize="tokens"` divides by its count of targets other than `ignore_index`,
    and with weights from `max_weight=None` gives the bound. Every column of `logits` takes part: set the
    mask token's to -inf for the SUBS parameterisation, as `mdlm_loss` does.
    """
    return _loss(logits, targets, mask_positions, loss_weights, ignore_index, normalize, None)


def mdlm_loss(
    denoiser: Callable[[Tensor], Tensor],
    targets: Tensor,
    mask_token_id: int,
    t: Tensor | None = None,
    alpha_schedule: str = "loglinear",
    ignore_index: int = -100,
    *,
    max_weight: float | None = 5.0,
    normalize: Literal["masked", "tokens"] = "masked",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Masks `targets`, calls `denoiser(x_t) -> logits` and returns their loss.

    The defaults are the clamped training recipe; `max_weight=None, normalize="tokens"` gives the bound.
    The mask token has probability zero. A target equal to `ignore_index` carries no loss; if that is
    negative, and so no token, the denoiser receives the mask token in its place.
    """
    if not callable(denoiser):
        raise TypeError("denoiser must be a callable x_t -> logits: logits have to follow the mask")
    x_t, mask_positions, weights = mdlm_masked_forward_process(
        targets, mask_token_id, t, alpha_schedule, max_weight=max_weight, generator=generator
    )
    x_t = x_t.masked_fill(targets == ignore_index, mask_token_id if ignore_index < 0 else ignore_index)
    return _loss(denoiser(x_t), targets, mask_positions, weights, ignore_index, normalize, mask_token_id)


def _loss(
    logits: Tensor,
    targets: Tensor,
    mask_positions: Tensor,
    weights: Tensor,
    ignore_index: int,
    normalize: str,
    excluded: int | None,
) -> Tensor:
    if normalize not in ("masked", "tokens"):
        raise ValueError(f"unknown normalize {normalize!r}; use 'masked' or 'tokens'")
    if logits.dim() != 3 or not logits.shape[:2] == targets.shape == mask_positions.shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (logits, targets, mask_positions))
        raise ValueError(f"logits, targets and mask_positions must be (B, L, V), (B, L), (B, L), not {shapes}")
    if weights.shape not in ((len(targets),), (len(targets), 1), targets.shape):
        raise ValueError(f"loss_weights must have shape ({len(targets)},), not {tuple(weights.shape)}")

    counted = targets != ignore_index
    predicts = mask_positions.bool() & counted
    rows = logits[predicts].float()
    if excluded is not None and excluded < rows.shape[1]:
        rows[:, excluded] = -torch.inf
    cross_entropy = torch.nn.functional.cross_entropy(rows, targets[predicts].long(), reduction="none")
    divisor = (predicts if normalize == "masked" else counted).sum(1, keepdim=True).clamp(min=1)
    scale = (weights.float().reshape(len(targets), -1) / divisor).expand_as(predicts)
    return (cross_entropy * scale[predicts]).sum() / len(targets)
