"""A network as a list of steps, each with its kernels for the four phases."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from hvdtrain.kernels import formulas
from hvdtrain.kernels.formulas import Phase
from hvdtrain.kernels.harmonics import Term
from hvdtrain.kernels.layout import SCALAR, Degrees, Irrep, LayerLayout, Layout
from hvdtrain.kernels.operations import (
    ConnectionKernel,
    ConvolutionKernel,
    Factor,
    Kernel,
    LinearKernel,
    LinearMap,
    MixKernel,
    Part,
    Place,
    Product,
    Row,
    RowKernel,
)

Terms = Mapping[Degrees, Sequence[Term]]


class Step(NamedTuple):
    name: str
    kernels: Mapping[Phase, Sequence[Kernel]]
    last_needed: list[str]  # variables whose values no later step, and no backward pass, reads
    first_written: list[str]  # variables that a backward pass is done with after this step
    reads_only_inputs: bool


class _Draft(NamedTuple):
    name: str
    reads: list[str]
    writes: list[str]
    is_linear: bool
    kernels: Callable[[str, Phase, set[str]], Sequence[Kernel]]  # given the variables that already hold something


class LayerProgram:
    """input → mix_in → sent → convolution → message → mix_out and self-connection → mixed → gate → output"""

    def __init__(self, layout: Layout, layer: LayerLayout, terms: Terms, by_pair: bool) -> None:
        self._layout, self._layer, self._terms, self._by_pair = layout, layer, terms, by_pair
        self.variables: dict[str, tuple[int, int]] = {}
        """The components and the width of each."""
        self._drafts: list[_Draft] = []
        for name in ("input", "sent"):
            self._declare(name, {source: layer.width(source) for source in layer.sources})
        self._declare("message", layer.message_widths)
        self._declare("mixed", layer.widths_before_gate)
        self._declare("output", {target: layer.width(target) for target in layer.targets})

        self._linear(MixKernel, "input", "mix_in", "sent", layer.sources)
        self._add("convolve", self._named("sent"), self._named("message"), self._convolution)
        self._linear(MixKernel, "message", "mix_out", "mixed", layer.targets)
        self._linear(ConnectionKernel, "input", "self_connection", "mixed", layer.connected)
        self._add("gate", self._named("mixed"), self._named("output"), self._gate)
        self.steps = list(self._steps())

    def _steps(self) -> Iterator[Step]:
        drafts, number = self._drafts, self._layout.number(self._layer)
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
                reads_only_inputs=set(draft.reads) <= set(self._named("input")),
            )

    def _declare(self, name: str, widths: Mapping[Irrep, int]) -> None:
        self.variables |= {f"{name}_{irrep}": (irrep.components, width) for irrep, width in widths.items()}

    def _named(self, name: str) -> list[str]:
        return [variable for variable in self.variables if variable.rpartition("_")[0] == name]

    def _place(self, variable: str, row: Row = Row.ROW, offset: int = 0) -> Place:
        components, width = self.variables[variable]
        return Place(variable, row, components * width, offset, width)

    def _add(self, name: str, reads: list[str], writes: list[str], kernel: Callable[[str, Phase], Kernel]) -> None:
        self._drafts.append(_Draft(name, reads, writes, False, lambda name, phase, _: [kernel(name, phase)]))

    def _linear(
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

    def _gate(self, name: str, phase: Phase) -> RowKernel:
        layer = self._layer
        parts, gates = [], layer.width(SCALAR)
        for irrep in layer.targets:
            places = {
                "before": self._place(f"mixed_{irrep}"),
                "gate": self._place(f"mixed_{SCALAR}", offset=gates),
                "after": self._place(f"output_{irrep}"),
            }
            parts.append(Part(layer.width(irrep), formulas.gate(irrep, phase), places))
            gates += layer.width(irrep) if irrep.degree else 0
        return RowKernel(name, phase, parts)

    def _convolution(self, name: str, phase: Phase) -> ConvolutionKernel:
        layout, layer = self._layout, self._layer
        parts, columns, filled = [], layer.radial_width, dict.fromkeys(layer.targets, 0)
        for path in layer.paths:
            width, column = layer.width(path.source), sum(filled.values())
            by_pair = Place("table", Row.PAIR, columns, column, f"pairs * {columns}")
            by_knot = Place("table", Row.KNOT, columns, column, columns)
            places = {
                "geometry": Place("geometry", Row.PAIR, (layout.l_max + 1) ** 2),
                "table": by_knot if layout.knots else by_pair,
                "table_gradient": by_pair if self._by_pair else by_knot,
            }
            for atom in (Row.FIRST, Row.SECOND):
                places[atom] = self._place(f"sent_{path.source}", atom)
                places[f"to_{atom}"] = self._place(f"message_{path.target}", atom, filled[path.target])
            results = formulas.path(path.degrees, self._terms[path.degrees], layout.knots, phase, self._by_pair)
            parts.append(Part(width, results, places))
            filled[path.target] += width
        return ConvolutionKernel(name, phase, parts, layer)


class Program:
    """With `by_pair`, a convolution gives the gradient of each pair's weight and slope, and not of a spline's table."""

    def __init__(self, layout: Layout, terms: Terms, by_pair: bool) -> None:
        sizes = {"vector": 3, "geometry": (layout.l_max + 1) ** 2}
        places = {name: Place(name, Row.ROW, size) for name, size in sizes.items()}
        self.geometry = {
            phase: RowKernel(f"geometry_{phase}", phase, [Part(1, formulas.geometry(layout.l_max, phase), places)])
            for phase in (Phase.VALUE, Phase.ADJOINT, Phase.TANGENT)
        }
        places = {name: Place(name, Row.ROW, 1) for name in ("before", "after")}
        self.silu = {
            phase: RowKernel(f"silu_{phase}", phase, [Part(1, formulas.silu(phase), places)])
            for phase in (() if layout.knots else Phase)
        }
        by_pair = by_pair or not layout.knots
        self.layers = {layer: LayerProgram(layout, layer, terms, by_pair) for layer in dict.fromkeys(layout.layers)}

    def __iter__(self) -> Iterator[Kernel]:
        yield from (*self.geometry.values(), *self.silu.values())
        for layer in self.layers.values():
            for step in layer.steps:
                yield from chain(*step.kernels.values())
