"""The mean of several models' results, and how far they disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

SPREADS = ("energy_std", "forces_std")

# All models have the same wall, so they agree best where they know least. An atom's depth in the repulsive core
# therefore adds to the spread, by so much that a hundredth of the way in exceeds any useful threshold.
FORCE_SPREAD_PER_DEPTH = 100.0  # eV/Å
_ENERGY_SPREAD_PER_DEPTH = 100.0  # eV


def combine(members: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean of the results that all members give, and their spreads."""
    stacked = {}
    for name in members[0]:
        if all(name in member for member in members):
            stacked[name] = np.array([member[name] for member in members])
    means = {name: values.mean(0) if values.ndim > 1 else float(values.mean()) for name, values in stacked.items()}
    return means | {
        "energy_std": float(stacked["energy"].std() + _ENERGY_SPREAD_PER_DEPTH * core_depths(members).sum()),
        "forces_std": _atom_spreads(members),
    }


def _atom_spreads(members: Sequence[dict[str, Any]]) -> np.ndarray:
    """Return how far the members disagree on each atom's force, and more for an atom in the repulsive core."""
    forces = np.array([member["forces"] for member in members])
    return force_spread(forces) + FORCE_SPREAD_PER_DEPTH * core_depths(members)


def core_depths(members: Sequence[dict[str, Any]]) -> np.ndarray:
    """Return each atom's greatest depth in the repulsive core of any member."""
    depths = np.zeros(len(members[0]["forces"]))
    for member in members:
        depths = np.maximum(depths, member.get("core_depths", 0.0))
    return depths


def force_spread(forces: np.ndarray) -> np.ndarray:
    """Return each atom's root mean square distance of the forces (models, atoms, 3) from their mean."""
    return np.sqrt(forces.var(0).sum(1))
