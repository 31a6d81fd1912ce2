"""A basis of the products that MACE's symmetric contraction can form from an atom's features."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.layout import Coupling, Degrees


@cache
def independent_couplings(l_max: int, correlation: int, degree: int) -> tuple[Coupling, ...]:
    """Of up to `correlation` factors, with the parity of the harmonics. Their order is part of the model format.

    The factors are the same features, so most orders of coupling them give nothing new. Leaving those out makes the
    kernels several times shorter.
    """
    random, kept = np.random.RandomState(0), []
    features = [torch.from_numpy(random.normal(size=(1, 2 * n + 1, 32))) for n in range(l_max + 1)]
    for count in range(1, correlation + 1):
        for factors in combinations_with_replacement(range(l_max + 1), count):
            candidates = list(_chains(Coupling(factors[0], ()), factors[1:], degree)) * (
                (sum(factors) + degree + 1) % 2
            )
            tensors = {step: torch.from_numpy(clebsch_gordan(step)) for own in candidates for step in own.steps}
            rows: list[np.ndarray] = []
            for candidate, values in zip(candidates, couple(candidates, tensors, features), strict=True):
                if np.linalg.matrix_rank([*rows, row := values.numpy().ravel()], tol=1e-8) > len(rows):
                    rows.append(row)
                    kept.append(candidate)
    return tuple(kept)


def _chains(start: Coupling, factors: Sequence[int], degree: int) -> Iterator[Coupling]:
    if not factors:
        yield from [start] * (start.degree == degree)
        return
    for result in range(abs(start.degree - factors[0]), start.degree + factors[0] + 1):
        step = (start.degree, factors[0], result)
        yield from _chains(Coupling(start.first, (*start.steps, step)), factors[1:], degree)


def couple(
    couplings: Sequence[Coupling], coefficients: Mapping[Degrees, Tensor], features: Sequence[Tensor]
) -> list[Tensor]:
    """In plain torch. `features` are by degree, and like the results they are (atoms, components, channels)."""
    known = {Coupling(degree, ()): block for degree, block in enumerate(features)}
    for first, steps in couplings:
        for count, step in enumerate(steps, 1):
            if (coupling := Coupling(first, steps[:count])) not in known:
                left, right = known[Coupling(first, steps[: count - 1])], features[step[1]]
                outer = (left[:, :, None] * right[:, None]).flatten(1, 2)
                known[coupling] = coefficients[step].to(left.dtype).flatten(0, 1).T @ outer
    return [known[coupling] for coupling in couplings]
