"""Real spherical harmonics in e3nn's basis, and their Clebsch–Gordan coefficients.

They are computed here because importing e3nn takes seconds on every rank. The tests compare them with it.
"""

import math
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hvdtrain.kernels.layout import Degrees


def spherical_harmonics(x: Any, y: Any, z: Any, l_max: int) -> list[Any]:
    """The (l_max + 1)² harmonics of a unit vector, each with a mean square of 1. The polar axis is y.

    Only arithmetic is used, so the arguments can be arrays, tensors or the kernels' symbolic expressions.
    """
    one = 0 * y + 1
    harmonics = [one] * (l_max + 1) ** 2
    cosine, sine = one, 0 * y  # of m times the azimuth, with the factor sin(polar angle)^m
    for m in range(l_max + 1):
        previous: Any = 0
        legendre: Any = math.prod(range(1, 2 * m, 2))  # without that factor
        for n in range(m, l_max + 1):
            norm = math.sqrt((2 if m else 1) * (2 * n + 1) * math.factorial(n - m) / math.factorial(n + m))
            polar = norm * legendre
            harmonics[n * n + n + m] = polar * cosine
            if m:
                harmonics[n * n + n - m] = polar * sine
            previous, legendre = legendre, ((2 * n + 1) * y * legendre - (n + m) * previous) / (n - m + 1)
        cosine, sine = cosine * z - sine * x, sine * z + cosine * x
    return harmonics


@cache
def clebsch_gordan(degrees: Degrees) -> np.ndarray:
    """The tensor (source, harmonic, target) that no rotation changes, with its first entry positive.

    Its scale gives products of unit-variance components unit variance.
    """
    shape = [2 * degree + 1 for degree in degrees]
    change = np.zeros((math.prod(shape),) * 2)
    for axes in [(0, 1), (1, 2)]:  # turns of one radian about two axes come close to every rotation
        first, second, third = (_turn(degree, axes) for degree in degrees)
        turn = np.kron(np.kron(first, second), third)
        change += 2 * np.eye(len(turn)) - turn - turn.T
    invariant = np.linalg.eigh(change).eigenvectors[:, 0] * math.sqrt(shape[2])
    # The squares are simple fractions. Rounding to them gives every machine the same bits.
    sizes = np.array([math.sqrt(Fraction(value**2).limit_denominator(10_000)) for value in invariant])
    signs = np.sign(invariant * invariant[sizes > 0][0])
    return np.where(sizes > 0, signs * sizes, 0.0).reshape(shape)


@cache
def _turn(degree: int, axes: tuple[int, int]) -> np.ndarray:
    """How the harmonics of one degree mix under a rotation of one radian in the plane of `axes`."""
    rotation = np.eye(3)
    rotation[np.ix_(axes, axes)] = [[math.cos(1), -math.sin(1)], [math.sin(1), math.cos(1)]]
    points = np.random.default_rng(0).normal(size=(3, 8 * degree + 8))
    points /= np.linalg.norm(points, axis=0)
    before, after = (
        np.stack(spherical_harmonics(x, y, z, degree)[degree**2 :], axis=1) for x, y, z in (points, rotation @ points)
    )
    return np.linalg.lstsq(before, after, rcond=None)[0]


class Term(NamedTuple):
    """One non-zero coefficient, and the components that it couples."""

    source: int
    harmonic: int
    target: int
    coefficient: float


def nonzero_terms(coefficients: Tensor) -> list[Term]:
    values = coefficients.detach().cpu().double().numpy()
    # Coefficients from elsewhere can hold rounding noise in place of zeros.
    return [Term(i, j, k, float(values[i, j, k])) for i, j, k in np.argwhere(abs(values) > 1e-14).tolist()]
