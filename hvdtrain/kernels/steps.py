"""Putting a layer together from steps, each with its kernels for the four phases."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hvdtrain.kernels.formulas import Formula, Phase, derive
from hvdtrain.kernels.layout import Irrep
from hvdtrain.kernels.operations import (
    ConnectionKernel,
    Factor,
    Kernel,
    LinearKernel,
    LinearMap,
    Part,
    Place,
    Product,
    Row,
    RowKernel,
)


class Step(NamedTuple):
    name: str
    kernels: Mapping[Phase, Sequence[Kernel]]
    last_needed: list[str]  # variables whose values no later step, and no backward pass, reads
    first_written: list[str]  # variables that a backward pass is done with after this step
    reads_only_inputs: bool


class RowFormula(NamedTuple):
    channels: int
    formula: Formula
    inputs: Mapping[str, tuple[Place, int]]  # with their sizes
    outputs: Mapping[str, Place]


class _Draft(NamedTuple):
    name: str
    reads: list[str]
    writes: list[str]
    is_linear: bool
    kernels: Callable[[str, Phase, set[str]], Sequence[Kernel]]  # given the variables that already hold something


class Steps:
    """Several steps may read or write one variable. The first in a pass sets it, and the others add to it."""

    def __init__(self) -> None:
        self.variables: dict[str, tuple[int, int]] = {}
        """The components and the width of each."""
        self._drafts: list[_Draft] = []

    def finished(self, number: int) -> Iterator[Step]:
        drafts = self._drafts
        kept = {name for draft in drafts if not draft.is_linear for name in draft.reads}
        for place, draft in enumerate(drafts):
            written = {name for earlier in drafts[:place] for name in earlier.writes}
            read_later = {name for later in drafts[place + 1 :] for name in later.reads}
            filled = {phase: written if phase.runs_forward else read_later for phase in Phase}
            yield Step(
                draft.name,
                {phase: draft.kernels(f"{draft.name}{number}_{phase}", phase, filled[phase]) for phase in Phase},
                last_needed=[name for name in draft.reads if name not in kept | read_later],
                first_written=[name for name in draft.writes if name not in written],
                reads_only_inputs=bool(draft.reads) and set(draft.reads) <= set(self.named("input")),
            )

    def declare(self, name: str, irreps: Iterable[Irrep], width: Callable[[Irrep], int]) -> None:
        self.variables |= {f"{name}_{irrep}": (irrep.components, width(irrep)) for irrep in irreps}

    def named(self, name: str) -> list[str]:
        return [variable for variable in self.variables if variable.rpartition("_")[0] == name]

    def place(self, variable: str, row: Row = Row.ROW, offset: int = 0) -> Place:
        components, width = self.variables[variable]
        return Place(variable, row, components * width, offset, width)

    def add(
        self,
        name: str,
        reads: list[str],
        writes: list[str],
        kernels: Callable[[str, Phase], Sequence[Kernel]],
        is_linear: bool = False,
    ) -> None:
        """For kernels that never add to another step's results."""
        self._drafts.append(_Draft(name, reads, writes, is_linear, lambda name, phase, _: kernels(name, phase)))

    def add_linear(
        self, kind: type[LinearKernel], inputs: str, tables: str, outputs: str, irreps: Iterable[Irrep]
    ) -> None:
        names = [(f"{inputs}_{irrep}", f"{tables}.{irrep}", f"{outputs}_{irrep}") for irrep in irreps]
        maps = [LinearMap(*own, *self.variables[own[0]], self.variables[own[2]][1]) for own in names]

        def kernels(name: str, phase: Phase, filled: set[str]) -> list[Kernel]:
            if phase.runs_forward:
                return [kind(name, phase, [Product(own, Factor.OUTPUTS, own.outputs in filled) for own in maps])]
            products = [Product(own, Factor.INPUTS, own.inputs in filled) for own in maps]
            gradients = [Product(own, Factor.TABLES, False) for own in maps if phase is Phase.ADJOINT_TANGENT]
            if gradients and kind is ConnectionKernel:
                return [kind(name, phase, products), kind(f"{name}_tables", phase, gradients)]
            return [kind(name, phase, products + gradients)]

        if maps:
            self._drafts.append(_Draft(tables, [m.inputs for m in maps], [m.outputs for m in maps], True, kernels))

    def add_rows(self, name: str, formulas: Sequence[RowFormula]) -> None:
        """An input that is no variable is a weight."""

        def kernels(name: str, phase: Phase, filled: set[str]) -> list[Kernel]:
            parts, done = [], set[Place]()
            for channels, formula, inputs, outputs in formulas:
                places = {name: place for name, (place, _) in inputs.items()} | dict(outputs)
                weights = [name for name in inputs if places[name].variable not in self.variables]
                results = derive(formula, {name: size for name, (_, size) in inputs.items()}, phase, weights)
                adds = frozenset(name for name in results if places[name] in done or places[name].variable in filled)
                parts.append(Part(channels, results, places, adds))
                done.update(places[name] for name in results)
            return [RowKernel(name, phase, parts)]

        reads = {place.variable for own in formulas for place, _ in own.inputs.values()} & self.variables.keys()
        writes = {place.variable for own in formulas for place in own.outputs.values()}
        self._drafts.append(_Draft(name, sorted(reads), sorted(writes), False, kernels))
