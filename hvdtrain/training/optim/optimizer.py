"""What the optimizers have in common.

They are not torch optimizers, because the first of those imports torch's compiler, which takes each rank two seconds.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hvdtrain.training.optim.weights import FlatWeights


class Optimizer(ABC):
    """A rule that changes some flat weights, given their gradient."""

    def __init__(self, weights: FlatWeights, weight_decay: float) -> None:
        self._weights = weights
        self._flat = weights.flat.detach()
        self._weight_decay = weight_decay
        # Empty before the first step. A value is a number, a tensor like the weights, or a list of other tensors.
        self._state: dict[str, Any] = {}

    @abstractmethod
    def step(self, gradient: Tensor, learning_rate: float) -> None:
        """Change the weights in place."""

    def state_dict(self) -> dict[str, Any]:
        """The state for a checkpoint. What is kept for each weight goes by parameter name, and not by their order."""
        named = {}
        for name, value in self._state.items():
            is_per_weight = isinstance(value, Tensor) and value.dim() > 0
            named[name] = self._weights.split(value) if is_per_weight else value
        return named

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = {name: self._restored(value) for name, value in state.items()}

    def _restored(self, value: Any) -> Any:
        """A copy of one value of a checkpoint, on the weights' device."""
        if isinstance(value, dict):
            return self._weights.join(value).to(self._flat)
        if isinstance(value, list):
            return [tensor.to(self._flat, copy=True) for tensor in value]
        if isinstance(value, Tensor):
            return value.to(self._flat.device, copy=True)
        return value
