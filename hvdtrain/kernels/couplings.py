"""A basis of the products that MACE's symmetric contraction can form from an atom's features."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.irreps import Coupling, Degrees


@cache
def independent_couplings(l_max: int, correlation: int, degree: int) -> tuple[Coupling, ...]:
    """Return a basis of the couplings of up to `correlation` factors that give the harmonics' irrep of `degree`.

    The factors are the same features, so most orders of coupling them give nothing new. Leaving those out makes the
    kernels several times shorter. The order of the basis is part of the model format.
    """
    random = np.random.RandomState(0)
    features = [torch.from_numpy(random.normal(size=(1, 2 * n + 1, 32))) for n in range(l_max + 1)]
    basis = []
    for count in range(1, correlation + 1):
        for factors in combinations_with_replacement(range(l_max + 1), count):
            if sum(factors) % 2 == degree % 2:  # the others have the wrong parity
                candidates = list(_chains(Coupling(factors[0], ()), factors[1:], degree))
                basis += _independent(candidates, features)
    return tuple(basis)


def _independent(candidates: Sequence[Coupling], features: Sequence[Tensor]) -> list[Coupling]:
    """Return the candidates whose values on random `features` are no combination of earlier ones'."""
    coefficients: dict[Degrees, Tensor] = {}
    for candidate in candidates:
        coefficients |= {degrees: torch.from_numpy(clebsch_gordan(degrees)) for degrees in candidate.steps}
    independent = []
    rows: list[np.ndarray] = []
    for candidate, values in zip(candidates, couple(candidates, coefficients, features), strict=True):
        row = values.numpy().ravel()
        if np.linalg.matrix_rank([*rows, row], tol=1e-8) > len(rows):
            rows.append(row)
            independent.append(candidate)
    return independent


def _chains(start: Coupling, factors: Sequence[int], degree: int) -> Iterator[Coupling]:
    """Yield every way to go on from `start`, through factors of the given degrees, to a result of `degree`."""
    if not factors:
        if start.degree == degree:
            yield start
        return
    for result in range(abs(start.degree - factors[0]), start.degree + factors[0] + 1):
        degrees = (start.degree, factors[0], result)
        yield from _chains(Coupling(start.first, (*start.steps, degrees)), factors[1:], degree)


def couple(
    couplings: Sequence[Coupling], coefficients: Mapping[Degrees, Tensor], features: Sequence[Tensor]
) -> list[Tensor]:
    """Return the values of the couplings, in plain torch. A beginning that several share is computed once.

    `features` are by degree, and like the results they are (atoms, components, channels).
    """
    computed = {Coupling(degree, ()): values for degree, values in enumerate(features)}
    for coupling in couplings:
        values = features[coupling.first]
        for beginning in coupling.beginnings():
            if beginning not in computed:
                degrees = beginning.steps[-1]
                outer = (values[:, :, None] * features[degrees[1]][:, None]).flatten(1, 2)
                computed[beginning] = coefficients[degrees].to(values.dtype).flatten(0, 1).T @ outer
            values = computed[beginning]
    return [computed[coupling] for coupling in couplings]
