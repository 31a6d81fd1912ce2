"""The generated kernels on a CUDA GPU."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.build import KernelsUnavailable
from hvdtrain.kernels.generated import FEW_ATOMS, GeneratedKernels
from hvdtrain.kernels.operations import ConnectionKernel, ConvolutionKernel, Factor, MixKernel, RowKernel
from hvdtrain.kernels.triton_linear import BLOCK, TABLE_BLOCK, mix_shape
from hvdtrain.kernels.triton_source import PAIR_BLOCK, ROW_BLOCK, lanes, module_source
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.files import FileLock, cache_folder, explained_write, write_atomically

_compiled: set[tuple[Any, ...]] = set()


class TritonKernels(GeneratedKernels):
    gradient_by_pair = True

    def _load(self) -> None:
        super()._load()
        self.module = load_module(module_source(self.layout, self.program, self.dtype.itemsize))
        self.geometry_copies = max(len(layer.sources) for layer in self.layout.layers)

    @property
    def description(self) -> str:
        return "fused Triton kernels"

    def suits(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype  # Triton itself refuses memory that the GPU cannot reach

    def run(self, kernel: RowKernel, rows: int, arrays: Sequence[Tensor]) -> None:
        items = rows * max(part.channels for part in kernel.parts)
        self._launch(kernel.name, (-(-items // ROW_BLOCK),), rows, arrays)

    def index_pairs(self, pair_index: Tensor, atoms: int) -> list[Tensor]:
        """With where each atom's visits start, and the visits. The spline's matrix joins them once it is needed."""
        owners, visits = pair_index.flatten().sort(stable=True)
        starts = torch.searchsorted(owners, torch.arange(atoms + 1, device=pair_index.device))
        return [pair_index.contiguous(), starts, visits]

    def convolve(
        self, kernel: ConvolutionKernel, atoms: int, index: list[Tensor], arrays: Sequence[Tensor | None]
    ) -> Tensor | None:
        pairs, layer, geometry, gradient = index[0].shape[1], kernel.layer, arrays[0], None
        assert geometry is not None
        if any(array is None for array in arrays):
            gradient = geometry.new_empty(2 * pairs, layer.radial_width)
        given = [*index[:3], *(gradient if array is None else array for array in arrays)]
        warps = min(16, max(4, lanes(max(layer.source_widths)) // 32))
        self._launch(kernel.name, (atoms, len(layer.sources)), pairs, given, warps)
        if gradient is None or not self.layout.knots:
            return gradient
        if len(index) == 3:
            index.append(geometry.new_empty(2 * pairs, self.layout.knots + 4))
            self._launch("spline_matrix", (-(-pairs // PAIR_BLOCK),), pairs, [geometry, index[3]])
        return index[3].T @ gradient

    def mix(self, kernel: MixKernel, atoms: int, arrays: Sequence[Tensor]) -> None:
        if atoms > FEW_ATOMS or self.dtype != torch.float32:  # Triton has no product in float64 for most GPUs
            return super().mix(kernel, atoms, arrays)
        rows, columns = map(max, zip(*(mix_shape(product, atoms) for product in kernel.products), strict=True))
        self._launch(kernel.name, (-(-rows // BLOCK), -(-columns // BLOCK), len(kernel.products)), atoms, arrays)

    def connect(self, kernel: ConnectionKernel, species: Tensor, arrays: Sequence[Tensor]) -> None:
        height, width = (max(table.shape[axis] for table in arrays[1::3]) for axis in (1, 2))
        grids = {
            Factor.OUTPUTS: (len(species), -(-width // BLOCK)),
            Factor.INPUTS: (len(species), -(-height // BLOCK)),
            Factor.TABLES: (len(arrays[1]), -(-height // TABLE_BLOCK), -(-width // TABLE_BLOCK)),
        }
        self._launch(kernel.name, grids[kernel.products[0].wanted], len(species), [species, *arrays])

    def _launch(self, name: str, grid: tuple[int, ...], count: int, arrays: Sequence[Any], warps: int = 4) -> None:
        device, kernel = arrays[0].device, getattr(self.module, name)
        if all(grid):
            on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
            with on_device, _alone_if_new(kernel, device, arrays):
                kernel[grid](count, *arrays, num_warps=warps)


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
