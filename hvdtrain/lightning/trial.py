"""Checking that a module's step gives the same on shares of a batch as on the whole of it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from hvdtrain.distributed.mixin.shared_loader import Share
from hvdtrain.lightning.metrics import SavedAttributes
from hvdtrain.lightning.steps import Outcome, SharedSteps, Step, loss_of
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

_TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-3}  # relative; the second leaves room for TF32
_TOLERANCE_OF_HALF_PRECISION = 0.05
_CURE = (
    "Name the method or submodule that takes the predictions and the labels, as in HorovodStrategy(gather='loss_fn'), "
    "or call self.trainer.strategy.gather_batch on them"
)


class Trials:
    """Tries the first batch of each kind of step, and then the first whose shares differ in size."""

    def __init__(self, steps: SharedSteps, prepare: Callable[[Any], Any]) -> None:
        """`prepare` does what Lightning does to a batch between its loader and the step."""
        self._steps = steps
        self._prepare = prepare
        self._is_proven: dict[str, bool] = {}  # by the name of the step, once it has been tried

    def try_if_due(self, name: str, step: Step, batch: Any, share: Share) -> None:
        if self._is_proven.get(name):
            return
        sizes = self._steps.ranks.gather(_entries(batch), time_limit=True)
        by_size = sorted((count, sizes[rank], rank) for rank, count in enumerate(share.counts) if count)
        *smallest, first = by_size[0]
        *largest, second = by_size[-1]
        if first == second or (smallest == largest and name in self._is_proven):
            return
        self._is_proven[name] = smallest != largest
        # Two shares show what all would, and a device has room for them.
        two_shares = [indices if rank in (first, second) else [] for rank, indices in enumerate(share.by_rank)]
        self._compare(name, step, replace(share, by_rank=two_shares))

    def _compare(self, name: str, step: Step, share: Share) -> None:
        module, ranks = self._steps.module, self._steps.ranks
        is_training = name == "training_step"
        parameters = [parameter for group in _groups(module) for parameter in group if parameter.requires_grad]
        whole = Share(share.loader, [[index for indices in share.by_rank for index in indices]], rank=0)
        with self._undone(whole, parameters):
            expected = self._run(step, whole, is_training)
            if is_training:
                expected_gradient = _flat(torch.autograd.grad(loss_of(expected.output), parameters, allow_unused=True))
        with self._undone(share, parameters):
            actual = self._run(step, share, is_training)
            if is_training:
                loss_of(actual.output).backward()
                gradient = _flat([parameter.grad for parameter in parameters])

        tolerance = _tolerance(module)
        difference = _relative_difference(gradient, expected_gradient) if is_training else 0.0
        differences = [value for value in ranks.gather(difference) if value > tolerance]
        if differences:
            raise InputError(
                f"On {ranks.size} ranks, the gradient of training_step differs from that of one process by "
                f"{max(differences):.1e} of its size, so its loss is not one mean over the samples. {_CURE}. If you "
                "have, check that every rank has the same data, and that the step draws no random numbers."
            )
        expected_values = {arguments["name"]: arguments["value"] for arguments in expected.logged}
        for arguments in actual.logged:
            value: Any = expected_values.get(arguments["name"], arguments["value"])
            if ranks.is_writer and _relative_difference(arguments["value"], value) > tolerance:
                message = "%s logs %r, which is no mean over the samples and so differs from one process's value. %s."
                log.warning(message, name, arguments["name"], _CURE)

    def _run(self, step: Step, share: Share, is_training: bool) -> Outcome:
        return self._steps.run(step, self._prepare(share.load()), share, is_training, logs_directly=False)

    @contextmanager
    def _undone(self, share: Share, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Work on another share, and then put back the gradients, buffers, attributes and random numbers."""
        module, engine = self._steps.module, self._steps.ranks.engine
        real_share, engine.share = engine.share, share
        gradients = [parameter.grad for parameter in parameters]
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        attributes = SavedAttributes(module.modules())
        for parameter in parameters:
            parameter.grad = None
        with torch.random.fork_rng([module.device] if module.device.type == "cuda" else []):
            yield
        attributes.restore()
        for name, buffer in module.named_buffers():
            buffer.data.copy_(buffers.get(name, buffer))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        engine.share = real_share


def _groups(module: Any) -> list[list[Tensor]]:
    return [group["params"] for optimizer in module.trainer.optimizers for group in optimizer.param_groups]


def _entries(batch: Any) -> int:
    """The number of values in a batch's tensors. Graph libraries' batches give theirs by `to_dict`."""
    counts: list[int] = []
    content = batch.to_dict() if hasattr(batch, "to_dict") else batch
    apply_to_collection(content, Tensor, lambda tensor: counts.append(tensor.numel()))
    return sum(counts)


def _flat(gradients: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([gradient.to_dense().double().flatten() for gradient in gradients if gradient is not None])


def _relative_difference(actual: Tensor, expected: Tensor) -> float:
    if actual.numel() != expected.numel():
        return 1.0
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def _tolerance(module: Any) -> float:
    if "16" in str(module.trainer.precision):
        return _TOLERANCE_OF_HALF_PRECISION
    dtypes = {parameter.dtype for parameter in module.parameters()} or {torch.float32}
    return max(_TOLERANCES.get(dtype, _TOLERANCE_OF_HALF_PRECISION) for dtype in dtypes)
