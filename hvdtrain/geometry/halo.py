"""One rank's part of a structure that all ranks share: its own atoms, and copies of the others' within their reach."""

from typing import NamedTuple

import numpy as np
import torch

from hvdtrain.geometry.graph import Ghosts, Graph, Inputs, Pairs
from hvdtrain.geometry.neighbours import fractional
from hvdtrain.geometry.regions import assign_regions
from hvdtrain.geometry.verlet import SKIN, Structure, VerletList, approach
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.exchange import Exchange
from hvdtrain.runtime.ranks import Ranks

_SAME_PLACE = 1e-8  # Å; an atom and the periodic image of another differ by rounding error


class OwnAtoms(NamedTuple):
    positions: np.ndarray
    species: np.ndarray
    ids: np.ndarray  # whole numbers that tell atoms apart on all ranks


class Halo:
    """Any division of the atoms gives the right result, and compact regions give it quickly.

    A ghost is an atom, and not one of its images. The neighbour search finds the images, so thin cells are no special
    case. With a `skin`, the ghosts and the neighbour list serve many steps of dynamics.
    """

    def __init__(self, cutoff: float, ranks: Ranks, skin: bool = False) -> None:
        self._cutoff, self._ranks, self._skin = cutoff, ranks, SKIN * skin
        self._kept: tuple[Structure, Exchange] | None = None
        self._neighbours = VerletList(cutoff)

    def graph(
        self, own: OwnAtoms, cell: np.ndarray, pbc: np.ndarray, dtype: torch.dtype, inputs: Inputs | None = None
    ) -> Graph:
        """Collective. A FrameError is raised on all ranks."""
        exchange, owned = self._exchange(Structure.of(own.positions, cell, pbc), cell), len(own.positions)
        columns = np.column_stack(own).astype(np.float64)
        columns = np.vstack([columns, exchange.fetch(torch.from_numpy(columns)).numpy()])
        species, ids = columns[:, 3:].T.astype(np.int64)
        problem = None
        try:
            require_finite(columns, cell)
            pairs = self._neighbours.pairs(np.ascontiguousarray(columns[:, :3]), cell, pbc, torch.get_num_threads())
            near = np.flatnonzero(np.minimum(*pairs.atoms.T) < owned)
            pairs = Pairs(pairs.atoms.take(near, axis=0), pairs.vectors.take(near, axis=0))
            require_apart(pairs, ids)
        except FrameError as error:
            problem = str(error)
        if problems := list(filter(None, self._ranks.gather(problem, time_limit=True))):
            raise FrameError(problems[0])
        ghosts = Ghosts(exchange, torch.from_numpy(species[owned:]), torch.from_numpy(ids))
        return Graph.join([species[:owned]], [pairs], dtype, inputs, ghosts)

    def _exchange(self, now: Structure, cell: np.ndarray) -> Exchange:
        if self._skin and self._kept:
            is_fresh = approach(self._kept[0], now, self._cutoff) < self._skin
            if all(self._ranks.gather(is_fresh, time_limit=True)):
                return self._kept[1]
        fractions, heights = fractional(now.positions, cell, now.pbc, self._cutoff)
        reach = (self._cutoff + self._skin) * (1 + 1e-6) / heights
        boxes, lent = self._ranks.gather(_box(fractions, now.pbc), time_limit=True), []
        for rank, box in enumerate(boxes):
            near = np.arange(len(fractions) if box and rank != self._ranks.rank else 0)
            for axis, (centre, half) in enumerate(box or ()):
                offsets = fractions[near, axis] - centre
                near = near[np.abs(offsets - np.rint(offsets) * now.pbc[axis]) <= half + reach[axis]]
            lent.append(near)
        index, counts = torch.from_numpy(np.concatenate(lent)), list(map(len, lent))
        self._kept = now, Exchange(self._ranks, len(fractions), index, counts, self._ranks.all_to_all(index, counts)[1])
        return self._kept[1]


def _box(fractions: np.ndarray, pbc: np.ndarray) -> list[list[float]] | None:
    """The centre and half the width along each axis. A periodic box leaves out the widest gap, wherever that is."""
    if not len(fractions):
        return None
    sides = []
    for values, periodic in zip(np.sort(fractions, axis=0).T, pbc, strict=True):
        low, high = values[0], values[-1]
        if periodic and len(gaps := np.diff(values)) and gaps.max() > 1 - (high - low):
            low, high = values[gaps.argmax() + 1], values[gaps.argmax()] + 1
        sides.append([float(low + high) / 2, float(high - low) / 2])
    return sides


def require_finite(positions: np.ndarray, cell: np.ndarray) -> None:
    if not (np.isfinite(positions).all() and np.isfinite(cell).all()):
        raise FrameError("a position or cell vector is NaN or infinite. Try a shorter time step.")


def require_apart(pairs: Pairs, ids: np.ndarray) -> None:
    if np.einsum("ij,ij->i", pairs.vectors, pairs.vectors).min(initial=np.inf) < _SAME_PLACE**2:
        raise FrameError(f"{closest_pair(pairs, ids)}, are in the same place. Remove one, or check the cell.")


def closest_pair(pairs: Pairs, ids: np.ndarray) -> str:
    distances = np.linalg.norm(pairs.vectors, axis=1)
    first, second = sorted(ids[pairs.atoms[distances.argmin()]])
    return f"atoms {first} and {second}, {distances.min():.2g} Å apart"


def agreed_regions(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, ranks: Ranks) -> np.ndarray:
    """This rank's atoms, of a structure that all have. Rank 0 decides, since other processors may round otherwise."""
    return np.flatnonzero(ranks.broadcast(assign_regions(positions, cell, pbc, cutoff, ranks.size)) == ranks.rank)
