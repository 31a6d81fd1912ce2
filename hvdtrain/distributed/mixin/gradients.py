"""Summing an optimizer's gradients over the ranks, in one round per step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdtrain.distributed import batchnorm
from hvdtrain.distributed.engine import Engine
from hvdtrain.distributed.failures import abandoning_lost_ranks
from hvdtrain.distributed.mixin.reducer import HorovodReducer


class GradientSum:
    """Sums an optimizer's gradients before each of its steps. Each `reduce` must follow new gradients."""

    def __init__(self, engine: Engine, optimizer: torch.optim.Optimizer) -> None:
        self._engine, self._name = engine, engine.new_name("gradients")
        self._reducer = HorovodReducer(engine, trainable_parameters(optimizer), self._name)
        self._reduced = False
        engine.has_summed_optimizer = True
        optimizer.register_step_pre_hook(self._before_step)

    def reduce(self, optimizer: torch.optim.Optimizer, flags: Sequence[float] = ()) -> list[float]:
        """Sum the gradients now. `flags` travel in the same round, and their sums are returned."""
        batchnorm.wait_for_running_ranks(self._engine)
        parameters = trainable_parameters(optimizer)
        if list(map(id, parameters)) != list(map(id, self._reducer.parameters)):  # some were frozen, thawed or added
            self._reducer = HorovodReducer(self._engine, parameters, self._name)
        used = [parameter.grad is not None for parameter in parameters]
        self._reducer.start()
        own = torch.tensor([*used, *flags], dtype=torch.float64)
        with abandoning_lost_ranks():
            sums = self._engine.sum(own, self._name).tolist()
            self._reducer.finish()
        self._reduced = True
        # One process leaves an unused parameter without a gradient, and AdamW then does not decay it.
        for parameter, users in zip(parameters, sums, strict=False):
            if not users:
                parameter.grad = None
        return sums[len(used) :]

    def _before_step(self, optimizer: torch.optim.Optimizer, args: tuple, keywords: dict) -> None:
        if any(callable(argument) for argument in (*args[1:], *keywords.values())):
            raise TypeError("A distributed optimizer takes no closure. Call backward, then step().")
        self._reduce_for_step(optimizer)
        self._reduced = False

    def _reduce_for_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._reduced:
            self.reduce(optimizer)


def trainable_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for parameter in _parameters(optimizer) if parameter.requires_grad]


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
