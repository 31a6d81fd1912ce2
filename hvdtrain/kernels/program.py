"""The steps of a network's layers, and so all of its kernels."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from hvdtrain.kernels import formulas, small_steps
from hvdtrain.kernels.formulas import Phase
from hvdtrain.kernels.harmonics import Term
from hvdtrain.kernels.layout import SCALAR, Contraction, Coupling, Degrees, Irrep, LayerLayout, Layout
from hvdtrain.kernels.operations import (
    ConnectionKernel,
    ConvolutionKernel,
    Kernel,
    MixKernel,
    Part,
    Place,
    Row,
    RowKernel,
)
from hvdtrain.kernels.steps import RowFormula, Steps

Terms = Mapping[Degrees, Sequence[Term]]

_TERMS_PER_PART = 80  # of a contraction; compilers take far more than twice as long for twice as many


class LayerProgram:
    """input → mix_in → sent → convolution → message → mix_out → mixed → gate or contraction → output"""

    def __init__(self, layout: Layout, layer: LayerLayout, terms: Terms, by_pair: bool) -> None:
        self._layout, self._layer, self._terms, self._by_pair = layout, layer, terms, by_pair
        self._steps = steps = Steps()
        self.read = f"output_{SCALAR}"
        """The variable that goes to the readout, if any does."""
        steps.declare("input", layer.sources, layer.source_width)
        steps.declare("sent", layer.sources, layer.source_width)
        steps.declare("message", layer.targets, layer.message_widths.__getitem__)
        steps.declare("mixed", layer.targets, layer.mixed_width)
        steps.declare("output", layer.outputs, layer.width)

        steps.add_linear(MixKernel, "input", "mix_in", "sent", layer.sources)
        self._add_bias("sent", "bias_in")
        steps.add("convolve", steps.named("sent"), steps.named("message"), self._convolution)
        steps.add_linear(MixKernel, "message", "mix_out", "mixed", layer.targets)
        self._add_bias("mixed", "bias_out")
        if layer.contraction:
            self._add_contraction(layer.contraction)
        else:
            self._add_self_connection("mixed")
            self._add_gate()
        self.variables, self.steps = steps.variables, list(steps.finished(layout.number(layer)))

    def _add_bias(self, variable: str, weight: str) -> None:
        if self._layer.biases:
            scalars = f"{variable}_{SCALAR}"
            self._steps.add(weight, [], [scalars], partial(small_steps.bias, scalars, weight))

    def _add_self_connection(self, outputs: str) -> None:
        shared = self._layer.self_connection == "shared"
        kind, tables = (MixKernel, "skip") if shared else (ConnectionKernel, "self_connection")
        self._steps.add_linear(kind, "input", tables, outputs, self._layer.connected)

    def _add_gate(self) -> None:
        layer, steps, squares, gates = self._layer, self._steps, [], []
        if layer.norm:
            for name in ("squares", "mean_square"):
                steps.declare(name, [SCALAR], lambda _: sum(map(layer.width, layer.targets)))
        weights = Place("norm", Row.ROW, sum(map(layer.mixed_width, layer.targets)))
        gate_column, column, weight_column = layer.width(SCALAR), 0, 0
        for irrep in layer.targets:
            width, inputs = layer.width(irrep), {"before": (steps.place(f"mixed_{irrep}"), irrep.components)}
            if irrep.degree:
                inputs["gate"] = steps.place(f"mixed_{SCALAR}", offset=gate_column), 1
            if layer.norm:
                square = {"square": steps.place(f"squares_{SCALAR}", offset=column)}
                squares.append(RowFormula(width, formulas.squares(len(layer.targets)), dict(inputs), square))
                inputs["mean_square"] = steps.place(f"mean_square_{SCALAR}", offset=column), 1
                inputs["weight"] = weights._replace(offset=weight_column), 1
                inputs |= {"gate_weight": (weights._replace(offset=gate_column), 1)} if irrep.degree else {}
            after = {"after": steps.place(f"output_{irrep}")}
            gates.append(RowFormula(width, formulas.gate(irrep, layer.gain), inputs, after))
            gate_column += width if irrep.degree else 0
            column, weight_column = column + width, weight_column + layer.mixed_width(irrep)
        if layer.norm:
            read, written = steps.named("squares"), steps.named("mean_square")
            steps.add_rows("squares", squares)
            steps.add("total", read, written, partial(small_steps.total, read[0], written[0]), is_linear=True)
        steps.add_rows("gate", gates)

    def _add_contraction(self, own: Contraction) -> None:
        layer, steps, factors, width = self._layer, self._steps, "mixed", self._layer.widths[0]
        if own.selects:
            steps.declare(factors := "selected", layer.targets, layer.width)
            steps.add_linear(ConnectionKernel, "mixed", "select", factors, layer.targets)
        if own.density:
            factors = self._add_dilution(factors)
        steps.declare("coupled", own.outputs, layer.width)
        parts, done = [], 0
        for group in self._groups(own.couplings):
            # The first part has every array, so that it also sets those that no coupling uses.
            used = {degree for coupling in group for degree in (coupling.first, *(step[1] for step in coupling.steps))}
            outputs = [irrep for irrep in own.outputs if not done or any(c.degree == irrep.degree for c in group)]
            inputs = {
                f"x{irrep.degree}": (steps.place(f"{factors}_{irrep}"), irrep.components)
                for irrep in layer.targets
                if not done or irrep.degree in used
            }
            inputs["weight"] = Place("product", Row.ROW, len(own.couplings) * width, done * width, width), len(group)
            formula = formulas.contraction(group, self._terms, [irrep.degree for irrep in outputs])
            parts.append(
                RowFormula(width, formula, inputs, {f"y{i.degree}": steps.place(f"coupled_{i}") for i in outputs})
            )
            done += len(group)
        steps.add_rows("contract", parts)
        steps.add_linear(MixKernel, "coupled", "mix_product", "output", own.outputs)
        self._add_self_connection("output")
        if own.hidden:
            for name in ("hidden", "read"):
                steps.declare(name, [SCALAR], lambda _: own.hidden)
            steps.add_linear(MixKernel, "output", "hidden", "hidden", [SCALAR])
            self.read, before = f"read_{SCALAR}", {"before": (steps.place(f"hidden_{SCALAR}"), 1)}
            activation = RowFormula(
                own.hidden, formulas.gate(SCALAR, layer.gain), before, {"after": steps.place(self.read)}
            )
            steps.add_rows("activate", [activation])

    def _add_dilution(self, read: str) -> str:
        layer, steps, density = self._layer, self._steps, f"density_{SCALAR}"
        steps.declare("density", [SCALAR], layer.width)
        steps.declare("diluted", layer.targets, layer.width)
        steps.add("density", [], [density], partial(small_steps.density, density))

        def part(irrep: Irrep) -> RowFormula:
            inputs = {
                "before": (steps.place(f"{read}_{irrep}"), irrep.components),
                "density": (steps.place(density), 1),
            }
            return RowFormula(layer.width(irrep), formulas.diluted, inputs, {"after": steps.place(f"diluted_{irrep}")})

        steps.add_rows("dilute", list(map(part, layer.targets)))
        return "diluted"

    def _groups(self, couplings: Sequence[Coupling]) -> list[list[Coupling]]:
        groups: list[list[Coupling]] = []
        for coupling in couplings:
            steps = {(c.first, c.steps[: n + 1]) for c in (*chain(*groups[-1:]), coupling) for n in range(len(c.steps))}
            if not groups or sum(len(self._terms[own[-1]]) for _, own in steps) > _TERMS_PER_PART:
                groups.append([])
            groups[-1].append(coupling)
        return groups

    def _convolution(self, name: str, phase: Phase) -> list[Kernel]:
        layout, layer = self._layout, self._layer
        parts, columns, filled = [], layer.radial_width, dict.fromkeys(layer.targets, 0)
        for path in layer.paths:
            width, column = layer.source_width(path.source), sum(filled.values())
            by_pair = Place("table", Row.PAIR, columns, column, f"pairs * {columns}")
            by_knot = Place("table", Row.KNOT, columns, column, columns)
            places = {
                "geometry": Place("geometry", Row.PAIR, (layout.l_max + 1) ** 2),
                "table": by_knot if layout.knots else by_pair,
                "table_gradient": by_pair if self._by_pair else by_knot,
            }
            for atom in (Row.FIRST, Row.SECOND):
                places[atom] = self._steps.place(f"sent_{path.source}", atom)
                places[f"to_{atom}"] = self._steps.place(f"message_{path.target}", atom, filled[path.target])
            results = formulas.path(path.degrees, self._terms[path.degrees], layout.knots, phase, self._by_pair)
            parts.append(Part(width, results, places))
            filled[path.target] += width
        return [ConvolutionKernel(name, phase, parts, layer)]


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
