"""Real spherical harmonics in e3nn's basis, and their Clebsch–Gordan coefficients."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.kernels.irreps import Degrees


def spherical_harmonics(x: Any, y: Any, z: Any, l_max: int) -> list[Any]:
    """Return the (l_max + 1)² harmonics of a unit vector, each with a mean square of 1. The polar axis is y.

    Only arithmetic is used, so the arguments can be arrays, tensors or the kernels' symbolic expressions.
    """
    one = 0 * y + 1
    harmonics = [one] * (l_max + 1) ** 2
    cosine, sine = one, 0 * y  # of m times the azimuth, with the factor sin(polar angle)^m
    for m in range(l_max + 1):
        previous: Any = 0
        legendre: Any = math.prod(range(1, 2 * m, 2))  # without that factor
        for n in range(m, l_max + 1):
            multiplicity = 2 if m else 1
            norm = math.sqrt(multiplicity * (2 * n + 1) * math.factorial(n - m) / math.factorial(n + m))
            polar = norm * legendre
            harmonics[n * n + n + m] = polar * cosine
            if m:
                harmonics[n * n + n - m] = polar * sine
            previous, legendre = legendre, ((2 * n + 1) * y * legendre - (n + m) * previous) / (n - m + 1)
        cosine, sine = cosine * z - sine * x, sine * z + cosine * x
    return harmonics


@cache
def clebsch_gordan(degrees: Degrees) -> np.ndarray:
    """Return the tensor (source, harmonic, target) that no rotation changes, with its first entry positive.

    Its scale gives products of unit-variance components unit variance. A saved NequIP does not need this, and
    runs without the seconds that importing e3nn takes.
    """
    # e3nn 0.4.4 loads its own constants on import, and a model may be being built on the meta device.
    with torch.serialization.safe_globals([slice]), torch.device("cpu"):
        from e3nn import o3

        values = o3.wigner_3j(*degrees, dtype=torch.float64).numpy().ravel() * math.sqrt(2 * degrees[2] + 1)
    # The squares are simple fractions. Rounding to them, and fixing the sign, gives every e3nn the same bits.
    sizes = np.array([math.sqrt(Fraction(value**2).limit_denominator(1_000_000)) for value in values])
    signs = np.sign(values * values[sizes > 0][0])
    return np.where(sizes > 0, signs * sizes, 0.0).reshape([2 * degree + 1 for degree in degrees])


class Term(NamedTuple):
    """One non-zero coefficient, and the components that it couples."""

    source: int
    harmonic: int
    target: int
    coefficient: float


Terms = Mapping[Degrees, Sequence[Term]]


def terms_by_degrees(coefficients: Mapping[Degrees, Tensor]) -> Terms:
    return {degrees: nonzero_terms(tensor) for degrees, tensor in coefficients.items()}


def nonzero_terms(coefficients: Tensor) -> list[Term]:
    """Return the entries of a Clebsch–Gordan tensor that are not zero."""
    values = coefficients.detach().cpu().double().numpy()
    # Coefficients from elsewhere can hold rounding noise in place of zeros.
    return [Term(i, j, k, float(values[i, j, k])) for i, j, k in np.argwhere(abs(values) > 1e-14).tolist()]
