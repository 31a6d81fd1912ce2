"""The reference kernels' operations as Triton kernels. The self-connection stays a batched matrix product."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.autograd import Shapes, differentiable
from hvdtrain.kernels.build import KernelsUnavailable
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.layout import Degrees, Layout
from hvdtrain.kernels.operations import Gate, Operation, Phase
from hvdtrain.kernels.triton_source import ROW_BLOCK, lanes, module_source
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.files import FileLock, cache_folder, explained_write, write_atomically

_compiled: set[tuple[Any, ...]] = set()


class TritonKernels(GeneratedKernels):
    def __init__(self, layout: Layout, coefficients: Mapping[Degrees, Tensor], dtype: torch.dtype) -> None:
        super().__init__(layout, coefficients, dtype)
        self._source = module_source(layout, self._terms, dtype.itemsize)
        self._last_visits: tuple[Tensor, ...] = ()
        load_module(self._source)

    @property
    def description(self) -> str:
        return "fused Triton kernels"

    def _apply(
        self,
        operation: Operation,
        inputs: Sequence[Tensor],
        output_shapes: Shapes,
        rows: int,
        others: int = 0,
        index: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        device, channels = inputs[0].device, self.layout.channels
        if any(tensor.dtype != self.dtype for tensor in inputs):
            raise RuntimeError(f"The Triton kernels were built for {self.dtype}. Call use_kernels again after a cast.")
        leading: list[Any]
        if index is None:
            items = rows * (channels if isinstance(operation, Gate) else 1)
            programs, leading, warps = -(-items // ROW_BLOCK), [items], 4
        else:
            programs, leading = rows if others else 0, [others, *self._visits(index, rows)]
            warps = min(16, max(4, lanes(channels) // 32))

        def launch(phase: Phase, tensors: Sequence[Tensor], shapes: Shapes) -> tuple[Tensor, ...]:
            results = [torch.empty(shape, dtype=self.dtype, device=device) for shape in shapes]
            if not programs:
                return tuple(result.zero_() for result in results)
            if index is not None and phase is not Phase.FORWARD:
                results[0].zero_()  # no path writes to a harmonic that the layer does not use
            kernel = getattr(load_module(self._source), f"{operation.name(self.layout)}_{phase}")
            arguments = [*leading, *(tensor.contiguous() for tensor in tensors), *results]
            on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
            with on_device, _alone_if_new(kernel, device, arguments):
                kernel[(programs,)](*arguments, num_warps=warps)
            return tuple(results)

        return differentiable(launch, inputs, output_shapes)

    def _visits(self, index: Tensor, atoms: int) -> tuple[Tensor, ...]:
        """The pair index, where each atom's visits start, and the visits. All layers of a pass share them."""
        if not self._last_visits or self._last_visits[0] is not index:
            owners, visits = index.flatten().sort(stable=True)
            starts = torch.searchsorted(owners, torch.arange(atoms + 1, device=index.device))
            self._last_visits = (index, index.contiguous(), starts, visits)
        return self._last_visits[1:]


@contextmanager
def _alone_if_new(kernel: Any, device: torch.device, arguments: Sequence[Any]) -> Iterator[None]:
    """Triton compiles on a first launch, and takes no lock: on NFS, ranks replace the files that others are reading."""
    # It compiles again for each pattern of aligned arrays, which may first occur long after the start.
    variant = (id(kernel), device, *(a.data_ptr() % 16 == 0 for a in arguments if isinstance(a, Tensor)))
    if variant in _compiled:
        yield
        return
    home = os.environ.get("TRITON_HOME") or Path.home()
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "hvdtrain.lock") if os.access(folder, os.W_OK) else nullcontext():
        yield
    _compiled.add(variant)


@cache
def load_module(source: str) -> ModuleType:
    """Triton reads a kernel's text from its file, so there has to be one."""
    if importlib.util.find_spec("triton") is None:
        raise KernelsUnavailable("They need Triton, which comes with torch's CUDA builds. Run `pip install triton`.")
    path = cache_folder("kernels") / f"triton_{hashlib.sha256(source.encode()).hexdigest()[:24]}.py"
    try:
        with explained_write(path):
            if not path.exists() or path.read_bytes() != source.encode():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, source.encode())
    except ExplainedError as error:
        raise KernelsUnavailable(f"{error} HVDTRAIN_CACHE moves that folder.") from None
    module = sys.modules[path.stem] = ModuleType(path.stem)
    exec(compile(source, path, "exec"), vars(module))
    return module
