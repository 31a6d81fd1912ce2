"""The reference kernels' operations as compiled CPU kernels."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.autograd import Product, Shapes, differentiable, is_wanted
from hvdtrain.kernels.build import load_library
from hvdtrain.kernels.c_source import WITHOUT_GEOMETRY, library_source
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.layout import Degrees, LayerLayout, Layout
from hvdtrain.kernels.operations import Convolution, Operation, Phase, SelfConnection

VALUES_PER_THREAD = 16_384  # with fewer, waking a thread costs more than it saves
_SMALLEST_OWN_PRODUCT = 2_000_000  # multiplications; below that, the call from Python costs more than it saves


class CKernels(GeneratedKernels):
    def __init__(self, layout: Layout, coefficients: Mapping[Degrees, Tensor], dtype: torch.dtype) -> None:
        super().__init__(layout, coefficients, dtype)
        self._source = library_source(layout, self._terms, dtype.itemsize)
        self._library = load_library(self._source)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_library"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _library=load_library(state["_source"]))

    @property
    def description(self) -> str:
        serial = "" if self._library.uses_threads() else ", on one thread as they were built without OpenMP"
        return f"fused C kernels{serial}"

    def product(self, left: Tensor, right: Tensor, even_if_slower: bool = False) -> Tensor:
        pays = left.numel() * right.shape[1] >= _SMALLEST_OWN_PRODUCT and self._library.product_is_faster()
        return Product.apply(self._multiply, left, right) if pays or even_if_slower else left @ right

    def _multiply(self, left: Tensor, right: Tensor) -> Tensor:
        depth, columns = right.shape
        suits = left.dtype == right.dtype == self.dtype and left.is_cpu and right.is_cpu and left.shape[1] == depth > 0
        if not suits or columns % self._library.product_lanes():
            return left @ right
        right, result = right.contiguous(), left.new_empty(len(left), columns)
        self._library.product(
            (ctypes.c_int64 * 5)(len(left), depth, columns, *left.stride()),
            torch.get_num_threads(),
            *(ctypes.c_void_p(tensor.data_ptr()) for tensor in (left, right, result)),
        )
        return result

    def mix_by_species(
        self, layer: LayerLayout, index: Tensor, features: Sequence[Tensor], tables: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        shapes = [(block.shape[0], table.shape[2]) for block, table in zip(features, tables, strict=True)]
        return self._apply(SelfConnection(layer), [*features, *tables], shapes, len(index), len(tables[0]), index)

    def _apply(
        self,
        operation: Operation,
        inputs: Sequence[Tensor],
        output_shapes: Shapes,
        rows: int,
        others: int = 0,
        index: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        dtype, name = self.dtype, operation.name(self.layout)
        for tensor in inputs:
            if tensor.dtype != dtype or not tensor.is_cpu:  # C would read the wrong memory
                raise RuntimeError(
                    f"The fused kernels were built for {dtype} on the CPU, and got {tensor.dtype} on "
                    f"{tensor.device}. Call use_kernels again after moving or casting the network."
                )
        places = None if index is None else index.to("cpu", torch.int64).contiguous()
        geometry = inputs[0].grad_fn if isinstance(operation, Convolution) else None
        useful_threads = 1 + sum(tensor.numel() for tensor in inputs) // VALUES_PER_THREAD

        def launch(phase: Phase, tensors: Sequence[Tensor], shapes: Shapes) -> tuple[Tensor, ...]:
            results = tuple(torch.empty(shape, dtype=dtype, device="cpu") for shape in shapes)
            arrays = [*(tensor.contiguous() for tensor in tensors), *results]
            skip_geometry = geometry is not None and phase is not Phase.FORWARD and not is_wanted(geometry)
            getattr(self._library, f"{name}_{phase}{WITHOUT_GEOMETRY if skip_geometry else ''}")(
                ctypes.c_int64(rows),
                ctypes.c_int64(others),
                min(torch.get_num_threads(), useful_threads),
                None if places is None else ctypes.c_void_p(places.data_ptr()),
                (ctypes.c_void_p * len(arrays))(*(array.data_ptr() for array in arrays)),
            )
            return (None, *results[1:]) if skip_geometry else results  # type: ignore[arg-type]

        return differentiable(launch, inputs, output_shapes)
