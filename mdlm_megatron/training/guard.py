"""Decides whether an update is applied. Every rank has the same numbers, so all decide alike."""

import math
import statistics

from mdlm_megatron.checkpoint.folder import Updates
from mdlm_megatron.config.schema import OptimizerConfig

_WINDOW, _FEWEST = 32, 8


class Guard:
    """`streak` counts the non-finite updates since the last finite one. `reason` is why the last was skipped."""

    def __init__(self, config: OptimizerConfig, updates: Updates) -> None:
        self._config, self.updates = config, updates
        self.streak, self.reason = 0, ""

    @property
    def diverged(self) -> bool:
        return self.streak >= self._config.max_non_finite

    def accepts(self, loss: float, norm: float) -> bool:
        updates, recent, factor = self.updates, self.updates.recent_norms, self._config.spike_factor
        if not (math.isfinite(loss) and math.isfinite(norm)):
            self.streak, self.reason = self.streak + 1, "non_finite"
            self.updates = updates.model_copy(update={"non_finite": updates.non_finite + 1})
            return False
        spike = bool(factor and len(recent) >= _FEWEST and norm > factor * statistics.median(recent))
        self.streak, self.reason = 0, "spike" if spike else ""
        self.updates = Updates(
            applied=updates.applied + (not spike),
            non_finite=updates.non_finite,
            spikes=updates.spikes + spike,
            # Spikes count too, so a norm that has risen for good is accepted again. A zero norm says nothing.
            recent_norms=(*recent, norm)[-_WINDOW:] if norm else recent,
        )
        return not spike
