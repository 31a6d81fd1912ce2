"""The generated kernels on a CPU."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from hvdtrain.kernels.build import load_library
from hvdtrain.kernels.c_source import library_source
from hvdtrain.kernels.generated import FEW_ATOMS, GeneratedKernels
from hvdtrain.kernels.operations import ConnectionKernel, ConvolutionKernel, MixKernel, RowKernel

VALUES_PER_THREAD = 16_384  # with fewer, waking a thread costs more than it saves
SMALLEST_OWN_PRODUCT = 2_000_000  # multiplications; below that, the call from Python costs more than it saves


class CKernels(GeneratedKernels):
    gradient_by_pair = False

    def _load(self) -> None:
        super()._load()
        self._library = load_library(library_source(self.layout, self.program, self.dtype.itemsize))
        self.uses_own_product = bool(self._library.product_is_faster())
        self._fills_registers = bool(self._library.fills_registers())

    @property
    def description(self) -> str:
        serial = "" if self._library.uses_threads() else ", on one thread as they were built without OpenMP"
        return f"fused C kernels{serial}"

    def suits(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype and tensor.is_cpu

    def product(self, left: Tensor, right: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
        depth, columns = right.shape
        pays = self.uses_own_product and left.numel() * columns >= SMALLEST_OWN_PRODUCT
        if not pays or not depth or columns % self._library.product_lanes():
            return super().product(left, right, scale, out)
        right, out = right.contiguous(), left.new_empty(len(left), columns) if out is None else out
        self._library.product(
            (ctypes.c_int64 * 5)(len(left), depth, columns, *left.stride()),
            torch.get_num_threads(),
            *(ctypes.c_void_p(tensor.data_ptr()) for tensor in (left, right, out)),
            ctypes.c_double(scale),
        )
        return out

    def mix(self, kernel: MixKernel, atoms: int, arrays: Sequence[Tensor]) -> None:
        if self.uses_own_product or (atoms <= FEW_ATOMS and self._fills_registers):
            self._launch(kernel.name, atoms, 0, _threads(16 * arrays[0].numel()), None, arrays)
        else:
            super().mix(kernel, atoms, arrays)

    def run(self, kernel: RowKernel, rows: int, arrays: Sequence[Tensor]) -> None:
        self._launch(kernel.name, rows, 0, _threads(arrays[0].numel()), None, arrays)

    def index_pairs(self, pair_index: Tensor, atoms: int) -> list[Tensor]:
        return [pair_index.contiguous()]

    def convolve(
        self, kernel: ConvolutionKernel, atoms: int, index: list[Tensor], arrays: Sequence[Tensor | None]
    ) -> Tensor | None:
        pairs, columns, knots = index[0].shape[1], kernel.layer.radial_width, self.layout.knots
        threads, given, gradient = _threads(pairs * columns), [], None
        for array in arrays:
            if array is None:
                shape = (threads, knots + 4, columns) if knots else (1, 2 * pairs, columns)
                array = gradient = torch.zeros(shape, dtype=self.dtype, device="cpu")
            given.append(array)
        self._launch(kernel.name, atoms, pairs, threads, index[0], given)
        return None if gradient is None else gradient[0] if len(gradient) == 1 else gradient.sum(0)

    def connect(self, kernel: ConnectionKernel, species: Tensor, arrays: Sequence[Tensor]) -> None:
        self._launch(
            kernel.name, species.shape[0], arrays[1].shape[0], _threads(16 * arrays[0].numel()), species, arrays
        )

    def _launch(
        self, name: str, rows: int, others: int, threads: int, index: Tensor | None, arrays: Sequence[Tensor]
    ) -> None:
        getattr(self._library, name)(
            ctypes.c_int64(rows),
            ctypes.c_int64(others),
            threads,
            None if index is None else ctypes.c_void_p(index.data_ptr()),
            (ctypes.c_void_p * len(arrays))(*[array.data_ptr() for array in arrays]),
        )


def _threads(values: int) -> int:
    return min(torch.get_num_threads(), 1 + values // VALUES_PER_THREAD)
