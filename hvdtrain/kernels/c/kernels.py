"""Calling the compiled C kernels."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from hvdtrain.kernels.c.build import load_library
from hvdtrain.kernels.c.source import library_source
from hvdtrain.kernels.fused import FEW_ATOMS, FusedKernels, IndexedPairs
from hvdtrain.kernels.kernel_types import ConnectionKernel, ConvolutionKernel, MixKernel, RowKernel

VALUES_PER_THREAD = 16_384  # with fewer, waking a thread costs more than it saves
SMALLEST_C_PRODUCT = 2_000_000  # multiplications; below that, the call from Python costs more than it saves
_PRODUCT_COST = 16  # how many values of other kernels one input of a matrix product counts as


class CKernels(FusedKernels):
    """The fused kernels on a CPU. `prefers_c_product` says whether product.h beats torch on this processor."""

    gradient_by_pair = False

    def _load(self) -> None:
        super()._load()
        self._library = load_library(library_source(self.layout, self.program, self.dtype.itemsize))
        self.prefers_c_product = bool(self._library.product_is_faster())
        self._fills_registers = bool(self._library.fills_registers())

    @property
    def description(self) -> str:
        if self._library.uses_threads():
            return "fused C kernels"
        return "fused C kernels, on one thread as they were built without OpenMP"

    def suits(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype and tensor.is_cpu

    def product(self, left: Tensor, right: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
        depth, columns = right.shape
        pays = self.prefers_c_product and left.numel() * columns >= SMALLEST_C_PRODUCT
        if not pays or depth == 0 or columns % self._library.product_lanes() != 0:
            return super().product(left, right, scale, out)
        right = right.contiguous()
        if out is None:
            out = left.new_empty(len(left), columns)
        sizes = (ctypes.c_int64 * 5)(len(left), depth, columns, *left.stride())
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (left, right, out)]
        self._library.product(sizes, torch.get_num_threads(), *pointers, ctypes.c_double(scale))
        return out

    def mix(self, kernel: MixKernel, atoms: int, arrays: Sequence[Tensor]) -> None:
        if self.prefers_c_product or (atoms <= FEW_ATOMS and self._fills_registers):
            self._launch(kernel.name, atoms, 0, _threads(_PRODUCT_COST * arrays[0].numel()), None, arrays)
        else:
            super().mix(kernel, atoms, arrays)

    def connect(self, kernel: ConnectionKernel, species: Tensor, arrays: Sequence[Tensor]) -> None:
        inputs, tables = arrays[:2]
        threads = _threads(_PRODUCT_COST * inputs.numel())
        self._launch(kernel.name, species.shape[0], tables.shape[0], threads, species, arrays)

    def run_rows(self, kernel: RowKernel, rows: int, arrays: Sequence[Tensor]) -> None:
        self._launch(kernel.name, rows, 0, _threads(arrays[0].numel()), None, arrays)

    def convolve(
        self, kernel: ConvolutionKernel, atoms: int, indexed: IndexedPairs, arrays: Sequence[Tensor | None]
    ) -> Tensor | None:
        pairs = indexed.pair_index.shape[1]
        threads = _threads(pairs * kernel.radial_width)
        gradients = None  # of the table
        tensors = []
        for array in arrays:
            if array is None:
                array = gradients = self._zero_table_gradients(pairs, kernel.radial_width, threads)
            tensors.append(array)
        self._launch(kernel.name, atoms, pairs, threads, indexed.pair_index, tensors)
        if gradients is None:
            return None
        return gradients[0] if len(gradients) == 1 else gradients.sum(0)

    def _zero_table_gradients(self, pairs: int, columns: int, threads: int) -> Tensor:
        """Return a table for each thread if all pairs add to a spline's few rows, and otherwise a single one."""
        knots = self.layout.knots
        shape = (threads, knots + 4, columns) if knots else (1, 2 * pairs, columns)
        return torch.zeros(shape, dtype=self.dtype, device="cpu")

    def _launch(
        self, name: str, rows: int, others: int, threads: int, index: Tensor | None, arrays: Sequence[Tensor]
    ) -> None:
        """Call a kernel. `others` counts a convolution's pairs or a connection's species, which `index` then gives."""
        getattr(self._library, name)(
            ctypes.c_int64(rows),
            ctypes.c_int64(others),
            threads,
            None if index is None else ctypes.c_void_p(index.data_ptr()),
            (ctypes.c_void_p * len(arrays))(*[array.data_ptr() for array in arrays]),
        )


def _threads(values: int) -> int:
    return min(torch.get_num_threads(), 1 + values // VALUES_PER_THREAD)
