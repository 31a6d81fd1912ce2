"""A neighbour list with a skin, which serves many steps of molecular dynamics."""

import math
from typing import NamedTuple

import numpy as np
from ase.geometry import complete_cell

from hvdtrain.geometry.graph import Pairs
from hvdtrain.geometry.neighbours import cell_volume, find_pairs
from hvdtrain.runtime.errors import FrameError

SKIN = 0.8  # Å


class Structure(NamedTuple):
    """A copy of the geometry at one step, to measure later motion against."""

    positions: np.ndarray
    lattice: np.ndarray  # the cell, with rows of zero along open directions
    pbc: np.ndarray

    @classmethod
    def of(cls, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> "Structure":
        return cls(positions.copy(), cell * pbc[:, None], pbc.copy())


class _Motion(NamedTuple):
    """The motion from one structure to another: the cell deforms and takes the atoms along, and then they move."""

    deformation: np.ndarray | None
    displacements: np.ndarray  # without the jumps of atoms that were wrapped into the cell
    approach: float  # no pair from beyond the skin has come further than this into it


class VerletList:
    """A neighbour list that gives the pairs of `find_pairs` in another order. Species may change between steps."""

    def __init__(self, cutoff: float) -> None:
        self._cutoff = cutoff
        self._last: Structure | None = None
        self._kept: tuple[Structure, Pairs] | None = None

    def pairs(self, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, threads: int = 1) -> Pairs:
        """Return the pairs within the cutoff, from the kept list if the atoms have not moved too far for it."""
        structure = Structure.of(positions, cell, pbc)
        previous = self._last
        self._last = structure
        if self._kept:
            searched, kept_pairs = self._kept
            motion = _motion(searched, structure, self._cutoff)
            if motion and motion.approach < SKIN:
                return self._within_cutoff(_moved(kept_pairs, motion))
        self._kept = None
        # A skin makes the search dearer, which pays only if the next steps are short too.
        if previous and approach(previous, structure, self._cutoff) < SKIN / 3:
            try:
                kept_pairs = find_pairs(positions, cell, pbc, self._cutoff + SKIN, threads)
                self._kept = structure, kept_pairs
                return self._within_cutoff(kept_pairs)
            except FrameError:
                pass  # the limits apply to the cutoff itself, so the search below decides
        return find_pairs(positions, cell, pbc, self._cutoff, threads)

    def _within_cutoff(self, pairs: Pairs) -> Pairs:
        near = np.flatnonzero(_squares(pairs.vectors) < self._cutoff**2)
        return Pairs(pairs.atoms.take(near, axis=0), pairs.vectors.take(near, axis=0))  # quicker than indexing


def approach(old: Structure, new: Structure, cutoff: float) -> float:
    """How far any pair from beyond the skin may have come into it."""
    motion = _motion(old, new, cutoff)
    return math.inf if motion is None else float(motion.approach)


def _motion(old: Structure, new: Structure, cutoff: float) -> _Motion | None:
    """Return the motion between two structures, or None if they cannot be compared."""
    if old.positions.shape != new.positions.shape or old.pbc.tolist() != new.pbc.tolist():
        return None
    deformation = None
    shrinkage = 0.0
    displacements = new.positions - old.positions
    if new.pbc.any():
        before, after = _completed(old), _completed(new)
        if not (cell_volume(before) > 1e-9 and cell_volume(after) > 1e-9):
            return None
        if (before != after).any():
            deformation = np.linalg.solve(before, after)
            shrinkage = (cutoff + SKIN) * (1 - np.linalg.svd(deformation, compute_uv=False)[-1])
            displacements = new.positions - old.positions @ deformation
        displacements -= np.rint(displacements @ np.linalg.inv(after)) @ new.lattice
    longest_move = _squares(displacements).max(initial=0) ** 0.5
    return _Motion(deformation, displacements, shrinkage + 2 * longest_move)


def _completed(structure: Structure) -> np.ndarray:
    """Return the lattice with unit vectors along its open directions, unless a periodic vector is zero."""
    if structure.pbc.all() or not structure.lattice[structure.pbc].any(axis=1).all():
        return structure.lattice
    with np.errstate(invalid="ignore"):
        return complete_cell(structure.lattice)


def _moved(pairs: Pairs, motion: _Motion) -> Pairs:
    """Return the same pairs, with their vectors after the motion."""
    vectors = motion.displacements.take(pairs.atoms[:, 1], axis=0)
    vectors -= motion.displacements.take(pairs.atoms[:, 0], axis=0)
    vectors += pairs.vectors if motion.deformation is None else pairs.vectors @ motion.deformation
    return Pairs(pairs.atoms, vectors)


def _squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)
