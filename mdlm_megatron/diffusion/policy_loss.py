"""GRPO's advantages and its loss per token (Shao et al. 2024, arXiv:2402.03300)."""

from dataclasses import dataclass

import torch
from torch import Tensor

_SMALLEST_DEVIATION = 1e-6


def group_advantages(rewards: Tensor, normalize: bool) -> Tensor:
    """[groups, G] float64. A group of equal rewards gets exact zeros: Adam would scale rounding up to a full step."""
    centred = rewards - rewards.mean(1, keepdim=True)
    if normalize:
        centred = centred / rewards.std(1, keepdim=True).clamp(min=_SMALLEST_DEVIATION)
    return torch.where((rewards == rewards[:, :1]).all(1, keepdim=True), 0, centred)


@dataclass(frozen=True)
class PolicyLoss:
    """Each tensor has one entry per drawn token [n]. All log-probabilities are at the rollouts' temperature."""

    advantages: Tensor
    old_logp: Tensor
    reference_logp: Tensor | None
    clip: float
    beta: float

    def __call__(self, logp: Tensor, rows: slice = slice(None)) -> Tensor:
        """The loss of each of `rows`, whose log-probabilities are `logp`."""
        ratio, advantages = (logp - self.old_logp[rows]).exp(), self.advantages[rows]
        surrogate = torch.minimum(ratio * advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * advantages)
        return self.beta * self.kl(logp, rows) - surrogate

    def kl(self, logp: Tensor, rows: slice = slice(None)) -> Tensor:
        if self.reference_logp is None:
            return torch.zeros_like(logp)
        gap = self.reference_logp[rows] - logp
        return gap.expm1() - gap

    def ratio_error(self, logp: Tensor) -> Tensor:
        return (logp - self.old_logp).expm1().abs()

    def clipped(self, logp: Tensor) -> Tensor:
        """Where clipping has taken the gradient away."""
        return (logp - self.old_logp).expm1() * self.advantages.sign() > self.clip
