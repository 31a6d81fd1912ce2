"""When the gradients of a user's optimizer are summed over the ranks."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from hvdtrain.distributed import batchnorm
from hvdtrain.distributed.engine import Engine
from hvdtrain.distributed.failures import abandoning_lost_ranks
from hvdtrain.distributed.mixin.loop_checks import GradientWatch, gradient_norm
from hvdtrain.distributed.mixin.reducer import HorovodReducer


class GradientSum:
    """Sums an optimizer's gradients before each of its steps, so that each rank's gradient counts exactly once.

    A loop may ask for the sum early with `reduce`, and may then clip it, skip the step, go on accumulating, or ask
    again. A rank without samples cannot tell which of these the others did, so after an early sum the ranks ask each
    other whether another one is needed.

    The optimizer is passed to each call and never kept, so that it is freed when the user drops it.
    """

    def __init__(self, engine: Engine, optimizer: Optimizer) -> None:
        parameters = _trainable_parameters(optimizer)
        self._engine = engine
        self._name = engine.new_name("gradients")
        self._reducer = HorovodReducer(engine, parameters, self._name)
        self._watch = GradientWatch(engine, parameters)

        # These describe an early sum, from `reduce` until the next step.
        self._has_early_sum = False
        self._summed_gradients: dict[Tensor, weakref.ReferenceType[Tensor]] = {}  # by parameter
        self._backward_hooks: list[RemovableHandle] = []
        self._has_new_pass = False

        engine.sums_gradients = True
        optimizer.register_step_pre_hook(self._before_step)

    def reduce(self, optimizer: Optimizer, flags: Sequence[float] = ()) -> list[float]:
        """Sum the gradients now, unless they are a sum already. Return the sums of `flags` over the ranks."""
        if self._has_early_sum and not self._needs_another_sum(optimizer, self._was_sum_replaced()):
            flags_by_rank = self._engine.gather(list(flags), self._engine.timeout)
            return np.sum(flags_by_rank, axis=0, dtype=float).tolist()
        flag_sums = self._sum(optimizer, flags)
        self._remember_early_sum(optimizer)
        return flag_sums

    def _before_step(self, optimizer: Optimizer, args: tuple, keywords: dict) -> None:
        step_arguments = [*args[1:], *keywords.values()]  # the first is the optimizer
        if any(callable(argument) for argument in step_arguments):
            raise TypeError("A distributed optimizer takes no closure. Call backward, then step().")
        if not self._has_early_sum or self._needs_another_sum(optimizer):
            self._sum(optimizer, flags=())
        self._forget_early_sum()

    def _sum(self, optimizer: Optimizer, flags: Sequence[float]) -> list[float]:
        """Replace each gradient by its sum over the ranks, and return the sums of `flags`."""
        self._forget_early_sum()
        batchnorm.wait_for_running_ranks(self._engine)
        parameters = _trainable_parameters(optimizer)
        if not self._reducer.fits(parameters):
            self._reducer = HorovodReducer(self._engine, parameters, self._name)

        # All the small numbers travel in one tensor, beside the gradients.
        has_gradient = [parameter.grad is not None for parameter in parameters]
        report = self._watch.report()
        message = torch.tensor([*has_gradient, *flags, *report], dtype=torch.float64)
        self._reducer.start()
        with abandoning_lost_ranks():
            sums = self._engine.sum(message, self._name)
            self._reducer.finish()
        ranks_with_gradient, flag_sums, reports = sums.split([len(parameters), len(flags), len(report)])

        # One process leaves an unused parameter without a gradient, and AdamW then does not decay it.
        for parameter, rank_count in zip(parameters, ranks_with_gradient.tolist(), strict=True):
            if rank_count == 0:
                parameter.grad = None
        self._watch.judge(reports.tolist())
        return flag_sums.tolist()

    def _needs_another_sum(self, optimizer: Optimizer, was_replaced: bool = False) -> bool:
        """Ask all ranks whether any has new gradients since the early sum."""
        batchnorm.wait_for_running_ranks(self._engine)
        norm = gradient_norm(_trainable_parameters(optimizer))
        answers = self._engine.gather([self._has_new_pass, was_replaced, norm], self._engine.timeout)
        new_passes, replacements, norms = zip(*answers, strict=True)
        if any(new_passes):
            self._leave_sum_to_rank_0()
            return True
        # Clipping leaves the ranks with equal gradients. New ones that were written by hand differ.
        return any(replacements) or not np.allclose(norms, norms[0], rtol=1e-4, atol=0, equal_nan=True)

    def _was_sum_replaced(self) -> bool:
        """Return whether the loop has given some parameter another tensor as its gradient since the early sum."""
        return any(
            parameter.grad is not None and parameter.grad is not summed_gradient()
            for parameter, summed_gradient in self._summed_gradients.items()
        )

    def _before_backward_pass(self, _gradient: Tensor) -> None:
        self._has_new_pass = True
        self._leave_sum_to_rank_0()

    def _leave_sum_to_rank_0(self) -> None:
        """Zero the early sum on all other ranks, so that the next sum counts it once if the loop has not cleared it."""
        if self._engine.rank != 0:
            for parameter in self._summed_gradients:
                if parameter.grad is not None:
                    parameter.grad.detach().zero_()
        self._summed_gradients = {}

    def _remember_early_sum(self, optimizer: Optimizer) -> None:
        self._has_early_sum = True
        for parameter in _trainable_parameters(optimizer):
            self._backward_hooks.append(parameter.register_hook(self._before_backward_pass))
            if parameter.grad is not None:
                self._summed_gradients[parameter] = weakref.ref(parameter.grad)

    def _forget_early_sum(self) -> None:
        for hook in self._backward_hooks:
            hook.remove()
        self._has_early_sum = False
        self._summed_gradients = {}
        self._backward_hooks = []
        self._has_new_pass = False


def _trainable_parameters(optimizer: Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += [parameter for parameter in group["params"] if parameter.requires_grad]
    return parameters
