"""The mean of several models' results, and how far they disagree."""

from collections.abc import Sequence
from typing import Any

import numpy as np

SPREADS = ("energy_std", "forces_std")


def combine(members: Sequence[dict[str, Any]]) -> dict[str, Any]:
    stacked = {name: np.array([own[name] for own in members]) for name in members[0] if all(name in m for m in members)}
    means = {name: values.mean(0) if values.ndim > 1 else float(values.mean()) for name, values in stacked.items()}
    return means | {"energy_std": float(stacked["energy"].std()), "forces_std": force_spread(stacked["forces"])}


def force_spread(forces: np.ndarray) -> np.ndarray:
    """From (models, atoms, 3), each atom's root mean square distance between a model's force and the mean one."""
    return np.sqrt(forces.var(0).sum(1))
