"""Stopping the mistakes with which a user's loop would run on several ranks, and silently learn something else."""

import atexit
import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hvdtrain.distributed.engine import Engine
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

_STEPS_BEFORE_DISTRIBUTE = 10  # a few may serve to give an optimizer its state
_WATCHED_STEPS = 20  # both mistakes are in a loop from its start, and watching costs a norm for each parameter
_EQUAL_STEPS = 3
_SHARE_THE_DATA = "give each rank its share of each batch with hvdtrain.BalancedBatchSampler"


@cache  # a program may make several trainers
def watch_for_undistributed_steps(engine: Engine) -> None:
    """Look out for steps in a job that has distributed no optimizer.

    They are refused if the ranks divide the batches. Otherwise each rank gets what one process would, which is only
    a waste, and earns a warning.
    """
    watch = _StepCount(engine)
    register_optimizer_step_pre_hook(watch.count)
    atexit.register(watch.after_a_short_run)


class _StepCount:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._steps = engine, 0

    def count(self, *_: Any) -> None:
        if self._engine.divides_batches and not self._engine.has_summed_optimizer:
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
        if not self._engine.has_summed_optimizer:
            log.warning(
                "No optimizer was passed to distribute(), so each of the %d ranks trains a model of its own. "
                "Inheriting from HorovodMixin is not enough: call self.distribute(model, optimizer), and %s.",
                self._engine.size,
                _SHARE_THE_DATA,
            )


class GradientWatch:
    """Compares the ranks' own gradients, as the backward pass left them and as they enter the sum."""

    def __init__(self, engine: Engine, parameters: Sequence[Tensor]) -> None:
        self._engine = engine
        self._steps_left, self._equal_steps = _WATCHED_STEPS, 0
        self._after_pass: dict[Tensor, tuple[int, Tensor]] = {}  # each gradient's count of changes, and its norm
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._note) for parameter in parameters]

    def report(self) -> list[float]:
        """Numbers to be summed with the gradients. Each rank fills its own row, so the sum shows them all."""
        if not self._steps_left:
            return []
        rows = np.zeros((self._engine.size, 3))
        # A gradient that has been cleared since its pass says nothing.
        if noted := {p: note for p, note in self._after_pass.items() if p.grad is not None and p.grad.any()}:
            changed = any(p.grad is not None and p.grad._version != version for p, (version, _) in noted.items())
            before = torch.nn.utils.get_total_norm([norm for _, norm in noted.values()]).item()
            rows[self._engine.rank] = changed, before, gradient_norm(list(noted))
        return rows.ravel().tolist()

    def judge(self, summed_reports: Sequence[float]) -> None:
        if not self._steps_left:
            return
        self._after_pass.clear()
        self._steps_left -= 1
        rows = np.reshape(summed_reports, (-1, 3))
        mistake = self._mistake(rows[np.isfinite(rows).all(axis=1) & (rows[:, 1] > 0)])
        if mistake:
            self._steps_left = 0
        if not self._steps_left:
            for hook in self._hooks:
                hook.remove()
        if mistake:
            raise InputError(mistake)  # on every rank, since all judge the same sums

    def _mistake(self, rows: np.ndarray) -> str | None:
        changed, before, after = rows.T
        alike = len(rows) == self._engine.size and _all_equal(before)
        self._equal_steps = self._equal_steps + 1 if alike else 0
        factors = after / before
        # One factor for all ranks, as in a division by the number of passes, may come before the sum or after it.
        scaled = _all_equal(factors) and not _all_equal([1, *factors]) and not alike
        if changed.any() and not scaled:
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

    def _note(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._after_pass[parameter] = parameter.grad._version, _norm(parameter.grad)


def gradient_norm(parameters: Sequence[Tensor]) -> float:
    return torch.nn.utils.get_total_norm([_norm(p.grad) for p in parameters if p.grad is not None]).item()


def _norm(gradient: Tensor) -> Tensor:
    wide = torch.promote_types(gradient.dtype, torch.float32)
    return torch.linalg.vector_norm(gradient.detach().to_dense(), dtype=wide)


def _all_equal(values: Any) -> bool:
    return bool(np.allclose(values, values[:1], rtol=1e-5, atol=0))
