"""Dividing one structure among the ranks, in boxes with about equal numbers of edges."""

import itertools
import math

import numpy as np

from hvdtrain.geometry.neighbours import fractional

# The per-atom layers cost as much as this many edges, by a fit to the default model's step times.
EDGES_PER_ATOM = 6
_MOST_BINS = 2**20  # along an axis, so that a bin's number fits in 64 bits


def assign_regions(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, ranks: int) -> np.ndarray:
    """Return each atom's rank. A region is halved along its longest side until each rank has one, even an empty one."""
    fractions, heights = fractional(positions, cell, pbc, cutoff)
    costs = _estimated_edges(fractions, heights, pbc, cutoff) + EDGES_PER_ATOM
    owners = np.zeros(len(positions), int)
    pending = [(np.arange(len(positions)), 0, ranks)]
    while pending:
        atoms, first_rank, rank_count = pending.pop()
        if rank_count == 1 or not len(atoms):
            owners[atoms] = first_rank
            continue
        longest_axis = np.argmax(np.ptp(fractions[atoms], axis=0) * heights)
        atoms = atoms[np.argsort(fractions[atoms, longest_axis], kind="stable")]
        lower_ranks = rank_count // 2
        middles = np.cumsum(costs[atoms]) - costs[atoms] / 2
        cut = np.searchsorted(middles, costs[atoms].sum() * lower_ranks / rank_count)
        pending.append((atoms[:cut], first_rank, lower_ranks))
        pending.append((atoms[cut:], first_rank + lower_ranks, rank_count - lower_ranks))
    return owners


def _estimated_edges(fractions: np.ndarray, heights: np.ndarray, pbc: np.ndarray, cutoff: float) -> np.ndarray:
    """Estimate each atom's edges from the 27 bins around it, which together are as large as the cutoff's sphere."""
    per_cell = heights / (0.54 * cutoff)
    per_cell = np.where(pbc, np.clip(np.rint(per_cell), 1, _MOST_BINS), per_cell)
    periods = np.where(pbc, per_cell, _MOST_BINS).astype(np.int64)
    bins = np.floor(fractions * per_cell % periods).astype(np.int64)

    def numbers(places: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(tuple(places.T), tuple(periods), mode="wrap")

    filled, first, inverse, counts = np.unique(
        numbers(bins), return_index=True, return_inverse=True, return_counts=True
    )
    around = np.zeros(len(filled))
    for shift in itertools.product((-1, 0, 1), repeat=3):
        wanted = numbers(bins[first] + shift)
        places = np.searchsorted(filled, wanted).clip(max=len(filled) - 1)
        around += np.where(filled[places] == wanted, counts[places], 0)
    return (around[inverse] - 1) * (4 / 3 * math.pi * cutoff**3) / (27 * np.prod(heights / per_cell))
