"""Loading and launching the Triton kernels."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.errors import KernelsUnavailable
from hvdtrain.kernels.fused import FEW_ATOMS, FusedKernels, IndexedPairs
from hvdtrain.kernels.kernel_types import ConnectionKernel, ConvolutionKernel, Factor, MixKernel, RowKernel
from hvdtrain.kernels.triton.convolution import PAIRS_PER_INSTANCE
from hvdtrain.kernels.triton.linear import TABLE_TILE, TILE, mix_shape
from hvdtrain.kernels.triton.printer import lanes
from hvdtrain.kernels.triton.source import ITEMS_PER_INSTANCE, module_source
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.files import FileLock, cache_folder, explained_write, write_atomically

_compiled_variants: set[tuple[Any, ...]] = set()


@dataclass
class _PairsByAtom(IndexedPairs):
    """A graph's pairs in the order in which the atoms walk over them."""

    visits: Tensor  # positions in the flattened pair index, sorted by atom
    starts: Tensor  # (atoms + 1,), where each atom's visits start
    spline_matrix: Tensor | None = None  # made by the first layer that needs it


class TritonKernels(FusedKernels):
    """The fused kernels on a CUDA GPU."""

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

    def mix(self, kernel: MixKernel, atoms: int, arrays: Sequence[Tensor]) -> None:
        if atoms > FEW_ATOMS or self.dtype != torch.float32:  # Triton has no product in float64 for most GPUs
            super().mix(kernel, atoms, arrays)
            return
        rows, columns = zip(*[mix_shape(product, atoms) for product in kernel.products], strict=True)
        grid = _tiles(max(rows), TILE), _tiles(max(columns), TILE), len(kernel.products)
        self._launch(kernel.name, grid, atoms, arrays)

    def connect(self, kernel: ConnectionKernel, species: Tensor, arrays: Sequence[Tensor]) -> None:
        atoms = len(species)
        tables = arrays[1::3]
        height = max(table.shape[1] for table in tables)
        width = max(table.shape[2] for table in tables)
        wanted = kernel.products[0].wanted
        grid: tuple[int, ...]
        if wanted is Factor.OUTPUTS:
            grid = atoms, _tiles(width, TILE)
        elif wanted is Factor.INPUTS:
            grid = atoms, _tiles(height, TILE)
        else:
            grid = len(tables[0]), _tiles(height, TABLE_TILE), _tiles(width, TABLE_TILE)
        self._launch(kernel.name, grid, atoms, [species, *arrays])

    def run_rows(self, kernel: RowKernel, rows: int, arrays: Sequence[Tensor]) -> None:
        items = rows * max(loop.channels for loop in kernel.loops)
        self._launch(kernel.name, (_tiles(items, ITEMS_PER_INSTANCE),), rows, arrays)

    def index_pairs(self, pair_index: Tensor, atoms: int) -> IndexedPairs:
        visitors, visits = pair_index.flatten().sort(stable=True)
        starts = torch.searchsorted(visitors, torch.arange(atoms + 1, device=pair_index.device))
        return _PairsByAtom(pair_index.contiguous(), visits, starts)

    def convolve(
        self, kernel: ConvolutionKernel, atoms: int, indexed: IndexedPairs, arrays: Sequence[Tensor | None]
    ) -> Tensor | None:
        geometry = arrays[0]
        assert geometry is not None and isinstance(indexed, _PairsByAtom)
        pairs = indexed.pair_index.shape[1]
        gradient = None  # of every pair's weights and slopes
        tensors = [indexed.pair_index, indexed.starts, indexed.visits]
        for array in arrays:
            if array is None:
                array = gradient = geometry.new_empty(2 * pairs, kernel.radial_width)
            tensors.append(array)
        warps = min(16, max(4, lanes(kernel.widest_source) // 32))
        self._launch(kernel.name, (atoms, len(kernel.sources)), pairs, tensors, warps)
        if gradient is None or not self.layout.knots:
            return gradient
        if indexed.spline_matrix is None:
            indexed.spline_matrix = geometry.new_empty(2 * pairs, self.layout.knots + 4)
            grid = (_tiles(pairs, PAIRS_PER_INSTANCE),)
            self._launch("spline_matrix", grid, pairs, [geometry, indexed.spline_matrix])
        return indexed.spline_matrix.T @ gradient

    def _launch(self, name: str, grid: tuple[int, ...], count: int, arrays: Sequence[Tensor], warps: int = 4) -> None:
        if 0 in grid:
            return
        function = getattr(self.module, name)
        device = arrays[0].device
        on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
        with on_device, _locked_if_new(function, device, arrays):
            function[grid](count, *arrays, num_warps=warps)


def _tiles(count: int, tile: int) -> int:
    """Return how many tiles cover `count` items."""
    return (count + tile - 1) // tile


@contextmanager
def _locked_if_new(function: Any, device: torch.device, arrays: Sequence[Tensor]) -> Iterator[None]:
    """Hold a lock on Triton's cache during a launch that may compile.

    Triton compiles on a first launch, and takes no lock: on NFS, ranks replace the files that others are reading.
    """
    # It compiles again for each pattern of aligned arrays, which may first occur long after the start.
    alignments = [array.data_ptr() % 16 == 0 for array in arrays]
    variant = (id(function), device, *alignments)
    if variant in _compiled_variants:
        yield
        return
    home = os.environ.get("TRITON_HOME") or Path.home()
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "hvdtrain.lock") if os.access(folder, os.W_OK) else nullcontext():
        yield
    _compiled_variants.add(variant)


@cache
def load_module(source: str) -> ModuleType:
    """Return the module of some Triton source. It is written to the cache, as Triton reads kernels from their file."""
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
