"""Deriving all four phases of a formula, which is written for the values alone.

A formula is a Python function for one channel of one atom or pair. Each argument is a list of symbolic values, such as
the three components of a vector, and it returns such lists by name:

    def square(before):
        return {"after": [x * x for x in before]}
"""

from collections.abc import Callable, Collection, Mapping
from itertools import chain

from hvdtrain.kernels.expressions import Expression, Value, pull_back, push_forward
from hvdtrain.kernels.phases import Phase

Values = dict[str, list[Value]]
Formula = Callable[..., Values]


def load(name: str, phase: Phase, position: int = 0) -> Expression:
    """Return the expression that reads one position of a formula's argument or result from memory."""
    return Expression("load", name, phase, position)


def flattened(values: Values) -> list[Value]:
    return list(chain.from_iterable(values.values()))


def derive(formula: Formula, sizes: Mapping[str, int], phase: Phase, weights: Collection[str] = ()) -> Values:
    """Return one phase of the formula's results or, if the phase runs backward, of its arguments.

    `sizes` gives the length of each argument. The arguments that are named in `weights` do not change as atoms move,
    and only their adjoint tangent is returned.
    """
    arguments = _loads(sizes, Phase.VALUE)
    results = formula(**arguments)
    result_sizes = {name: len(values) for name, values in results.items()}
    adjoints = flattened(_loads(result_sizes, Phase.ADJOINT))

    derived = results
    if not phase.runs_forward:
        gradients = pull_back(flattened(results), adjoints)
        derived = {}
        for name, values in arguments.items():
            derived[name] = [gradients.get(value, 0.0) for value in values]
    if phase in (Phase.VALUE, Phase.ADJOINT):
        return {name: values for name, values in derived.items() if name not in weights}

    # The last two phases are the rates of change of the first two.
    tangents = _loads(sizes, Phase.TANGENT)
    for name in weights:
        tangents[name] = [0.0] * sizes[name]
    rates = dict(zip(flattened(arguments), flattened(tangents), strict=True))
    rates.update(zip(adjoints, flattened(_loads(result_sizes, Phase.ADJOINT_TANGENT)), strict=True))
    return {name: push_forward(values, rates) for name, values in derived.items()}


def _loads(sizes: Mapping[str, int], phase: Phase) -> Values:
    loads: Values = {}
    for name, size in sizes.items():
        loads[name] = [load(name, phase, position) for position in range(size)]
    return loads
