"""The schedule of the learning rate and of the energy's weight."""

import math
from collections.abc import Mapping

from hvdtrain.config.schema import ScheduleConfig


class Schedule:
    """The learning rate of each step, as a fraction of the highest."""

    def __init__(self, config: ScheduleConfig) -> None:
        self.config = config
        self._plateau = 1.0  # what the schedule `plateau` has lowered the rate to

    def fraction(self, step: int, total_steps: int, second_stage_step: int | None) -> float:
        """The fraction for a step, counted from 0. A second stage starts from the top again, without a warm-up."""
        config = self.config
        peak_step = config.warmup_steps if second_stage_step is None else second_stage_step
        if step < peak_step:
            return (step + 1) / config.warmup_steps * self._plateau
        if config.name != "cosine":
            return self._plateau
        progress = min(1, (step - peak_step) / max(1, total_steps - peak_step))  # a resumed run may have fewer epochs
        return config.floor + (1 - config.floor) * (1 + math.cos(math.pi * progress)) / 2

    def energy_fraction(self, step: int, total_steps: int) -> float:
        """The energy's weight in a step, as a fraction of the last. It rises late, once the learning rate is low."""
        progress = min(1.0, (step + 1) / total_steps)
        return self.config.first_energy_weight ** (1 - progress**3)

    def restart(self) -> None:
        """Forget any plateau, as the second stage does."""
        self._plateau = 1.0

    def after_epoch(self, stale_epochs: int) -> None:
        """Lower the rate if the schedule is `plateau` and the loss has not been at its best for `stale_epochs`."""
        config = self.config
        if config.name == "plateau" and stale_epochs and stale_epochs % config.patience == 0:
            self._plateau = max(config.floor, self._plateau * config.factor)

    def state_dict(self) -> dict[str, float]:
        return {"plateau": self._plateau}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._plateau = state["plateau"]
