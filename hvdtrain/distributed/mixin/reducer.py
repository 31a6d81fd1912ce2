"""Summing the gradients of a user's parameters with Horovod's DistributedOptimizer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdtrain.distributed.engine import Engine


class HorovodReducer:
    """Makes a DistributedOptimizer sum some parameters' gradients when it is told to.

    Horovod starts its sums after a fixed number of backward passes, but ranks may make different numbers of those, or
    none. It also replaces the optimizer that it wraps, and so would lose that one's state and schedulers. It is
    therefore given stand-ins for the parameters, which see one backward pass for each sum, and it never steps.
    """

    @torch.enable_grad()  # Horovod finds the place for its hooks by tracing an operation
    def __init__(self, engine: Engine, parameters: Sequence[Tensor], name: str) -> None:
        self._engine = engine
        self._name = name
        self._parameters = list(parameters)
        self._identities = _identities(parameters)
        self._stand_ins = [_stand_in(engine, parameter) for parameter in parameters]
        self._optimizer = engine.hvd.DistributedOptimizer(
            torch.optim.SGD([{"params": self._stand_ins}]),  # as a group, which may be empty
            named_parameters=[(f"{name}.{place}", stand_in) for place, stand_in in enumerate(self._stand_ins)],
            op=engine.hvd.Sum,
        )
        self._last_handle: int | None = None

    def fits(self, parameters: Sequence[Tensor]) -> bool:
        """Return whether these are still its parameters. A loop may freeze, thaw, add or convert some."""
        return _identities(parameters) == self._identities

    def start(self) -> None:
        """Begin the sums. A parameter without a gradient adds zeros."""
        gradients = []
        for parameter, stand_in in zip(self._parameters, self._stand_ins, strict=True):
            if parameter.grad is None:
                gradients.append(torch.zeros_like(stand_in))
            else:
                gradients.append(parameter.grad.detach().to_dense().to(stand_in.device))
        torch.autograd.backward(self._stand_ins, gradients)
        # The optimizer's own wait has no time limit. Horovod works in order, so a later collective shows its progress.
        self._last_handle = self._engine.start_sum(torch.zeros(1, device=self._engine.gpu), f"{self._name}.last")

    def finish(self) -> None:
        """Wait for the sums, and make them the parameters' gradients."""
        assert self._last_handle is not None
        self._engine.wait(self._last_handle, self._engine.timeout)
        self._optimizer.synchronize()
        for parameter, stand_in in zip(self._parameters, self._stand_ins, strict=True):
            total = stand_in.grad
            stand_in.grad = None
            assert total is not None
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = total.to(parameter.device)
            else:
                parameter.grad.detach().copy_(total)


def _stand_in(engine: Engine, parameter: Tensor) -> Tensor:
    """Return a new leaf of autograd with the parameter's shape. Horovod sums only contiguous tensors."""
    return engine.for_sending(parameter.detach()).contiguous().requires_grad_()


def _identities(parameters: Sequence[Tensor]) -> list[tuple]:
    return [(id(parameter), parameter.shape, parameter.dtype, parameter.device) for parameter in parameters]
