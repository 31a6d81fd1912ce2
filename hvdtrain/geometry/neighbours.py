"""Neighbour lists, with a quick refusal of geometry that would give an absurd number of them."""

import math
import threading
from itertools import compress

import numpy as np
import vesin
from ase.geometry import complete_cell, minkowski_reduce

from hvdtrain.geometry.graph import Pairs
from hvdtrain.geometry.sparse_neighbours import find_sparse_pairs
from hvdtrain.runtime.errors import FrameError

MAX_EDGES = 100_000_000
MAX_IMAGES = 200_000  # periodic copies of the cell within the cutoff

_SKEWED_IMAGES = 2_000
_ATOMS_PER_THREAD = 200  # with fewer, waking a thread costs more than it saves
_FEW_ATOMS = 1_000  # even a quadratic search is quick for so few
_MOST_BOXES = 300_000
_per_thread = threading.local()


def find_pairs(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, threads: int = 1) -> Pairs:
    """Every pair of atoms closer than `cutoff`, periodic images included."""
    return Pairs(*_search(positions, cell, pbc, cutoff, "PD", threads))


def edges_and_closest_pair(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> tuple[int, float]:
    """Return a frame's number of edges and its shortest distance, which is infinite if it has no edge."""
    (distances,) = _search(positions, cell, pbc, cutoff, "d")
    return 2 * len(distances), distances.min(initial=np.inf)


def fractional(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates along three axes, wrapped if periodic, and how many Å across a difference of 1 is along each."""
    if not pbc.any():
        return positions, np.ones(3)
    _search_cell(cell, pbc, cutoff)  # for its refusals
    cell = np.where(pbc[:, None], cell, complete_cell(cell * pbc[:, None]))
    fractions = positions @ np.linalg.inv(cell)
    return np.where(pbc, fractions % 1, fractions), np.array(_heights(cell))


def cell_volume(cell: np.ndarray) -> float:
    (a, b, c), (d, e, f), (g, h, i) = cell.tolist()  # several times quicker than NumPy at this size
    return abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))


def _search(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, quantities: str, threads: int = 1
) -> list[np.ndarray]:
    """Return vesin's `quantities`: "PD" for the pairs and their vectors, or "d" for their distances."""
    cell, images = _search_cell(cell, pbc, cutoff)
    if len(positions) ** 2 * images > MAX_EDGES:
        _refuse_crowding(positions, cell, pbc, cutoff)
    if len(positions) > _FEW_ATOMS and _is_mostly_vacuum(positions, cell, pbc, cutoff):
        cell = cell if pbc.any() else np.eye(3)
        pairs = find_sparse_pairs(positions, cell, pbc, np.array(_heights(cell)), cutoff)
        return list(pairs) if quantities == "PD" else [np.linalg.norm(pairs.vectors, axis=1)]
    threads = min(threads, 1 + len(positions) // _ATOMS_PER_THREAD)
    finder = getattr(_per_thread, "finder", None)  # it keeps its buffers, so threads cannot share one
    if finder is None or (finder.cutoff, finder.n_threads) != (cutoff, threads):
        finder = vesin.NeighborList(cutoff=cutoff, full_list=False, n_threads=threads)
        _per_thread.finder = finder
    return finder.compute(positions, cell, pbc, quantities)


def _is_mostly_vacuum(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float) -> bool:
    """Whether the space to search has far more boxes of the cutoff's size than vesin would make."""
    cell = cell if pbc.any() else np.eye(3)
    extents = np.where(pbc, 1, np.ptp(positions @ np.linalg.inv(cell), axis=0)) * _heights(cell)
    return bool(np.maximum(extents / cutoff, 1).prod() > max(_MOST_BOXES, len(positions)))


def _search_cell(cell: np.ndarray, pbc: np.ndarray, cutoff: float) -> tuple[np.ndarray, float]:
    """A cell with the same periodic images, and how many of them the cutoff can reach."""
    periodic = pbc.tolist()
    if not any(periodic):
        return np.zeros((3, 3)), 1
    if not all(periodic):  # vectors along open directions mean nothing, and may be zero
        with np.errstate(invalid="ignore"):
            filled = complete_cell(cell * pbc[:, None])
        cell = np.where(pbc[:, None], cell, filled)
    if not cell_volume(cell) > 1e-9:
        raise FrameError("it is periodic, but its cell has no volume. Give it a cell, or set pbc to F F F.")
    images = _images(cell, periodic, cutoff)
    if _SKEWED_IMAGES < images < 1e15:  # a sheared cell looks thinner than its lattice is
        cell = np.asarray(minkowski_reduce(cell, pbc)[0])
        images = _images(cell, periodic, cutoff)
    if images > MAX_IMAGES:
        raise FrameError(
            f"its cell is only {min(_heights(cell)):.2g} Å thick, so the cutoff reaches {images:.1e} periodic "
            f"images, and the limit is {MAX_IMAGES:,}. Check the cell, pbc and data.units.length."
        )
    return cell, images


def _heights(cell: np.ndarray) -> list[float]:
    """Return the distance between the cell's opposite faces, along each axis."""
    volume = cell_volume(cell)
    a, b, c = cell.tolist()
    return [
        volume / math.hypot(u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0])
        for u, v in ((b, c), (c, a), (a, b))
    ]


def _images(cell: np.ndarray, periodic: list[bool], cutoff: float) -> float:
    """Return about how many periodic copies of the cell the cutoff reaches."""
    return math.prod(2 * cutoff / height + 1 for height in compress(_heights(cell), periodic))


def _refuse_crowding(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float) -> None:
    """Refuse a frame with too many edges, estimated from how many atoms share each box of about the cutoff's size."""
    cell = cell if pbc.any() else np.eye(3)
    boxes_per_cell = np.array(_heights(cell)) / cutoff
    fractions = np.linalg.solve(cell.T, positions.T).T
    boxes = np.floor(np.where(pbc, fractions % 1, fractions) * boxes_per_cell)
    occupancy = np.unique(boxes, axis=0, return_counts=True)[1].astype(float)
    edges = 4.2 * (occupancy * (occupancy - 0.9)).sum() / np.minimum(boxes_per_cell, 1)[pbc].prod()
    if edges > MAX_EDGES:
        raise FrameError(
            f"it would have about {edges:.0e} edges, and the limit is {MAX_EDGES:.0e}. Check the cell, "
            "model.cutoff and data.units.length."
        )
