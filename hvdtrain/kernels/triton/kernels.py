"""Loading and launching the Triton kernels."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdtrain.kernels.errors import KernelsUnavailable
from hvdtrain.kernels.fused import FEW_ATOMS, FusedKernels, IndexedPairs
from hvdtrain.kernels.kernel_types import ConnectionKernel, ConvolutionKernel, Factor, MixKernel, RowKernel
from hvdtrain.kernels.triton.convolution import PAIRS_PER_INSTANCE
from hvdtrain.kernels.triton.linear import TABLE_TILE, TILE, mix_shape
from hvdtrain.kernels.triton.printer import lanes
from hvdtrain.kernels.triton.source import ITEMS_PER_INSTANCE, module_source
from hvdtrain.runtime.cores import usable_cores
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.files import FileLock, cache_folder, explained_write, write_atomically

ATOMS_PER_SHARE = 64  # in the gradient of a self-connection
_MOST_PARTIAL_TABLES = 256

_launched_variants: set[tuple[Any, ...]] = set()


@dataclass
class _PairsByAtom(IndexedPairs):
    """A graph's pairs in the order in which the atoms walk over them."""

    visits: Tensor  # positions in the flattened pair index, sorted by atom
    starts: Tensor  # (atoms + 1,), where each atom's visits start
    spline_matrix: Tensor | None = None  # made by the first layer that needs it


class TritonKernels(FusedKernels):
    """The fused kernels on a CUDA GPU."""

    gradient_by_pair = True
    _noted_launches: "dict[tuple[Any, ...], _Launch] | None" = None  # while `compile_ahead` collects them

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
        wanted = kernel.products[0].wanted
        if wanted is Factor.TABLES:
            self._table_gradients(kernel, species, arrays)
            return
        columns = max(table.shape[2 if wanted is Factor.OUTPUTS else 1] for table in tables)
        self._launch(kernel.name, (atoms, _tiles(columns, TILE)), atoms, [species, *arrays])

    def _table_gradients(self, kernel: ConnectionKernel, species: Tensor, arrays: Sequence[Tensor]) -> None:
        """Few species alone would leave most of a GPU idle, so many atoms are shared out too."""
        atoms = len(species)
        tables = arrays[1::3]
        kinds = len(tables[0])
        shares = max(1, min(atoms // ATOMS_PER_SHARE, _MOST_PARTIAL_TABLES // kinds))
        tiles = max(_tiles(table.shape[1], TABLE_TILE) * _tiles(table.shape[2], TABLE_TILE) for table in tables)
        launched = list(arrays)
        if shares > 1:
            launched[1::3] = [table.new_empty(shares, *table.shape) for table in tables]
        self._launch(kernel.name, (kinds, shares, tiles), atoms, [species, *launched], warps=8)  # 4 would spill
        if shares > 1:
            for table, by_share in zip(tables, launched[1::3], strict=True):
                torch.sum(by_share, 0, out=table)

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

    def compile_ahead(self, work: Callable[[], object]) -> list[Any]:
        launches = self._noted_launches = {}
        try:
            work()
        finally:
            self._noted_launches = None
        with _locked_cache(), ThreadPoolExecutor(len(usable_cores())) as pool:
            return list(pool.map(_Launch.compile, launches.values()))

    def _launch(self, name: str, grid: tuple[int, ...], count: int, arrays: Sequence[Tensor], warps: int = 4) -> None:
        if 0 in grid:
            return
        launch = _Launch(getattr(self.module, name), grid, count, arrays, warps)
        if self._noted_launches is None:
            launch.run()
        else:
            self._noted_launches[launch.variant()] = launch


class _Launch(NamedTuple):
    """One call of a Triton function."""

    function: Any
    grid: tuple[int, ...]
    size: int  # the atoms, pairs or rows
    arrays: Sequence[Tensor]
    warps: int

    def variant(self) -> tuple[Any, ...]:
        """Triton compiles again for each pattern of aligned arrays, which may first occur long after the start."""
        alignments = [array.data_ptr() % 16 == 0 for array in self.arrays]
        return id(self.function), self.arrays[0].device, *alignments

    def compile(self) -> Any:
        with self._on_device():
            return self.function.warmup(self.size, *self.arrays, grid=self.grid, num_warps=self.warps)

    def run(self) -> None:
        variant = self.variant()
        with self._on_device(), nullcontext() if variant in _launched_variants else _locked_cache():
            self.function[self.grid](self.size, *self.arrays, num_warps=self.warps)
        _launched_variants.add(variant)

    def _on_device(self) -> AbstractContextManager[Any]:
        device = self.arrays[0].device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _tiles(count: int, tile: int) -> int:
    """Return how many tiles cover `count` items."""
    return (count + tile - 1) // tile


def _locked_cache() -> AbstractContextManager[Any]:
    """Return a lock on Triton's cache. Triton takes none, and on NFS, ranks would replace files that others read."""
    home = os.environ.get("TRITON_HOME") or Path.home()
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / "hvdtrain.lock") if os.access(folder, os.W_OK) else nullcontext()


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
