"""A stand-in for CUDA graphs on the CPU. It notes the operations of a call, and a replay repeats them without Python.

So a value that was read on the host stays as it was recorded, and whatever would make the host wait for a GPU fails.
"""

from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hvdtrain.kernels.c.kernels import CKernels
from hvdtrain.kernels.fused import FusedKernels

_COPIES_WITH_THE_HOST = {"tensor", "as_tensor", "new_tensor", "cpu", "numpy", "tolist", "__array__"}
_WAITS = {"_local_scalar_dense", "_linalg_check_errors", "equal", "lift_fresh"}
_UNFILLED = {"empty", "empty_like", "new_empty", "empty_strided"}


class Recorder:
    """As in a shared pool of memory, a replay spoils the results of all other recordings."""

    def __init__(self, device):
        self.pool = []

    @staticmethod
    def works_on(device):
        return True

    def record(self, work):
        operations = []
        real_launch = CKernels._launch

        def launch(*arguments):
            operations.append(partial(real_launch, *arguments))
            real_launch(*arguments)

        kernels = mock.patch.multiple(CKernels, _launch=launch, product=FusedKernels.product)
        with kernels, _NoCopies(), _Noting(operations):
            results = work()
        self.pool += results.values()

        @torch.no_grad()
        def replay():
            _spoil(self.pool)
            for operation in operations:
                operation()

        return replay, results


def _spoil(tensors):
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.detach().fill_(torch.nan)


def _refuse(name):
    raise RuntimeError(f"{name} is not permitted when a stream is capturing")


class _NoCopies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in _COPIES_WITH_THE_HOST:
            _refuse(function.__name__)
        return function(*args, **kwargs or {})


class _Noting(TorchDispatchMode):
    def __init__(self, operations):
        super().__init__()
        self._operations = operations

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in _WAITS or _shape_depends_on_values(operation, args):
            _refuse(name)
        call = partial(operation, *args, **kwargs or {})
        result = call()
        if name in _UNFILLED:
            self._operations.append(partial(_spoil, [result]))
        elif operation._schema.is_mutable:
            if torch.Tag.inplace_view not in operation.tags:
                self._operations.append(call)
        elif not operation.is_view and name != "_unsafe_view":
            self._operations.append(partial(_repeat, call, result))
        return result


def _shape_depends_on_values(operation, args):
    if operation is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in operation.tags


def _repeat(call, result):
    for recorded, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
        if isinstance(recorded, Tensor):
            recorded.copy_(new)
