"""What each kernel computes for one channel of one atom or pair, and the derivatives of that."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from hvdtrain.kernels.expressions import Expression, Value, pull_back
from hvdtrain.kernels.harmonics import Term, spherical_harmonics
from hvdtrain.kernels.layout import Degrees, LayerLayout, Layout
from hvdtrain.kernels.operations import Phase
from hvdtrain.kernels.reference import SILU_GAIN, TANH_GAIN, envelope

# The arrays of `path`.
HARMONICS, WEIGHTS, FIRST_SENDS, SECOND_SENDS, FIRST_RECEIVES, SECOND_RECEIVES = range(6)

Arrays = Sequence[Sequence[Value]]


class Program(NamedTuple):
    """One phase of a kernel. Its arrays are those that it reads, followed by those that it writes.

    The backward phase reads the inputs and the outputs' gradients, and writes the inputs' gradients. The
    double backward phase is the backward phase of that.
    """

    shaped_like: list[int]  # for each array, an array of the forward phase
    results: Arrays  # for each array that is written

    @property
    def reads(self) -> int:
        return len(self.shaped_like) - len(self.results)

    def without_first_result(self) -> "Program":
        """A backward phase that leaves out the gradient of the first input."""
        return Program(self.shaped_like, [[], *self.results[1:]])


def _programs(formula: Callable[..., Arrays], sizes: Sequence[int]) -> list[Program]:
    """The three phases of a formula whose arguments are arrays of these sizes."""

    def loads(sizes: Sequence[int], first: int) -> list[list[Expression]]:
        return [[Expression("load", n, i) for i in range(size)] for n, size in enumerate(sizes, first)]

    read = loads(sizes, 0)
    results = formula(*read)
    programs = [Program(list(range(len(read) + len(results))), results)]
    for _ in (Phase.BACKWARD, Phase.DOUBLE_BACKWARD):
        last = programs[-1]
        weights = loads([len(array) for array in last.results], last.reads)
        gradients = pull_back(list(chain(*last.results)), list(chain(*weights)))
        results = [[gradients.get(load, 0.0) for load in array] for array in read]
        programs.append(Program(last.shaped_like + last.shaped_like[: last.reads], results))
        read = read + weights
    return programs


def expansion(layout: Layout) -> list[Program]:
    def formula(vector: Sequence[Value]) -> Arrays:
        x, y, z = vector
        square = x * x + y * y + z * z
        inverse = Expression("inverse_root", square)
        length = square * inverse
        factor = envelope(length) * Expression("below_one", length) * inverse
        step_sine, step_cosine = (Expression(name, math.pi * length) for name in ("sin", "cos"))
        sine: Value = 0.0
        cosine: Value = 1.0
        basis = []
        for _ in range(layout.radial_basis):  # adding angles is far cheaper than a sine for each order
            sine, cosine = sine * step_cosine + cosine * step_sine, cosine * step_cosine - sine * step_sine
            basis.append(sine * factor)
        return basis, spherical_harmonics(x * inverse, y * inverse, z * inverse, layout.l_max)

    return _programs(formula, [3])


def _silu(value: Value) -> Value:
    return value * Expression("sigmoid", value)


def silu() -> list[Program]:
    return _programs(lambda values: [[_silu(values[0])]], [1])


def gate(layer: LayerLayout) -> list[Program]:
    def formula(even_scalars: Sequence[Value], *others: Sequence[Value]) -> Arrays:
        scalar, *gates = (SILU_GAIN * _silu(value) for value in even_scalars)
        results = [[scalar]]
        for target, components in zip(layer.targets[1:], others, strict=True):
            if target.degree == 0:
                results.append([TANH_GAIN * Expression("tanh", *components)])
            else:
                results.append([component * gates[layer.gated.index(target)] for component in components])
        return results

    return _programs(formula, [layer.blocks_before_gate(t) * t.components for t in layer.targets])


def path(degrees: Degrees, terms: Sequence[Term]) -> list[Program]:
    """Both messages of a pair: from harmonics, weight, and the two atoms' features to what each receives."""
    sources, harmonics, targets = (2 * degree + 1 for degree in degrees)

    def message(harmonic: Sequence[Value], weight: Value, sender: Sequence[Value]) -> list[Value]:
        sums: list[Value] = [0.0] * targets
        for term in terms:
            sums[term.target] += term.coefficient * harmonic[term.harmonic] * sender[term.source]
        return [total * weight for total in sums]

    def formula(
        harmonic: Sequence[Value], weight: Sequence[Value], first: Sequence[Value], second: Sequence[Value]
    ) -> Arrays:
        return message(harmonic, weight[0], second), message(harmonic, (-1) ** degrees[1] * weight[0], first)

    return _programs(formula, [harmonics, 1, sources, sources])
