"""Summing an optimizer's gradients over the ranks, in one round per step."""

import atexit
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hvdtrain.distributed import batchnorm, devices
from hvdtrain.distributed.engine import Engine, RankLostError
from hvdtrain.distributed.failures import exit_at_once

log = logging.getLogger(__name__)


class ThroughHost:
    """A Horovod compressor that stages gradients in host memory, for builds without GPU operations."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, torch.device]:
        return tensor.cpu(), tensor.device

    @staticmethod
    def decompress(tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)


def compression_for(hvd: Any, device: torch.device) -> Any:
    if device.type == "cpu" or hvd.nccl_built():
        return hvd.Compression.none
    log.warning(
        "This Horovod has no GPU operations, so gradients travel through host memory, which is slower. %s",
        devices.how_to_get_nccl(),
    )
    return ThroughHost


class _WithFlags:
    """A Horovod compressor that lets a few numbers travel at the end of a gradient, in the same collective."""

    def __init__(self, inner: Any) -> None:
        self._inner, self.flags = inner, list[float]()

    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        joined, context = self._inner.compress(torch.cat([tensor.reshape(-1), tensor.new_tensor(self.flags)]))
        return joined, (context, tensor.shape)

    def decompress(self, joined: Tensor, context: Any) -> Tensor:
        size = context[1].numel()
        self.flags = joined[size:].tolist()
        return self._inner.decompress(joined[:size], context[0]).view(context[1])


class HorovodReducer:
    """All that it takes to make Horovod's DistributedOptimizer sum gradients when it is told to.

    - The wrapper only reduces, and the original optimizer updates. The wrapper is a new optimizer without the old
      one's state, defaults and schedulers, so stepping it would lose them.
    - Horovod starts a reduction after a fixed number of backward passes, but ranks may make different numbers, or
      none. So that number is never reached, until `start` sets it to one and makes a pass of zeros.
    - The wrapper's own wait has no time limit, and neither has NCCL. So the caller first waits for `handles`.
    """

    _UNREACHED_PASSES = 2**62

    def __init__(self, hvd: Any, optimizer: torch.optim.Optimizer, name: str, wrap: Any = None) -> None:
        everything = _parameters(optimizer)
        self.parameters = [parameter for parameter in everything if parameter.requires_grad]
        compression = compression_for(hvd, self.parameters[0].device)
        self.compression = wrap(compression) if wrap else compression
        self._wrapper = hvd.DistributedOptimizer(
            optimizer,
            named_parameters=[(f"{name}.{place}", parameter) for place, parameter in enumerate(everything)],
            compression=self.compression,
            backward_passes_per_step=self._UNREACHED_PASSES,
            op=hvd.Sum,
        )

    def start(self) -> None:
        self._wrapper.set_backward_passes_per_step(1)
        torch.autograd.backward(self.parameters, [torch.zeros_like(p) for p in self.parameters])

    def handles(self) -> list[int]:
        """The collectives that `start` began."""
        return [handle for handle, _ in self._wrapper._handles.values() if isinstance(handle, int)]

    def finish(self) -> None:
        self._wrapper.synchronize()
        self._wrapper.set_backward_passes_per_step(self._UNREACHED_PASSES)


class GradientSum:
    """Sums an optimizer's gradients before each of its steps. Each `reduce` must follow new gradients."""

    def __init__(self, engine: Engine, optimizer: torch.optim.Optimizer, wrap: Any = None) -> None:
        self._engine, self._name = engine, engine.new_name("gradients")
        self._reducer = HorovodReducer(engine.hvd, optimizer, self._name, wrap)
        self._reduced = False
        engine.has_summed_optimizer = True
        optimizer.register_step_pre_hook(self._before_step)

    def reduce(self, optimizer: torch.optim.Optimizer, flags: Sequence[float] = ()) -> list[float]:
        """Sum the gradients now. `flags` travel in the same round, and their sums are returned."""
        batchnorm.wait_for_running_ranks(self._engine)
        parameters = trainable_parameters(optimizer)
        if list(map(id, parameters)) != list(map(id, self._reducer.parameters)):  # some were frozen, thawed or added
            self._reducer = HorovodReducer(self._engine.hvd, optimizer, self._name)
        used = [parameter.grad is not None for parameter in parameters]
        self._reducer.start()
        own = torch.tensor([*used, *flags], dtype=torch.float64)
        with self._finishing():
            sums = self._engine.sum(own, self._name).tolist()
        # One process leaves an unused parameter without a gradient, and AdamW then does not decay it.
        for parameter, users in zip(parameters, sums, strict=False):
            if not users:
                parameter.grad = None
        return sums[len(used) :]

    @contextmanager
    def _finishing(self) -> Iterator[None]:
        try:
            yield
            for handle in self._reducer.handles():
                self._engine.wait_until_done(handle, self._engine.timeout)
        except RankLostError:
            atexit.register(exit_at_once, 1)  # Horovod's own exit handler would wait for NCCL for ever
            raise
        self._reducer.finish()
        self._reduced = True

    def _before_step(self, optimizer: torch.optim.Optimizer, args: tuple, keywords: dict) -> None:
        if any(callable(argument) for argument in (*args[1:], *keywords.values())):
            raise TypeError("A distributed optimizer takes no closure. Call backward, then step().")
        self._reduce_for_step(optimizer)
        self._reduced = False

    def _reduce_for_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._reduced:
            self.reduce(optimizer)


class FlatGradientSum(GradientSum):
    """For hvdtrain's own trainer, whose one parameter always has a gradient and whose flags are 0 or 1. They can
    then join that gradient, which saves a collective."""

    def __init__(self, engine: Engine, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(engine, optimizer, _WithFlags)

    def reduce(
        self, optimizer: torch.optim.Optimizer, flags: Sequence[float] = (), meanwhile: Callable[[], object] = tuple
    ) -> list[float]:
        batchnorm.wait_for_running_ranks(self._engine)
        self._reducer.compression.flags = list(flags)
        self._reducer.start()
        with self._finishing():
            meanwhile()
        return self._reducer.compression.flags


def trainable_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for parameter in _parameters(optimizer) if parameter.requires_grad]


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
