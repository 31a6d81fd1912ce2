"""What every block provides, and what it is given to do so."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hvdtrain.kernels.harmonics import Terms
from hvdtrain.kernels.inputs import Neighbours, Weights
from hvdtrain.kernels.irreps import Degrees, Irrep
from hvdtrain.kernels.kernel_types import Place, Row
from hvdtrain.kernels.steps import Argument, Step

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[Irrep, Tensor]
"""Features as the reference holds them: (atoms, components, channels) for each irrep."""


class Features(NamedTuple):
    """The name and the widths of what one block hands to another. It has a variable for each irrep.

    In the fused kernels a variable is a matrix (atoms × components, channels), atom by atom. Channels fill the vector
    lanes, and mixing them is a single matrix product with no reshaping.
    """

    name: str
    widths: Mapping[Irrep, int]  # in channels

    @property
    def irreps(self) -> list[Irrep]:
        return list(self.widths)

    @property
    def variables(self) -> list[str]:
        return [self.variable(irrep) for irrep in self.widths]

    def variable(self, irrep: Irrep) -> str:
        return f"{self.name}_{irrep}"

    def place(self, irrep: Irrep, row: Row = Row.ROW, offset: int = 0) -> Place:
        """Return the place of an irrep's components, from channel number `offset` on."""
        width = self.widths[irrep]
        return Place(self.variable(irrep), row, irrep.components * width, offset, width)

    def argument(self, irrep: Irrep, offset: int = 0) -> Argument:
        """Return an irrep's components as the argument of a formula."""
        return Argument(self.place(irrep, offset=offset), irrep.components)


class Counts(NamedTuple):
    """The sizes of a graph on which the shapes of weights depend."""

    species: int
    atoms: int
    pairs: int


class ReferenceInputs(NamedTuple):
    """What a block's reference can use beside its source."""

    weights: Weights
    neighbours: Neighbours
    harmonics: Tensor  # (pairs, (l_max + 1)²)
    coefficients: Mapping[Degrees, Tensor]  # Clebsch–Gordan


class StepSettings(NamedTuple):
    """The facts about the whole network that are compiled into the kernels."""

    l_max: int
    knots: int | None
    terms: Terms
    gradient_by_pair: bool  # whether a convolution gives each pair's gradient, and not that of a spline's table


@dataclass(frozen=True)
class Block(ABC):
    """One operation of a layer, from its `source` to its `result`. If the result is already set, the block adds to it.

    The reference is written by hand in torch and never made from the steps' formulas, so that each checks the other.
    """

    name: str
    source: Features
    result: Features

    def weight_shapes(self, counts: Counts) -> Shapes:
        """Return the shapes of the block's weights, by their names."""
        return {}

    def temporaries(self) -> list[Features]:
        """Return the features that only the block's steps use."""
        return []

    @abstractmethod
    def reference(self, source: Tensors, inputs: ReferenceInputs) -> Tensors:
        """Return the block's result, or what it adds to it, in plain torch."""

    @abstractmethod
    def steps(self, settings: StepSettings) -> list[Step]:
        """Return the steps with which the fused kernels do the same."""
