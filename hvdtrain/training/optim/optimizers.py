"""The optimizer over the flat weights, and its learning rate."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hvdtrain.config.schema import OptimizerConfig, ScheduleConfig
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.optim.muon import Muon
from hvdtrain.training.optim.soap import Soap
from hvdtrain.training.optim.weights import FlatWeights


def build_optimizer(config: OptimizerConfig, weights: FlatWeights, ranks: Ranks) -> torch.optim.Optimizer:
    if config.name == "soap":
        return Soap([weights.flat], config.lr, config.weight_decay, weights, ranks)
    if config.name == "muon":
        return Muon([weights.flat], config.lr, config.weight_decay, weights)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[config.name]
    return kind([weights.flat], lr=config.lr, weight_decay=config.weight_decay, fused=True)


def named_state(optimizer: torch.optim.Optimizer, weights: FlatWeights) -> dict[str, Any]:
    """The optimizer's state by parameter name, so that a checkpoint does not depend on their order."""
    return {
        name: weights.split(value) if isinstance(value, Tensor) and value.dim() else value
        for name, value in optimizer.state.get(weights.flat, {}).items()
    }


def load_named_state(optimizer: torch.optim.Optimizer, weights: FlatWeights, state: Mapping[str, Any]) -> None:
    flat = {name: weights.join(value) if isinstance(value, dict) else value for name, value in state.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: flat} if flat else {}})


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
