"""Summing gradients for a loop that may skip a step, go on accumulating, or ask for the sum twice."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvdtrain.distributed import batchnorm
from hvdtrain.distributed.engine import Engine
from hvdtrain.distributed.mixin.gradients import GradientSum, trainable_parameters
from hvdtrain.distributed.mixin.loop_checks import GradientWatch, gradient_norm


class UsersGradientSum(GradientSum):
    """Counts each rank's gradient once, whatever happens between `reduce` and the next step.

    A rank without samples cannot tell whether the others have made a new backward pass since the sum, so the ranks
    ask each other. hvdtrain's own trainer knows its order of calls, and saves that round.
    """

    def __init__(self, engine: Engine, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(engine, optimizer)
        self._watch = GradientWatch(engine, trainable_parameters(optimizer))
        self._sums: list[
            tuple[Tensor, weakref.ReferenceType[Tensor]]
        ] = []  # parameters, and the gradients that hold a sum
        self._hooks: list[RemovableHandle] = []
        self._new_pass = False

    def reduce(self, optimizer: torch.optim.Optimizer, flags: Sequence[float] = ()) -> list[float]:
        if self._reduced and not self._anything_new(optimizer, self._some_sum_was_replaced()):
            return np.sum(self._engine.gather(list(flags), self._engine.timeout), axis=0, dtype=float).tolist()
        sums = self._sum(optimizer, flags)
        parameters = trainable_parameters(optimizer)
        self._sums = [(p, weakref.ref(p.grad)) for p in parameters if p.grad is not None]
        self._hooks = [parameter.register_hook(self._before_pass) for parameter in parameters]
        return sums

    def _reduce_for_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._reduced or self._anything_new(optimizer):
            self._sum(optimizer, ())
        self._forget_sums()

    def _sum(self, optimizer: torch.optim.Optimizer, flags: Sequence[float]) -> list[float]:
        self._forget_sums()
        sums = super().reduce(optimizer, [*flags, *self._watch.report()])
        self._watch.judge(sums[len(flags) :])
        return sums[: len(flags)]

    def _anything_new(self, optimizer: torch.optim.Optimizer, replaced: bool = False) -> bool:
        batchnorm.wait_for_running_ranks(self._engine)
        own = [self._new_pass, replaced, gradient_norm(trainable_parameters(optimizer))]
        passes, replacements, norms = zip(*self._engine.gather(own, self._engine.timeout), strict=True)
        if any(passes):
            self._leave_sums_to_rank_0()
            return True
        # Clipping leaves the ranks with equal gradients. New ones that were written by hand differ.
        return any(replacements) or not np.allclose(norms, norms[0], rtol=1e-4, atol=0, equal_nan=True)

    def _some_sum_was_replaced(self) -> bool:
        return any(p.grad is not None and p.grad is not held() for p, held in self._sums)

    def _before_pass(self, _: Tensor) -> None:
        self._new_pass = True
        self._leave_sums_to_rank_0()

    def _leave_sums_to_rank_0(self) -> None:
        """So that the next sum counts the last one once, if the loop has not cleared it."""
        sums, self._sums = self._sums, []
        for parameter, _ in sums if self._engine.rank else ():
            if parameter.grad is not None:
                parameter.grad.detach().zero_()

    def _forget_sums(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._sums, self._hooks, self._new_pass = [], [], False
