"""Neighbour lists."""

import numpy as np
import vesin

from hvdtrain.graph import Pairs


def find_pairs(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float) -> Pairs:
    """Every pair of atoms closer than `cutoff`, periodic images included."""
    finder = vesin.NeighborList(cutoff=cutoff, full_list=False, n_threads=1)
    atoms, vectors = finder.compute(positions, cell, pbc, "PD")
    return Pairs(atoms.astype(np.int64), vectors)
