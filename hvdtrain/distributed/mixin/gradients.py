"""When the gradients of a user's optimizer are summed over the ranks."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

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
from hvdtrain.runtime.errors import InputError


class GradientSum:
    """Sums an optimizer's gradients before each of its steps, so that each rank's gradient counts exactly once.

    A loop may ask for the sum early with `reduce`, and may then clip it, skip the step, go on accumulating, or ask
    again. A rank without samples cannot tell which of these the others did, so after an early sum the ranks ask each
    other whether another one is needed.

    After `gather_batch`, every backward pass ends in `average`, and the step has nothing left to sum.

    The optimizer is passed to each call and never kept, so that it is freed when the user drops it.
    """

    def __init__(self, engine: Engine, optimizer: Optimizer) -> None:
        parameters = _trainable_parameters(optimizer)
        self._engine = engine
        self.name = engine.new_name("gradients")
        self._reducer = HorovodReducer(engine, parameters, self.name)
        self._watch = GradientWatch(engine, parameters)

        # These describe an early sum, from `reduce` until the next step.
        self._has_early_sum = False
        self._summed_gradients: dict[Tensor, weakref.ReferenceType[Tensor]] = {}  # by parameter
        self._backward_hooks: list[RemovableHandle] = []
        self._has_new_pass = False

        self._is_averaged = False  # since the last step

        engine.sums_gradients = True
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def average(self, optimizer: Optimizer) -> None:
        """Replace the gradients by their means over the ranks. What all ranks had before this pass stays as it is."""
        self._sum(optimizer, flags=())
        for parameter in _trainable_parameters(optimizer):
            if parameter.grad is not None:
                parameter.grad.detach().div_(self._engine.size)
        self._is_averaged = True

    def reduce(self, optimizer: Optimizer, flags: Sequence[float] = ()) -> list[float]:
        """Sum the gradients now, unless they are a sum already. Return the sums of `flags` over the ranks."""
        if self._is_averaged:
            self._require_equal_gradients(optimizer)
        is_summed = self._has_early_sum and not self._needs_another_sum(optimizer, self._was_sum_replaced())
        if self._is_averaged or is_summed:
            flags_by_rank = self._engine.gather(list(flags), self._engine.timeout)
            return np.sum(flags_by_rank, axis=0, dtype=float).tolist()
        flag_sums = self._sum(optimizer, flags)
        self._remember_early_sum(optimizer)
        return flag_sums

    def _before_step(self, optimizer: Optimizer, args: tuple, keywords: dict) -> tuple[tuple, dict] | None:
        if len(args) > 1 and callable(args[1]):  # the first is the optimizer
            return (args[0], self._summing(optimizer, args[1]), *args[2:]), keywords
        if callable(keywords.get("closure")):
            return args, keywords | {"closure": self._summing(optimizer, keywords["closure"])}
        if self._is_averaged:
            self._require_equal_gradients(optimizer)
        elif not self._has_early_sum or self._needs_another_sum(optimizer):
            self._sum(optimizer, flags=())
        return None

    def _after_step(self, *_: Any) -> None:
        self._forget_early_sum()
        self._is_averaged = False

    def _summing(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Return a closure that leaves the whole gradient and returns the whole loss, as L-BFGS needs."""

        def summing_closure() -> Any:
            loss = closure()
            local_loss = 0.0 if loss is None else float(torch.as_tensor(loss, dtype=torch.float64).detach())
            total, losses = self.reduce(optimizer, [local_loss, loss is not None])
            if self._is_averaged or not losses:
                return loss
            return torch.tensor(total, dtype=torch.float64)

        return summing_closure

    def _require_equal_gradients(self, optimizer: Optimizer) -> None:
        norms = self._engine.gather(gradient_norm(_trainable_parameters(optimizer)), self._engine.timeout)
        if _differ(norms):
            raise InputError(
                "The ranks' gradients differ, although the batch was gathered. Within one step, every loss must be "
                "worked out from what gather_batch returns."
            )

    def _sum(self, optimizer: Optimizer, flags: Sequence[float]) -> list[float]:
        """Replace each gradient by its sum over the ranks, and return the sums of `flags`."""
        self._forget_early_sum()
        batchnorm.wait_for_running_ranks(self._engine)
        parameters = _trainable_parameters(optimizer)
        if not self._reducer.fits(parameters):
            self._reducer = HorovodReducer(self._engine, parameters, self.name)

        # All the small numbers travel in one tensor, beside the gradients.
        has_gradient = [parameter.grad is not None for parameter in parameters]
        report = self._watch.report()
        message = torch.tensor([*has_gradient, *flags, *report], dtype=torch.float64)
        self._reducer.start()
        with abandoning_lost_ranks():
            sums = self._engine.sum(message, self.name)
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
        return any(replacements) or _differ(norms)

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


def _differ(norms: Sequence[float]) -> bool:
    """Return whether the norms of the ranks' gradients differ by more than rounding."""
    return not np.allclose(norms, norms[0], rtol=1e-4, atol=0, equal_nan=True)


def _trainable_parameters(optimizer: Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += [parameter for parameter in group["params"] if parameter.requires_grad]
    return parameters
