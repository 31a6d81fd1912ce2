"""What each kernel computes for one channel of one atom or pair. Only values are written; the rest is derived."""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import StrEnum, auto
from itertools import chain

from hvdtrain.kernels.expressions import Expression, Value, in_order, pull_back, push_forward, substitute
from hvdtrain.kernels.harmonics import Term, spherical_harmonics
from hvdtrain.kernels.layout import NORM_EPSILON, TANH_GAIN, Coupling, Degrees, Irrep
from hvdtrain.kernels.reference import spline_basis

Arrays = dict[str, list[Value]]
Formula = Callable[..., Arrays]


class Phase(StrEnum):
    """The four passes of training on forces, in order. Each is named for what it gives every array."""

    VALUE = auto()
    ADJOINT = auto()  # the energy's derivative with respect to it, which ends in the forces
    TANGENT = auto()  # its rate of change as the atoms move along the loss's derivative with respect to the forces
    ADJOINT_TANGENT = auto()  # the adjoint's rate of change, which is the loss's derivative with respect to it

    def __init__(self, name: str) -> None:
        self.runs_forward = name in ("value", "tangent")


def load(name: str, phase: Phase, position: int = 0) -> Expression:
    return Expression("load", name, phase, position)


def derive(formula: Formula, sizes: Mapping[str, int], phase: Phase, weights: Collection[str] = ()) -> Arrays:
    """That phase of the formula's outputs or, if it runs backward, of its inputs, whose `sizes` are given by name.

    Inputs that are `weights` do not change as atoms move, and only their adjoint tangent is wanted.
    """

    def loads(arrays: Mapping[str, int], phase: Phase) -> Arrays:
        return {name: [load(name, phase, position) for position in range(size)] for name, size in arrays.items()}

    def flat(arrays: Arrays) -> list[Value]:
        return list(chain(*arrays.values()))

    inputs = loads(sizes, Phase.VALUE)
    results = formula(**inputs)
    output_sizes = {name: len(array) for name, array in results.items()}
    adjoints = flat(loads(output_sizes, Phase.ADJOINT))
    if not phase.runs_forward:
        gradients = pull_back(flat(results), adjoints)
        results = {name: [gradients.get(value, 0.0) for value in array] for name, array in inputs.items()}
    if phase in (Phase.VALUE, Phase.ADJOINT):
        return {name: array for name, array in results.items() if name not in weights}
    still: Arrays = {name: [0.0] * size for name, size in sizes.items() if name in weights}
    rates = flat(loads(sizes, Phase.TANGENT) | still) + flat(loads(output_sizes, Phase.ADJOINT_TANGENT))
    tangents = dict(zip(flat(inputs) + adjoints, rates, strict=True))
    return {name: push_forward(array, tangents) for name, array in results.items()}


def geometry(l_max: int, phase: Phase) -> Arrays:
    """A pair's harmonics, with its length in place of the first, which is always 1."""

    def formula(vector: Sequence[Value]) -> Arrays:
        x, y, z = vector
        square = x * x + y * y + z * z
        inverse = Expression("inverse_root", square)
        return {"geometry": [square * inverse, *spherical_harmonics(x * inverse, y * inverse, z * inverse, l_max)[1:]]}

    return derive(formula, {"vector": 3}, phase)


def _silu(value: Value) -> Value:
    return value * Expression("sigmoid", value)


def silu(phase: Phase) -> Arrays:
    return derive(lambda before: {"after": [_silu(before[0])]}, {"before": 1}, phase)


def gate(irrep: Irrep, gain: float) -> Formula:
    """With a `mean_square`, its inputs are first normalised and multiplied by their weights."""

    def formula(
        before: Sequence[Value],
        gate: Sequence[Value] = (),
        mean_square: Sequence[Value] = (),
        weight: Sequence[Value] = (),
        gate_weight: Sequence[Value] = (),
    ) -> Arrays:
        if mean_square:
            inverse = Expression("inverse_root", mean_square[0] + NORM_EPSILON)
            before = [x * (inverse * weight[0]) for x in before]
            gate = [x * (inverse * gate_weight[0]) for x in gate]
        if irrep.degree:
            return {"after": [x * (gain * _silu(gate[0])) for x in before]}
        return {"after": [TANH_GAIN * Expression("tanh", before[0]) if irrep.odd else gain * _silu(before[0])]}

    return formula


def squares(irreps: int) -> Formula:
    """One channel's share of the mean square that an RMS norm divides by."""

    def formula(before: Sequence[Value], gate: Sequence[Value] = ()) -> Arrays:
        total = sum((x * x for x in before), 0.0) / len(before) ** 2 + sum((x * x for x in gate), 0.0)
        return {"square": [total / irreps]}

    return formula


def diluted(before: Sequence[Value], density: Sequence[Value]) -> Arrays:
    root = Expression("inverse_root", density[0] + 1)
    return {"after": [x * (root * root) for x in before]}


