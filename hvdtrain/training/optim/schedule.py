"""The schedule of the learning rate."""

import math
from collections.abc import Mapping

from hvdtrain.config.schema import ScheduleConfig


class Schedule:
    """The learning rate of each step, as a fraction of the highest."""

    def __init__(self, config: ScheduleConfig) -> None:
        self._config = config
        self._plateau = 1.0

    def fraction(self, step: int, total_steps: int, second_stage_step: int | None) -> float:
        """`step` counts from 0. A second stage starts from the top again, without a warm-up."""
        config = self._config
        top = config.warmup_steps if second_stage_step is None else second_stage_step
        if step < top:
            return (step + 1) / config.warmup_steps * self._plateau
        if config.name != "cosine":
            return self._plateau
        progress = min(1, (step - top) / max(1, total_steps - top))  # a resumed run may have fewer epochs
        return config.floor + (1 - config.floor) * (1 + math.cos(math.pi * progress)) / 2

    def restart(self) -> None:
        self._plateau = 1.0

    def after_epoch(self, stale_epochs: int) -> None:
        """`stale_epochs` have passed since the loss was last at its best."""
        config = self._config
        if config.name == "plateau" and stale_epochs and stale_epochs % config.patience == 0:
            self._plateau = max(config.floor, self._plateau * config.factor)

    def state_dict(self) -> dict[str, float]:
        return {"plateau": self._plateau}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._plateau = state["plateau"]
