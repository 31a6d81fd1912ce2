"""The cubic B-spline from which a convolution can read its radial weights.

With `knots` intervals up to the cutoff, its table has `knots + 4` rows of control points, the last four of them zero.
A pair in interval number `knot` reads the four rows from that one on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdtrain.kernels.expressions import Value, push_forward
from hvdtrain.kernels.formulas import load
from hvdtrain.kernels.phases import Phase


class RowFactors(NamedTuple):
    """What a pair multiplies its rows of the table by, to get its radial weight and that weight's slope."""

    values: Sequence[Value]
    slopes: Sequence[Value]


def spline_basis(t: Any) -> list[Any]:
    """Return the four B-splines that are not zero in an interval, at the fraction `t` (a tensor or an expression)."""
    rest = 1 - t
    return [
        rest * rest * rest / 6,
        2 / 3 + t * t * (t / 2 - 1),
        2 / 3 + rest * rest * (rest / 2 - 1),
        t * t * t / 6,
    ]


def spline_factors(knots: int) -> RowFactors:
    """Return the factors of a pair's four rows, as expressions of its length and its `knot`."""
    length = load("geometry", Phase.VALUE)
    values = spline_basis(length * knots - load("knot", Phase.VALUE))
    return RowFactors(values, push_forward(values, {length: 1.0}))
