"""The update of a set of weights from their gradient."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from hvdtrain.config.schema import Config, OptimizerConfig
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.optim.adam import Adam
from hvdtrain.training.optim.muon import Muon
from hvdtrain.training.optim.optimizer import Optimizer
from hvdtrain.training.optim.soap import Soap
from hvdtrain.training.optim.weights import FlatWeights, MovingAverage


class Update:
    """Clips the gradient, steps the optimizer and averages the weights, for one set of tensors.

    It needs nothing of a model's other tensors but the norm of the whole gradient, so those can have an Update of
    their own.
    """

    def __init__(self, weights: FlatWeights, config: Config, ranks: Ranks) -> None:
        self._weights = weights
        self._clip_norm = config.training.clip_norm
        self._is_relative = config.optimizer.relative
        self._optimizer = build_optimizer(config.optimizer, weights, ranks)
        self._average = MovingAverage(weights, config.training.ema_decay or 0.0)
        self._corrections: list[Callable[[], None]] = []

    def apply(self, gradient: Tensor, whole_norm: float, learning_rate: float) -> None:
        """Take one step. `gradient` is flat, and is changed. `whole_norm` is the norm of the whole model's."""
        if self._clip_norm is not None and whole_norm > self._clip_norm:
            gradient.mul_(self._clip_norm / whole_norm)
        with self._weights.relative_change() if self._is_relative else nullcontext():
            self._optimizer.step(gradient, learning_rate)
        for correct in self._corrections:
            correct()
        self._average.update()

    def after_each_step(self, correct: Callable[[], None]) -> None:
        """Let `correct` change the weights that the optimizer leaves, before they are averaged."""
        self._corrections.append(correct)

    def averaged(self) -> AbstractContextManager[None]:
        """A context inside which the tensors hold their moving average."""
        return self._average.applied()

    def state_dict(self) -> dict[str, Any]:
        return {"ema": self._average.state_dict(), "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average.load_state_dict(state["ema"])
        self._optimizer.load_state_dict(state["optimizer"])


def build_optimizer(config: OptimizerConfig, weights: FlatWeights, ranks: Ranks) -> Optimizer:
    """The optimizer that the config names."""
    if config.name == "soap":
        return Soap(weights, config.weight_decay, ranks)
    if config.name == "muon":
        return Muon(weights, config.weight_decay)
    return Adam(weights, config.weight_decay, decoupled=config.name == "adamw")
