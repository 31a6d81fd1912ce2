"""Checks for loops that would run on several ranks, and silently learn something else than on one."""

import atexit
import logging
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hvdtrain.distributed.engine import Engine
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

_STEPS_BEFORE_DISTRIBUTE = 10  # a few may serve to give an optimizer its state
_WATCHED_STEPS = 20  # a faulty loop is so from its start, and watching costs a norm for each parameter
_EQUAL_STEPS = 3  # in a row, after which equal gradients on all ranks are no accident
_SHARE_THE_DATA = "give each rank its share of each batch with hvdtrain.BalancedBatchSampler"


@cache  # a program may make several trainers
def watch_for_undistributed_steps(engine: Engine) -> None:
    """Look out for steps in a job that has distributed no optimizer.

    They are refused if the ranks divide the batches. Otherwise each rank gets what one process would, which is only
    a waste, and earns a warning.
    """
    counter = _StepCounter(engine)
    register_optimizer_step_pre_hook(counter.count)
    atexit.register(counter.after_a_short_run)


class _StepCounter:
    """Counts the steps of all optimizers in the process, and objects if none of them is distributed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps = 0

    def count(self, *_: Any) -> None:
        if self._engine.divides_batches and not self._engine.sums_gradients:
            raise InputError(
                f"No optimizer was passed to distribute(), so each of the {self._engine.size} ranks would learn from "
                "its own share of the data alone. Call self.distribute(model, optimizer) before the first step."
            )
        self._steps += 1
        if self._steps == _STEPS_BEFORE_DISTRIBUTE:
            self._warn()

    def after_a_short_run(self) -> None:
        if 0 < self._steps < _STEPS_BEFORE_DISTRIBUTE:
            self._warn()

    def _warn(self) -> None:
        if not self._engine.sums_gradients:
            log.warning(
                "No optimizer was passed to distribute(), so each of the %d ranks trains a model of its own. "
                "Inheriting from HorovodMixin is not enough: call self.distribute(model, optimizer), and %s.",
                self._engine.size,
                _SHARE_THE_DATA,
            )


class _PassResult(NamedTuple):
    """A gradient as a backward pass left it."""

    version: int  # torch's count of changes in place
    norm: Tensor


class GradientWatch:
    """Refuses a loop that clips before the sum, or in which all ranks train on the same data.

    In the first steps it compares each rank's gradient as the backward pass left it and as it enters the sum.
    """

    def __init__(self, engine: Engine, parameters: Sequence[Tensor]) -> None:
        self._engine = engine
        self._steps_left = _WATCHED_STEPS
        self._equal_steps = 0
        self._pass_results: dict[Tensor, _PassResult] = {}  # by parameter
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._after_pass) for parameter in parameters]

    def report(self) -> list[float]:
        """Return a flat table to be summed over the ranks. Each rank fills its row, so the sum shows them all.

        A row says whether the gradient has changed since its pass, its norm then, and its norm now.
        """
        if not self._steps_left:
            return []
        parameters = []
        norms_after_pass = []
        was_changed = False
        for parameter, result in self._pass_results.items():
            if parameter.grad is None or not parameter.grad.any():
                continue  # a gradient that has been cleared since its pass says nothing
            parameters.append(parameter)
            norms_after_pass.append(result.norm)
            if parameter.grad._version != result.version:
                was_changed = True
        rows = np.zeros((self._engine.size, 3))
        if parameters:
            norm_after_pass = torch.nn.utils.get_total_norm(norms_after_pass).item()
            rows[self._engine.rank] = was_changed, norm_after_pass, gradient_norm(parameters)
        return rows.ravel().tolist()

    def judge(self, summed_reports: Sequence[float]) -> None:
        """Raise if the reports show a faulty loop. All ranks judge the same sums, so all of them raise."""
        if not self._steps_left:
            return
        self._pass_results.clear()
        self._steps_left -= 1
        rows = np.reshape(summed_reports, (-1, 3))
        has_gradient = np.isfinite(rows).all(axis=1) & (rows[:, 1] > 0)
        refusal = self._refusal(rows[has_gradient])
        if refusal:
            self._stop_watching()
            raise InputError(refusal)
        if not self._steps_left:
            self._stop_watching()

    def _refusal(self, rows: np.ndarray) -> str | None:
        """Return what is wrong with the loop, given the rows of the ranks that have a gradient, or None."""
        was_changed, norms_after_pass, norms_now = rows.T
        are_alike = len(rows) == self._engine.size and _all_equal(norms_after_pass)
        self._equal_steps = self._equal_steps + 1 if are_alike else 0
        factors = norms_now / norms_after_pass
        # One factor for all ranks, as in a division by the number of passes, may come before the sum or after it.
        is_only_scaled = _all_equal(factors) and not _all_equal([1, *factors]) and not are_alike
        if was_changed.any() and not is_only_scaled:
            return (
                "The gradients were changed before they were summed over the ranks. If that was clipping, each rank "
                "clipped its own part, and the result depends on the number of ranks. Call "
                "self.reduce_gradients(optimizer) before you clip or change them."
            )
        if self._equal_steps == _EQUAL_STEPS:
            return (
                f"All {self._engine.size} ranks compute the same gradient, so each seems to train on all the data, "
                f"and the sum is {self._engine.size} times too large. To divide the work, {_SHARE_THE_DATA}."
            )
        return None

    def _after_pass(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._pass_results[parameter] = _PassResult(parameter.grad._version, _norm(parameter.grad))

    def _stop_watching(self) -> None:
        self._steps_left = 0
        for hook in self._hooks:
            hook.remove()


def gradient_norm(parameters: Sequence[Tensor]) -> float:
    """Return the norm of all the parameters' gradients together."""
    norms = [_norm(parameter.grad) for parameter in parameters if parameter.grad is not None]
    return torch.nn.utils.get_total_norm(norms).item()


def _norm(gradient: Tensor) -> Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    return torch.linalg.vector_norm(gradient.detach().to_dense(), dtype=dtype)


def _all_equal(values: Any) -> bool:
    return bool(np.allclose(values, values[:1], rtol=1e-5, atol=0))
