"""Summing an optimizer's gradients over the ranks, in one round per step."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hvdtrain.distributed import batchnorm
from hvdtrain.distributed.engine import Engine

log = logging.getLogger(__name__)

# Horovod starts a reduction after this many backward passes. Ranks may make different numbers of passes,
# or none, so the count is never reached and `reduce` starts it instead.
_UNREACHED_PASSES = 2**62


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
        "This Horovod has no GPU operations, so gradients travel through host memory, which is slower. "
        "`hvdtrain install-horovod --nccl` builds one that has."
    )
    return ThroughHost


class GradientSum:
    """Wraps an optimizer in Horovod's DistributedOptimizer, and sums gradients before each of its steps.

    The wrapper reduces and the original updates. Horovod's wrapper is a new optimizer without the old one's
    state, defaults and schedulers, so stepping it instead would lose them.
    """

    def __init__(self, engine: Engine, optimizer: torch.optim.Optimizer, name: str) -> None:
        self._engine = engine
        self._name = name
        self._parameters: list[Tensor] = []
        self._reduced = False
        self._wrap(optimizer)
        optimizer.register_step_pre_hook(self._before_step)

    def reduce(self, optimizer: torch.optim.Optimizer, flags: Sequence[float] = ()) -> list[float]:
        """Sum the gradients now. `flags` travel in the same round, and their sums are returned."""
        batchnorm.wait_for_running_ranks()
        self._wrap(optimizer)
        used = [parameter.grad is not None for parameter in self._parameters]
        # A backward pass of zeros sends every gradient on its way without blocking, so the wait that
        # follows is the engine's, which has a time limit.
        self._wrapper.set_backward_passes_per_step(1)
        torch.autograd.backward(self._parameters, [torch.zeros_like(p) for p in self._parameters])
        sums = self._engine.sum(torch.tensor([*used, *flags], dtype=torch.float64), self._name).tolist()
        self._wrapper.synchronize()
        self._wrapper.set_backward_passes_per_step(_UNREACHED_PASSES)
        # One process leaves an unused parameter without a gradient, and AdamW then does not decay it.
        for parameter, users in zip(self._parameters, sums, strict=False):
            if not users:
                parameter.grad = None
        self._reduced = True
        return sums[len(used) :]

    def _before_step(self, optimizer: torch.optim.Optimizer, args: tuple, keywords: dict) -> None:
        if any(callable(argument) for argument in (*args[1:], *keywords.values())):
            raise TypeError("A distributed optimizer takes no closure. Call backward, then step().")
        if not self._reduced:
            self.reduce(optimizer)
        self._reduced = False

    def _wrap(self, optimizer: torch.optim.Optimizer) -> None:
        """Wrap anew whenever parameters have been frozen, thawed or added."""
        everything = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        trainable = [parameter for parameter in everything if parameter.requires_grad]
        if list(map(id, trainable)) == list(map(id, self._parameters)):
            return
        hvd = self._engine.hvd
        self._parameters = trainable
        self._wrapper = hvd.DistributedOptimizer(
            optimizer,
            named_parameters=[(f"{self._name}.{place}", p) for place, p in enumerate(everything)],
            compression=compression_for(hvd, trainable[0].device),
            backward_passes_per_step=_UNREACHED_PASSES,
            op=hvd.Sum,
        )
