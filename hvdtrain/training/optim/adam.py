"""Adam, on which the other optimizers build.

They are not torch optimizers, because the first of those imports torch's compiler, which takes each rank two seconds.
A step changes tensors only in place and reads no number from the host, so that a CUDA graph can replay it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdtrain.config.schema import OptimizerConfig
from hvdtrain.training.optim.blocks import Axes
from hvdtrain.training.optim.shard import Shard

_EPSILON = 1e-8


class Adam:
    """Turns the gradient of a shard into the direction of its step, by running means of the gradient and its square."""

    usual_betas = (0.9, 0.999)

    def __init__(self, shard: Shard, config: OptimizerConfig) -> None:
        self._shard = shard
        self._beta_of_mean, self._beta_of_square = config.betas or self.usual_betas
        self._mean = shard.zeros()
        self._square = shard.zeros()

    @staticmethod
    def axes_of(name: str, shape: Sequence[int]) -> Axes:
        """The lengths along which this optimizer mixes the entries of a tensor."""
        return ()

    def corrections(self, step: int) -> list[float]:
        """What makes up for means that began at zero, in a step that is counted from 1. `direction` takes them."""
        of_mean = 1 - self._beta_of_mean**step
        of_square = 1 - self._beta_of_square**step
        return [of_mean / math.sqrt(of_square), _EPSILON * of_mean]

    def direction(self, gradient: Tensor, corrections: Tensor) -> Tensor:
        """The change that a learning rate of -1 would make. The result and `gradient` may be overwritten."""
        self._mean.lerp_(gradient, 1 - self._beta_of_mean)
        self._square.mul_(self._beta_of_square).addcmul_(gradient, gradient, value=1 - self._beta_of_square)
        factor, floor = corrections
        spread = self._square.sqrt().mul_(factor).add_(floor)
        return torch.div(self._mean, spread, out=spread)

    def refreshes_after(self, step: int) -> bool:
        """Whether `refresh` must follow that step."""
        return False

    def refresh(self) -> None:
        """Do the work that only some steps need."""

    def tensors(self) -> list[Tensor]:
        """All that a step changes."""
        return [self._mean, self._square]

    def state_dict(self) -> dict[str, Any]:
        """The state of all shards, for a checkpoint. All ranks must ask for it."""
        by_name = self._shard.all_weights.split
        joined = self._shard.joined
        return {"exp_avg": by_name(joined(self._mean)), "exp_avg_sq": by_name(joined(self._square))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        flat = self._shard.all_weights.join
        self._mean.copy_(self._shard.part_of(flat(state["exp_avg"])))
        self._square.copy_(self._shard.part_of(flat(state["exp_avg_sq"])))
