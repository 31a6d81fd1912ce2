"""The kinds of generated kernel: what each computes, and where its arrays lie in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from hvdtrain.kernels.expressions import in_order
from hvdtrain.kernels.formulas import Arrays, Phase
from hvdtrain.kernels.layout import LayerLayout


class Row(StrEnum):
    """What picks an array's row. It is the name of that index in generated source."""

    ROW = auto()
    PAIR = auto()
    FIRST = auto()
    SECOND = auto()
    KNOT = auto()


class Place(NamedTuple):
    """Position p of channel c is at `row * stride + offset + p * step + c` of a variable."""

    variable: str
    row: Row
    stride: int
    offset: int = 0
    step: int | str = 1  # text is an expression in generated source


class Part(NamedTuple):
    """A formula that runs for each of some channels."""

    channels: int
    results: Arrays
    places: Mapping[str, Place]
    adds: frozenset[str] = frozenset()  # the results of a row kernel that are added to what is there


class Stack(StrEnum):
    """Two phases of an array, one below the other.

    A weight's gradient is valueᵀ · adjoint tangent + tangentᵀ · adjoint. Stacked in this order, that is one product.
    """

    FORWARD = auto()
    BACKWARD = auto()

    def __init__(self, name: str) -> None:
        self.phases = (Phase.VALUE, Phase.TANGENT) if name == "forward" else (Phase.ADJOINT_TANGENT, Phase.ADJOINT)


@dataclass(frozen=True)
class Kernel:
    name: str
    phase: Phase

    @cached_property
    def arrays(self) -> Sequence[tuple[str, Phase | Stack]]:
        """The variables and weights that it takes, each in some phase."""
        raise NotImplementedError


@dataclass(frozen=True)
class FormulaKernel(Kernel):
    parts: Sequence[Part]

    @cached_property
    def arrays(self) -> list[tuple[str, Phase]]:
        found: dict[tuple[str, Phase], None] = {}
        for part in self.parts:
            loads = (step for step in in_order(chain(*part.results.values()), set()) if step.operation == "load")
            used = [*(step.arguments[:2] for step in loads), *((name, self.phase) for name in part.results)]
            found |= {(part.places[name].variable, phase): None for name, phase in used if name in part.places}
        return list(found)


class RowKernel(FormulaKernel):
    """Each row of its results depends on that row alone."""


@dataclass(frozen=True)
class ConvolutionKernel(FormulaKernel):
    """It has a part for each path of the layer."""

    layer: LayerLayout

    @cached_property
    def arrays(self) -> list[tuple[str, Phase]]:
        return list(dict.fromkeys([("geometry", Phase.VALUE), *super().arrays]))  # for the pairs' lengths


@dataclass(frozen=True)
class TorchKernel(Kernel):
    """Too small to be worth generating. Its function takes the pairs' atoms, and then its arrays."""

    function: Callable[..., object]
    wanted: Sequence[tuple[str, Phase]]

    @cached_property
    def arrays(self) -> Sequence[tuple[str, Phase]]:
        return self.wanted


class Factor(StrEnum):
    """Which of a linear map's three arrays is worked out from the other two."""

    OUTPUTS = auto()
    INPUTS = auto()
    TABLES = auto()


class LinearMap(NamedTuple):
    """An atom has `components` rows of `height` inputs and of `width` outputs, and the table is (height, width)."""

    inputs: str
    table: str
    outputs: str
    components: int
    height: int
    width: int


class Product(NamedTuple):
    map: LinearMap
    wanted: Factor
    adds: bool  # to what is there


@dataclass(frozen=True)
class LinearKernel(Kernel):
    """Products that do not depend on each other, so that one launch does them all."""

    products: Sequence[Product]

    @cached_property
    def arrays(self) -> list[tuple[str, Phase | Stack]]:
        """The inputs, table and outputs of each product."""
        own: list[Phase | Stack] = [self.phase, Phase.VALUE, self.phase]
        stacked: list[Phase | Stack] = [Stack.FORWARD, Phase.ADJOINT_TANGENT, Stack.BACKWARD]
        return [
            array
            for product in self.products
            for array in zip(product.map[:3], stacked if product.wanted is Factor.TABLES else own, strict=True)
        ]


class MixKernel(LinearKernel):
    """All atoms share each table, which is divided by the root of its height."""


class ConnectionKernel(LinearKernel):
    """Each species has its own tables, which are used as they are. All products want the same factor."""
