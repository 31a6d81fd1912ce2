"""The neighbour search for structures that are mostly vacuum.

vesin sorts atoms into at most 100,000 boxes. In a huge cell, a whole cluster falls into a few of them, and the search
becomes quadratic. A k-d tree adapts to where the atoms are.
"""

import math

import numpy as np

from hvdtrain.geometry.graph import Pairs


def find_sparse_pairs(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, heights: np.ndarray, cutoff: float
) -> Pairs:
    """Every pair closer than `cutoff`. `cell` has three independent rows, and `heights` are those of its faces."""
    from scipy.spatial import KDTree

    fractions = positions @ np.linalg.inv(cell)
    wraps = np.floor(fractions) * pbc
    atoms, shifts = _with_images(fractions - wraps, pbc, reach=cutoff / heights)
    points = positions[atoms] + (shifts - wraps[atoms]) @ cell
    first, second = KDTree(points).query_pairs(cutoff, output_type="ndarray").T

    # An atom and another's image are found from both sides, with opposite shifts. One of the two is kept.
    direction = np.sign(shifts) @ [9, 3, 1]
    kept = (first < len(positions)) & (direction[second] >= 0)
    first, second = first[kept], second[kept]
    vectors = points[second] - points[first]
    within = np.einsum("ij,ij->i", vectors, vectors) < cutoff**2  # the tree includes the cutoff itself
    return Pairs(np.column_stack([atoms[first], atoms[second]])[within], vectors[within])


def _with_images(fractions: np.ndarray, pbc: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The atoms and then their images within `reach` of the cell, as each one's atom and its shift in cells."""
    atoms = np.arange(len(fractions))
    shifts = np.zeros((len(fractions), 3))
    for axis in np.flatnonzero(pbc):
        all_atoms, all_shifts = [atoms], [shifts]
        most = math.ceil(reach[axis])
        for shift in (*range(-most, 0), *range(1, most + 1)):
            near = np.abs(fractions[atoms, axis] + shift - 0.5) <= 0.5 + reach[axis]
            all_atoms.append(atoms[near])
            all_shifts.append(shifts[near] + shift * np.eye(3)[axis])
        atoms, shifts = np.concatenate(all_atoms), np.concatenate(all_shifts)
    return atoms, shifts
