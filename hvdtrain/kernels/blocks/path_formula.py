"""The formula of one path of the convolution, for one pair and one channel."""

from collections.abc import Sequence
from functools import partial

from hvdtrain.kernels.expressions import Value, in_order, substitute
from hvdtrain.kernels.formulas import Values, derive, flattened, load
from hvdtrain.kernels.harmonics import Term
from hvdtrain.kernels.irreps import Path
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.spline import RowFactors, spline_factors

# Without a spline, a pair's two rows of the table are its weight and its slope themselves.
_BY_PAIR = RowFactors(values=[1.0, 0.0], slopes=[0.0, 1.0])


class PathFormula:
    """The messages `to_first` and `to_second`, from the atoms' features `first` and `second`.

    It is written and differentiated for a given `weight` and `harmonic`. Those are then replaced by what a kernel
    really reads: rows of the `table`, and the pair's `geometry`, which is its length and then its harmonics.

    With `gradient_by_pair`, the `table_gradient` is that of the pair's weight and slope, even with a spline.
    """

    def __init__(self, path: Path, terms: Sequence[Term], knots: int | None, gradient_by_pair: bool) -> None:
        self._path = path
        self._terms = terms
        self._factors = spline_factors(knots) if knots else _BY_PAIR
        self._gradient_factors = _BY_PAIR if gradient_by_pair else self._factors
        self._harmonic_count = 2 * path.harmonic + 1
        self._first_harmonic = path.harmonic**2  # its position in the geometry
        self._length_tangent = load("geometry", Phase.TANGENT)

    def derive(self, phase: Phase) -> Values:
        """Return one phase. The weight can multiply the sender's features or the message, and the cheaper is taken."""
        candidates = [self._derive(phase, weigh_first) for weigh_first in (True, False)]
        return min(candidates, key=_multiplications)

    def _messages(
        self, weigh_first: bool, harmonic: list[Value], weight: list[Value], first: list[Value], second: list[Value]
    ) -> Values:
        matrix: dict[tuple[int, int], Value] = {}  # the same for all channels and for both messages
        for term in self._terms:
            size = abs(term.coefficient) * harmonic[term.harmonic]  # terms that differ only in sign share this
            entry = term.target, term.source
            matrix[entry] = matrix.get(entry, 0.0) + (size if term.coefficient > 0 else -size)

        def message(radial: Value, sender: Sequence[Value]) -> list[Value]:
            if weigh_first:
                sender = [radial * component for component in sender]
            sums: list[Value] = [0.0] * self._path.target.components
            for (target, source), factor in matrix.items():
                sums[target] += factor * sender[source]
            return sums if weigh_first else [radial * total for total in sums]

        sign = (-1) ** self._path.harmonic
        return {"to_first": message(weight[0], second), "to_second": message(sign * weight[0], first)}

    def _derive(self, phase: Phase, weigh_first: bool) -> Values:
        formula = partial(self._messages, weigh_first)
        components = self._path.source.components
        sizes = {"harmonic": self._harmonic_count, "weight": 1, "first": components, "second": components}
        results = derive(formula, sizes, phase)
        if phase is Phase.ADJOINT:
            (weight_adjoint,) = results.pop("weight")
            results["geometry"] = self._geometry_adjoint(weight_adjoint, results.pop("harmonic"))
        elif phase is Phase.ADJOINT_TANGENT:
            (weight_gradient,) = results.pop("weight")
            (weight_adjoint,) = derive(formula, sizes, Phase.ADJOINT)["weight"]
            results["table_gradient"] = self._table_gradient(weight_gradient, weight_adjoint)
            del results["harmonic"]

        replacements = self._replacements()
        for name, values in results.items():
            results[name] = [substitute(value, replacements) for value in values]
        return results

    def _geometry_adjoint(self, weight_adjoint: Value, harmonic_adjoints: list[Value]) -> list[Value]:
        """Return the adjoints of the length and of every harmonic up to this path's."""
        length_adjoint = weight_adjoint * _from_table(self._factors.slopes)
        if self._path.harmonic == 0:
            return [length_adjoint]
        lower_degrees = [0.0] * (self._first_harmonic - 1)
        return [length_adjoint, *lower_degrees, *harmonic_adjoints]

    def _table_gradient(self, weight_gradient: Value, weight_adjoint: Value) -> list[Value]:
        """Return each row's gradient. A row enters the loss through the weight and, in the forces, its slope."""
        return [
            value * weight_gradient + (self._length_tangent * slope) * weight_adjoint
            for value, slope in zip(*self._gradient_factors, strict=True)
        ]

    def _replacements(self) -> dict[Value, Value]:
        """Return what stands for the `weight` and the `harmonic` in a kernel."""
        rates = [self._length_tangent * slope for slope in self._factors.slopes]
        replacements: dict[Value, Value] = {
            load("weight", Phase.VALUE): _from_table(self._factors.values),
            load("weight", Phase.TANGENT): _from_table(rates),
        }
        if self._path.harmonic == 0:  # this one is always 1, and the geometry has the length in its place
            return replacements | {load("harmonic", Phase.VALUE): 1.0, load("harmonic", Phase.TANGENT): 0.0}
        for phase in (Phase.VALUE, Phase.TANGENT):
            for number in range(self._harmonic_count):
                replacements[load("harmonic", phase, number)] = load("geometry", phase, self._first_harmonic + number)
        return replacements


def _from_table(factors: Sequence[Value]) -> Value:
    return sum((factor * load("table", Phase.VALUE, row) for row, factor in enumerate(factors)), 0.0)


def _multiplications(results: Values) -> int:
    return [expression.operation for expression in in_order(flattened(results))].count("multiply")
