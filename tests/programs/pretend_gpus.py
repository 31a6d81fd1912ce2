"""GPUs for a machine that has none. Tensors stay on the CPU and keep their values, but carry a CUDA device, and
whatever real CUDA tensors would refuse raises: mixing devices, or handing one to NumPy."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_MAY_CROSS = {"copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type", "__set__"}
_READ_VALUES = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique", "new_tensor"}


def _device(tensor):
    return getattr(tensor.untyped_storage(), "pretend_device", CPU)


def _place(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().pretend_device = device
    return result


class _Mode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # the calls in which the host would have waited for a GPU

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu"):
            return self._move(args[0], (CPU,) if name == "cpu" else args[1:], kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        gpus = {_device(tensor) for tensor in tensors} - {CPU}
        on_host = any(tensor.dim() and _device(tensor) == CPU for tensor in tensors)
        if gpus and (name == "numpy" or ((len(gpus) > 1 or on_host) and name not in _MAY_CROSS)):
            raise RuntimeError(f"{name} got tensors on {sorted({str(_device(tensor)) for tensor in tensors})}")
        if gpus and (name in _READ_VALUES or (name == "copy_" and on_host and not kwargs.get("non_blocking"))):
            self.waits.append(name)
        device = _device(tensors[0]) if name in _MAY_CROSS else next(iter(gpus), CPU)
        if isinstance(kwargs.get("device"), str | torch.device):
            device, kwargs["device"] = torch.device(kwargs["device"]), CPU
        result = function(*args, **kwargs)
        return result if device == CPU else _place(result, device)

    def _attribute(self, getter, tensor):
        device, name = _device(tensor), getattr(getter.__self__, "__name__", "")
        answers = {"device": device, "is_cpu": device == CPU, "is_cuda": device != CPU}
        if name in answers:
            return answers[name]
        return _place(getter(tensor), device) if name == "grad" else getter(tensor)

    def _move(self, tensor, args, kwargs):
        """Tensor.to, whose arguments may be a dtype, a device, or a tensor that stands for both."""
        dtype = tensor.dtype
        device = _device(tensor)
        for option in (*args, *kwargs.values()):
            if isinstance(option, Tensor):
                dtype = option.dtype
                device = _device(option)
            elif isinstance(option, torch.dtype):
                dtype = option
            elif isinstance(option, str | torch.device):
                device = torch.device(option)
        if device != _device(tensor) and not kwargs.get("non_blocking"):
            self.waits.append("download" if device == CPU else "upload")
        copy = device != _device(tensor) or kwargs.get("copy", False)
        layout = kwargs.get("memory_format", torch.preserve_format)
        return _place(tensor.to(dtype, copy=copy, memory_format=layout), device)


@contextlib.contextmanager
def pretend_gpus(count):
    """Yields a list that gains an entry whenever the host would wait for a GPU."""
    cuda = {
        "device_count": lambda: count,
        "init": lambda: None,
        "set_device": lambda index: None,
        "get_device_properties": lambda device: SimpleNamespace(uuid=str(device), total_memory=1 << 36),
        "device": lambda device: contextlib.nullcontext(),
        "current_stream": lambda: SimpleNamespace(synchronize=lambda: None),
    }
    unpinned = mock.patch.object(Tensor, "pin_memory", lambda self: self)
    with mock.patch.multiple(torch.cuda, **cuda), unpinned, _Mode() as mode:
        yield mode.waits
