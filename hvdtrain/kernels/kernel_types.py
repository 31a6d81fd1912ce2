"""The five types of kernel: row, convolution, mix, connection and torch.

A kernel is a description of one launch. It says what is computed and where the arrays lie in memory, in no language.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from hvdtrain.kernels.expressions import in_order
from hvdtrain.kernels.formulas import Values, flattened
from hvdtrain.kernels.irreps import Irrep, Path
from hvdtrain.kernels.phases import Phase, Stack

ArrayName = tuple[str, Phase]  # a variable or a weight, in one phase


@dataclass(frozen=True)
class Kernel:
    """One launch in one phase. `name` is that of its function in the generated source."""

    name: str
    phase: Phase

    @cached_property
    def arrays(self) -> Sequence[tuple[str, Phase | Stack]]:
        """The arrays that the launch takes, in their order."""
        raise NotImplementedError


class Row(StrEnum):
    """The index that picks an array's row, by its name in the generated source."""

    ROW = auto()  # of a row kernel
    PAIR = auto()
    FIRST = auto()  # the pair's first atom
    SECOND = auto()
    KNOT = auto()  # the spline's interval that holds the pair's length


class Place(NamedTuple):
    """Where a formula's argument or result lies in a variable or a weight.

    Position p of channel c is at `row * stride + offset + p * spacing + c`.
    """

    variable: str
    row: Row
    stride: int
    offset: int = 0
    spacing: int | str = 1  # text is an expression in the generated source


class Loop(NamedTuple):
    """One phase of a formula, computed for each of some channels."""

    channels: int
    results: Values
    places: Mapping[str, Place]  # of the formula's arguments and results, by their names
    adds: frozenset[str] = frozenset()  # the results of a row kernel that are added to what is there

    def arrays(self, phase: Phase) -> list[ArrayName]:
        """Return the arrays that the loop reads, and then those that it writes in `phase`."""
        expressions = in_order(flattened(self.results))
        accesses = [expression.arguments[:2] for expression in expressions if expression.is_load]
        accesses += [(name, phase) for name in self.results]
        # A convolution's `knot` has no place, as it is worked out from the pair's length.
        return [(self.places[name].variable, its_phase) for name, its_phase in accesses if name in self.places]


@dataclass(frozen=True)
class FormulaKernel(Kernel):
    """A kernel that consists of loops over formulas."""

    loops: Sequence[Loop]

    @cached_property
    def arrays(self) -> list[ArrayName]:
        arrays = []
        for loop in self.loops:
            arrays += loop.arrays(self.phase)
        return list(dict.fromkeys(arrays))


class RowKernel(FormulaKernel):
    """A kernel in which each row of the results depends on the same row of the arguments alone."""


@dataclass(frozen=True)
class ConvolutionKernel(FormulaKernel):
    """A kernel that sums over each atom's pairs. It has a loop for each of its `paths`."""

    paths: Sequence[Path]
    sources: Sequence[Irrep]
    radial_width: int  # the columns of the table
    widest_source: int  # in channels

    @cached_property
    def arrays(self) -> list[ArrayName]:
        """The geometry always comes first, since every phase needs the pairs' lengths."""
        return list(dict.fromkeys([("geometry", Phase.VALUE), *super().arrays]))


@dataclass(frozen=True)
class TorchKernel(Kernel):
    """Work that is too small to be worth generating. `function` takes the pair index, and then the arrays."""

    function: Callable[..., object]
    arguments: Sequence[ArrayName]

    @cached_property
    def arrays(self) -> Sequence[ArrayName]:
        return self.arguments


class LinearMap(NamedTuple):
    """The equation outputs = inputs @ table, with the names of its two variables and its weight.

    An atom has `components` rows of `height` inputs and of `width` outputs, and the table is (height, width).
    """

    inputs: str
    table: str
    outputs: str
    components: int
    height: int
    width: int


class Factor(StrEnum):
    """One of a linear map's three arrays. A kernel takes them in this order."""

    INPUTS = auto()
    TABLES = auto()
    OUTPUTS = auto()


class Product(NamedTuple):
    """The matrix product that works out the `wanted` array of a linear map from the other two."""

    map: LinearMap
    wanted: Factor
    adds: bool  # to what is there


@dataclass(frozen=True)
class LinearKernel(Kernel):
    """Matrix products that do not depend on each other, so that one launch does them all."""

    products: Sequence[Product]

    @cached_property
    def arrays(self) -> list[tuple[str, Phase | Stack]]:
        """The inputs, the table and the outputs of each product."""
        arrays: list[tuple[str, Phase | Stack]] = []
        for product in self.products:
            inputs, table, outputs = product.map[:3]
            if product.wanted is Factor.TABLES:
                arrays += [(inputs, Stack.FORWARD), (table, Phase.ADJOINT_TANGENT), (outputs, Stack.BACKWARD)]
            else:
                arrays += [(inputs, self.phase), (table, Phase.VALUE), (outputs, self.phase)]
        return arrays


class MixKernel(LinearKernel):
    """Products in which all atoms share each table, which is divided by the root of its height."""


class ConnectionKernel(LinearKernel):
    """Products with a table for each species, which is used as it is. All of them want the same factor."""
