"""Steps, which turn the description of some work into kernels for each of the four phases.

The two general types are here. A block that needs more, such as the convolution, defines a step in its file.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from hvdtrain.kernels.formulas import Formula, derive
from hvdtrain.kernels.kernel_types import (
    ConnectionKernel,
    Factor,
    Kernel,
    LinearKernel,
    LinearMap,
    Loop,
    Place,
    Product,
    RowKernel,
)
from hvdtrain.kernels.phases import Phase


class Step(ABC):
    """Work that reads some variables and writes others.

    Several steps may read or write one variable. In each pass the first of them sets it, and the others add to it.
    """

    is_linear = False
    """Whether the backward pass to the forces can do without the values that the step reads."""

    def __init__(self, name: str, reads: Sequence[str], writes: Sequence[str]) -> None:
        self.name = name
        self.reads = reads
        self.writes = writes

    @abstractmethod
    def kernels(self, name: str, phase: Phase, filled: Set[str]) -> list[Kernel]:
        """Return the kernels of one phase, called `name`. Earlier steps of the pass have set the `filled` variables."""


class LinearStep(Step):
    """A linear map of the channels of each of some irreps."""

    is_linear = True

    def __init__(self, name: str, kernel_type: type[LinearKernel], maps: Sequence[LinearMap]) -> None:
        super().__init__(name, [linear.inputs for linear in maps], [linear.outputs for linear in maps])
        self._kernel_type = kernel_type
        self._maps = maps

    def kernels(self, name: str, phase: Phase, filled: Set[str]) -> list[Kernel]:
        if phase.runs_forward:
            products = [Product(linear, Factor.OUTPUTS, adds=linear.outputs in filled) for linear in self._maps]
        else:
            products = [Product(linear, Factor.INPUTS, adds=linear.inputs in filled) for linear in self._maps]
        if phase is not Phase.ADJOINT_TANGENT:
            return [self._kernel_type(name, phase, products)]

        gradients = [Product(linear, Factor.TABLES, adds=False) for linear in self._maps]
        if self._kernel_type is ConnectionKernel:  # one launch is shared out by atoms, and the other by species
            return [ConnectionKernel(name, phase, products), ConnectionKernel(f"{name}_tables", phase, gradients)]
        return [self._kernel_type(name, phase, products + gradients)]


class Argument(NamedTuple):
    """Where a formula's argument lies, and how many positions it has."""

    place: Place
    size: int = 1
    is_weight: bool = False


class PlacedFormula(NamedTuple):
    """A formula, the number of channels that it is applied to, and the places of its arguments and results."""

    formula: Formula
    channels: int
    arguments: Mapping[str, Argument]
    results: Mapping[str, Place]


class FormulaStep(Step):
    """Formulas that are applied to each atom by itself. All their phases are derived."""

    def __init__(self, name: str, formulas: Sequence[PlacedFormula]) -> None:
        reads: set[str] = set()
        writes: set[str] = set()
        for placed in formulas:
            reads.update(argument.place.variable for argument in placed.arguments.values() if not argument.is_weight)
            writes.update(place.variable for place in placed.results.values())
        super().__init__(name, sorted(reads), sorted(writes))
        self._formulas = formulas

    def kernels(self, name: str, phase: Phase, filled: Set[str]) -> list[Kernel]:
        loops = []
        written: set[Place] = set()  # by the loops so far
        for formula, channels, arguments, result_places in self._formulas:
            places = {key: argument.place for key, argument in arguments.items()} | dict(result_places)
            sizes = {key: argument.size for key, argument in arguments.items()}
            weights = [key for key, argument in arguments.items() if argument.is_weight]
            results = derive(formula, sizes, phase, weights)
            adds = frozenset(key for key in results if places[key] in written or places[key].variable in filled)
            loops.append(Loop(channels, results, places, adds))
            written.update(places[key] for key in results)
        return [RowKernel(name, phase, loops)]
