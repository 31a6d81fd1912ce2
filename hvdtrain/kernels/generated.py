"""What the C and the Triton kernels each provide. `passes` puts a network together from it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from hvdtrain.kernels.harmonics import nonzero_terms
from hvdtrain.kernels.layout import Degrees, Layout
from hvdtrain.kernels.operations import ConnectionKernel, ConvolutionKernel, Factor, MixKernel, RowKernel
from hvdtrain.kernels.program import Program, Terms

FEW_ATOMS = 256  # up to here, calling a library for each product costs more than its speed saves


class GeneratedKernels(ABC):
    """The coefficients are compiled in, so other coefficients need another instance."""

    gradient_by_pair: ClassVar[bool]
    geometry_copies = 1
    """The geometry's adjoint is the sum of this many arrays, so that parts of a kernel need not share one."""

    def __init__(self, layout: Layout, coefficients: Mapping[Degrees, Tensor], dtype: torch.dtype) -> None:
        self.layout, self.dtype, self._terms = layout, dtype, _terms(coefficients)
        self._load()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("layout", "dtype", "_terms")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()

    def _load(self) -> None:
        self.program = Program(self.layout, self._terms, self.gradient_by_pair)

    def has(self, coefficients: Mapping[Degrees, Tensor]) -> bool:
        return _terms(coefficients) == self._terms

    def product(self, left: Tensor, right: Tensor, scale: float, out: Tensor | None = None) -> Tensor:
        out = left.new_empty(len(left), right.shape[1]) if out is None else out
        return out.addmm_(left, right, beta=0, alpha=scale)

    def mix(self, kernel: MixKernel, atoms: int, arrays: Sequence[Tensor]) -> None:
        """With torch's products, one at a time."""
        for number, (own, wanted, adds) in enumerate(kernel.products):
            inputs, table, outputs = arrays[3 * number : 3 * number + 3]
            factors = {"beta": int(adds), "alpha": own.height**-0.5}
            if wanted is Factor.OUTPUTS:
                outputs.addmm_(inputs, table, **factors)
            elif wanted is Factor.INPUTS:
                inputs.addmm_(outputs, table.T, **factors)
            else:
                table.addmm_(inputs.T, outputs, **factors)

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def suits(self, tensor: Tensor) -> bool:
        """Whether it has the dtype and the device of these kernels. With another, they would read the wrong memory."""

    @abstractmethod
    def run(self, kernel: RowKernel, rows: int, arrays: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def index_pairs(self, pair_index: Tensor, atoms: int) -> list[Tensor]:
        """What all convolutions of a graph share. The first is `pair_index`, contiguous."""

    @abstractmethod
    def convolve(
        self, kernel: ConvolutionKernel, atoms: int, index: list[Tensor], arrays: Sequence[Tensor | None]
    ) -> Tensor | None:
        """The geometry's adjoint is added to. An array of None stands for the table's gradient, which is returned."""

    @abstractmethod
    def connect(self, kernel: ConnectionKernel, species: Tensor, arrays: Sequence[Tensor]) -> None: ...


def _terms(coefficients: Mapping[Degrees, Tensor]) -> Terms:
    return {degrees: nonzero_terms(tensor) for degrees, tensor in coefficients.items()}
