"""How far results are from those of a reference."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from numpy.typing import ArrayLike

from gpu_check.check import Check

# Rounding alone gives 1e-5 in a float32 stress on a CPU, so float64 is the sharp test.
TOLERANCES = {"float32": 5e-4, "float64": 1e-10}


def difference(actual: ArrayLike, expected: ArrayLike) -> float:
    """The largest difference over the largest expected value. It is not finite if there is nothing to compare."""
    actual, expected = np.asarray(actual, dtype=float), np.asarray(expected, dtype=float)
    if actual.shape != expected.shape or not expected.size:
        return np.nan
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def compare_calculators(
    check: Check, actual: Calculator, expected: Calculator, structures: Sequence[Atoms], tolerance: float
) -> None:
    differences: dict[str, list[float]] = {"energies": [], "forces": [], "stress": []}
    totals = []
    for atoms in structures:
        totals.append([calculator.get_potential_energy(atoms) for calculator in (actual, expected)])
        for name, found in differences.items():
            if name != "stress" or atoms.pbc.all():
                found.append(difference(actual.get_property(name, atoms), expected.get_property(name, atoms)))
    # A single total may be near zero, so the totals share one scale.
    check.at_most("relative difference in total energies", difference(*np.transpose(totals)), tolerance)
    for name, found in differences.items():
        check.at_most(f"relative difference in {name.replace('energies', 'atomic energies')}", np.max(found), tolerance)
