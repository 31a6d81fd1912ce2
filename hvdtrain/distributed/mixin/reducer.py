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

    def __init__(self, engine: Engine, parameters: Sequence[Tensor], name: str) -> None:
        self.parameters = list(parameters)
        self._engine, self._name = engine, name
        self._stand_ins = [engine.for_sending(parameter.detach()).requires_grad_() for parameter in parameters]
        self._optimizer = engine.hvd.DistributedOptimizer(
            torch.optim.SGD(self._stand_ins),
            named_parameters=[(f"{name}.{place}", tensor) for place, tensor in enumerate(self._stand_ins)],
            op=engine.hvd.Sum,
        )
        self._last_in_line: int | None = None

    def start(self) -> None:
        """Begin the sums. A parameter without a gradient adds zeros."""
        gradients = []
        for parameter, stand_in in zip(self.parameters, self._stand_ins, strict=True):
            if parameter.grad is None:
                gradients.append(torch.zeros_like(stand_in))
            else:
                gradients.append(parameter.grad.detach().to_dense().to(stand_in.device))
        torch.autograd.backward(self._stand_ins, gradients)
        # The optimizer's own wait has no time limit. Horovod works in order, so a later collective shows its progress.
        self._last_in_line = self._engine.start_sum(self._stand_ins[0].new_zeros(1), f"{self._name}.last")

    def finish(self) -> None:
        """Wait for the sums, and make them the parameters' gradients."""
        assert self._last_in_line is not None
        self._engine.wait(self._last_in_line, self._engine.timeout)
        self._optimizer.synchronize()
        for parameter, stand_in in zip(self.parameters, self._stand_ins, strict=True):
            total, stand_in.grad = stand_in.grad, None
            assert total is not None
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = total.to(parameter.device)
            else:
                parameter.grad.detach().copy_(total)