def contraction(
    couplings: Sequence[Coupling], terms: Mapping[Degrees, Sequence[Term]], outputs: Sequence[int]
) -> Formula:
    """From `x0`, `x1` and so on to `y0`, `y1` and so on, for the degrees in `outputs`."""

    def formula(weight: Sequence[Value], **features: Sequence[Value]) -> Arrays:
        results: Arrays = {f"y{degree}": [0.0] * (2 * degree + 1) for degree in outputs}
        for factor, coupling in zip(weight, couplings, strict=True):
            values = features[f"x{coupling.first}"]
            for number, step in enumerate(coupling.steps):
                values = _coupled(values, features[f"x{step[1]}"], terms[step], step, not number and step[0] == step[1])
            name = f"y{coupling.degree}"
            results[name] = [total + factor * value for total, value in zip(results[name], values, strict=True)]
        return results

    return formula


def _coupled(
    left: Sequence[Value], right: Sequence[Value], terms: Sequence[Term], step: Degrees, same: bool
) -> list[Value]:
    merged: dict[tuple[int, int, int], float] = {}
    for i, j, k, coefficient in terms:
        place = (k, min(i, j), max(i, j)) if same else (k, i, j)
        merged[place] = merged.get(place, 0.0) + coefficient
    sums: list[Value] = [0.0] * (2 * step[2] + 1)
    for (k, i, j), coefficient in merged.items():
        sums[k] += coefficient * (left[i] * right[j])
    return sums


def path(degrees: Degrees, terms: Sequence[Term], knots: int | None, phase: Phase, by_pair: bool) -> Arrays:
    """Both messages of a pair, from its geometry, some rows of the table, and the two atoms' features.

    The geometry's adjoint has a place for every harmonic up to this path's. With `by_pair`, the table's gradient is
    that of the pair's own weight and slope, even if they come from a spline.
    """
    offset, count = degrees[1] ** 2, 2 * degrees[1] + 1
    speed = load("geometry", Phase.TANGENT)
    own_rows: tuple[Sequence[Value], Sequence[Value]] = [1.0, 0.0], [0.0, 1.0]
    values, slopes = spline_factors(knots) if knots else own_rows

    def from_table(factors: Sequence[Value]) -> Value:
        return sum((factor * load("table", Phase.VALUE, row) for row, factor in enumerate(factors)), 0.0)

    replacements: dict[Value, Value] = {
        load("weight", Phase.VALUE): from_table(values),
        load("weight", Phase.TANGENT): from_table([speed * slope for slope in slopes]),
    }
    for kind, constant in ((Phase.VALUE, 1.0), (Phase.TANGENT, 0.0)):
        for j in range(count):
            replacements[load("harmonic", kind, j)] = load("geometry", kind, offset + j) if offset else constant

    def program(weigh_first: bool) -> Arrays:
        formula, sources = _messages(degrees, terms, weigh_first), 2 * degrees[0] + 1
        sizes = {"harmonic": count, "weight": 1, "first": sources, "second": sources}
        results = derive(formula, sizes, phase)
        if phase is Phase.ADJOINT:
            (weight,), harmonics = results.pop("weight"), results.pop("harmonic")
            results["geometry"] = [weight * from_table(slopes), *([0.0] * (offset - 1) + harmonics if offset else [])]
        elif phase is Phase.ADJOINT_TANGENT:
            (rate,), (adjoint,) = results.pop("weight"), derive(formula, sizes, Phase.ADJOINT)["weight"]
            rows = zip(*(own_rows if by_pair else (values, slopes)), strict=True)
            results["table_gradient"] = [value * rate + (speed * slope) * adjoint for value, slope in rows]
            del results["harmonic"]
        return {name: [substitute(value, replacements) for value in array] for name, array in results.items()}

    return min(map(program, (True, False)), key=_products)


def _products(arrays: Arrays) -> int:
    return sum(step.operation == "multiply" for step in in_order(chain(*arrays.values()), set()))


def spline_factors(knots: int) -> tuple[Sequence[Value], Sequence[Value]]:
    """What four rows of the table, from row `knot` on, are multiplied by for the weight and for its slope."""
    length = load("geometry", Phase.VALUE)
    values = spline_basis(length * knots - load("knot", Phase.VALUE))
    return values, push_forward(values, {length: 1.0})


def _messages(degrees: Degrees, terms: Sequence[Term], weigh_first: bool) -> Formula:
    """The weight can multiply the sender's features or the message, and either may be cheaper."""

    def formula(harmonic: list[Value], weight: list[Value], first: list[Value], second: list[Value]) -> Arrays:
        coupling: dict[tuple[int, int], Value] = {}  # the same for all channels and for both messages
        for term in terms:
            part, place = abs(term.coefficient) * harmonic[term.harmonic], (term.target, term.source)
            coupling[place] = coupling.get(place, 0.0) + (part if term.coefficient > 0 else -part)

        def message(weight: Value, sender: Sequence[Value]) -> list[Value]:
            sums: list[Value] = [0.0] * (2 * degrees[2] + 1)
            for (target, source), factor in coupling.items():
                sums[target] += factor * (weight * sender[source] if weigh_first else sender[source])
            return sums if weigh_first else [weight * total for total in sums]

        return {"to_first": message(weight[0], second), "to_second": message((-1) ** degrees[1] * weight[0], first)}

    return formula
