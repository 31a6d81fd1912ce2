"""What the C and the Triton kernels each provide, so that `passes` can run a program on either."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hvdtrain.kernels.harmonics import terms_by_degrees
from hvdtrain.kernels.irreps import Degrees
from hvdtrain.kernels.kernel_types import ConnectionKernel, ConvolutionKernel, Factor, MixKernel, RowKernel
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.program import plan_program

FEW_ATOMS = 256  # up to here, calling a library for each product costs more than its speed saves


@dataclass
class IndexedPairs:
    """What all convolutions of a graph share. A device can add to it in a subclass."""

    pair_index: Tensor  # (2, pairs), contiguous


class FusedKernels(ABC):
    """A network's program, built for one type of device and one dtype, with a method to launch each type of kernel.

    Those methods take the tensors in the order of `kernel.arrays`. The Clebsch–Gordan coefficients are compiled in, so
    other coefficients need another instance.
    """

    gradient_by_pair: ClassVar[bool]
    """Whether a convolution's kernel gives each pair's gradient even if it reads a spline."""
    geometry_copies = 1
    """The geometry's adjoint is the sum of this many arrays, so that threads need not add to the same one."""

    def __init__(self, layout: Layout, coefficients: Mapping[Degrees, Tensor], dtype: torch.dtype) -> None:
        self.layout = layout
        self.dtype = dtype
        self._terms = terms_by_degrees(coefficients)
        self._load()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the loaded code, which cannot be sent to another process."""
        return {"layout": self.layout, "dtype": self.dtype, "_terms": self._terms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()

    def _load(self) -> None:
        """Plan the program. Subclasses go on to print it and to load the code."""
        self.program = plan_program(self.layout, self._terms, self.gradient_by_pair)

    def has_coefficients(self, coefficients: Mapping[Degrees, Tensor]) -> bool:
        return terms_by_degrees(coefficients) == self._terms

    @property
    @abstractmethod
    def description(self) -> str:
        """A few words for the log."""

    @abstractmethod
    def suits(self, tensor: Tensor) -> bool:
        """Return whether a tensor has these kernels' dtype and device. With others, they would read wrong memory."""

    def compile_ahead(self, work: Callable[[], object]) -> list[Any]:
        """Compile side by side the kernels that `work` would launch, and return them. Here that is already done."""
        return []

    def product(self, left: Tensor, right: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
        """Return `scale * left @ right`, in `out` if that is given."""
        if out is None:
            out = left.new_empty(len(left), right.shape[1])
        return out.addmm_(left, right, beta=0, alpha=scale)

    def mix(self, kernel: MixKernel, atoms: int, arrays: Sequence[Tensor]) -> None:
        """Launch a mix kernel. This version leaves the products to torch, one at a time."""
        for number, (linear, wanted, adds) in enumerate(kernel.products):
            inputs, table, outputs = arrays[3 * number : 3 * number + 3]
            beta = 1 if adds else 0
            scale = linear.height**-0.5
            if wanted is Factor.OUTPUTS:
                outputs.addmm_(inputs, table, beta=beta, alpha=scale)
            elif wanted is Factor.INPUTS:
                inputs.addmm_(outputs, table.T, beta=beta, alpha=scale)
            else:
                table.addmm_(inputs.T, outputs, beta=beta, alpha=scale)

    @abstractmethod
    def connect(self, kernel: ConnectionKernel, species: Tensor, arrays: Sequence[Tensor]) -> None:
        """Launch a connection kernel."""

    @abstractmethod
    def run_rows(self, kernel: RowKernel, rows: int, arrays: Sequence[Tensor]) -> None:
        """Launch a row kernel."""

    def index_pairs(self, pair_index: Tensor, atoms: int) -> IndexedPairs:
        """Prepare a graph's pairs for `convolve`. `atoms` includes the ghosts."""
        return IndexedPairs(pair_index.contiguous())

    @abstractmethod
    def convolve(
        self, kernel: ConvolutionKernel, atoms: int, indexed: IndexedPairs, arrays: Sequence[Tensor | None]
    ) -> Tensor | None:
        """Launch a convolution kernel. An array of None stands for the table's gradient, which is made and returned."""
