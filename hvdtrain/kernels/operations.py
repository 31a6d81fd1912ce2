"""The operations that have generated kernels: their formulas, and where the formulas' arrays lie in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from hvdtrain.kernels import formulas
from hvdtrain.kernels.expressions import in_order
from hvdtrain.kernels.formulas import Arrays, Phase
from hvdtrain.kernels.harmonics import Term
from hvdtrain.kernels.layout import SCALAR, Degrees, LayerLayout, Layout

Terms = Mapping[Degrees, Sequence[Term]]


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


@dataclass(frozen=True)
class Kernel:
    name: str
    phase: Phase
    parts: Sequence[Part]

    @cached_property
    def arrays(self) -> list[tuple[str, Phase]]:
        """The variables that it takes, each in some phase."""
        found: dict[tuple[str, Phase], None] = {}
        for part in self.parts:
            loads = (step for step in in_order(chain(*part.results.values()), set()) if step.operation == "load")
            used = [*(step.arguments[:2] for step in loads), *((name, self.phase) for name in part.results)]
            found |= {(part.places[name].variable, phase): None for name, phase in used if name in part.places}
        return list(found)


class RowKernel(Kernel):
    """Each row of its results depends on that row alone."""


@dataclass(frozen=True)
class ConvolutionKernel(Kernel):
    """It has a part for each path of the layer."""

    layer: LayerLayout

    @cached_property
    def arrays(self) -> list[tuple[str, Phase]]:
        return list(dict.fromkeys([("geometry", Phase.VALUE), *super().arrays]))  # for the pairs' lengths


class LayerKernels(NamedTuple):
    convolution: dict[Phase, ConvolutionKernel]
    gate: dict[Phase, RowKernel]


class NetworkKernels:
    """With `by_pair`, a convolution gives the gradient of each pair's weight and slope, and not of a spline's table."""

    def __init__(self, layout: Layout, terms: Terms, by_pair: bool) -> None:
        self._layout, self._terms, self._by_pair = layout, terms, by_pair or not layout.knots
        self._geometry = Place("geometry", Row.ROW, (layout.l_max + 1) ** 2)
        places = {"vector": Place("vector", Row.ROW, 3), "geometry": self._geometry}
        self.geometry = {
            phase: RowKernel(f"geometry_{phase}", phase, [Part(1, formulas.geometry(layout.l_max, phase), places)])
            for phase in (Phase.VALUE, Phase.ADJOINT, Phase.TANGENT)
        }
        places = {name: Place(name, Row.ROW, 1) for name in ("before", "after")}
        self.silu = {
            phase: RowKernel(f"silu_{phase}", phase, [Part(1, formulas.silu(phase), places)])
            for phase in (() if layout.knots else Phase)
        }
        self.layers = {
            layer: LayerKernels(
                {phase: self._convolution(layer, phase) for phase in Phase},
                {phase: self._gate(layer, phase) for phase in Phase},
            )
            for layer in dict.fromkeys(layout.layers)
        }

    def __iter__(self) -> Iterator[Kernel]:
        yield from (*self.geometry.values(), *self.silu.values())
        for convolution, gate in self.layers.values():
            yield from (*convolution.values(), *gate.values())

    def _gate(self, layer: LayerLayout, phase: Phase) -> RowKernel:
        parts, gates = [], layer.width(SCALAR)
        for irrep in layer.targets:
            width, before = layer.width(irrep), layer.widths_before_gate[irrep]
            places = {
                "before": Place(f"mixed_{irrep}", Row.ROW, irrep.components * before, 0, before),
                "gate": Place(f"mixed_{SCALAR}", Row.ROW, layer.widths_before_gate[SCALAR], gates),
                "after": Place(f"output_{irrep}", Row.ROW, irrep.components * width, 0, width),
            }
            parts.append(Part(width, formulas.gate(irrep, phase), places))
            gates += width if irrep.degree else 0
        return RowKernel(f"gate{self._layout.number(layer)}_{phase}", phase, parts)

    def _convolution(self, layer: LayerLayout, phase: Phase) -> ConvolutionKernel:
        parts, columns, filled = [], layer.radial_width, dict.fromkeys(layer.targets, 0)
        for path in layer.paths:
            width, messages, column = layer.width(path.source), layer.message_widths[path.target], sum(filled.values())
            by_pair = Place("table", Row.PAIR, columns, column, f"pairs * {columns}")
            by_knot = Place("table", Row.KNOT, columns, column, columns)
            places = {
                "geometry": self._geometry._replace(row=Row.PAIR),
                "table": by_knot if self._layout.knots else by_pair,
                "table_gradient": by_pair if self._by_pair else by_knot,
            }
            for atom in (Row.FIRST, Row.SECOND):
                places[atom] = Place(f"sent_{path.source}", atom, path.source.components * width, 0, width)
                places[f"to_{atom}"] = Place(
                    f"message_{path.target}", atom, path.target.components * messages, filled[path.target], messages
                )
            results = formulas.path(path.degrees, self._terms[path.degrees], self._layout.knots, phase, self._by_pair)
            parts.append(Part(width, results, places))
            filled[path.target] += width
        return ConvolutionKernel(f"convolve{self._layout.number(layer)}_{phase}", phase, parts, layer)
