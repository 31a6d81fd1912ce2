"""One rank's part of a structure that all ranks share: its own atoms, and copies of the others' within their reach."""

from typing import Any, NamedTuple

import numpy as np
import torch

from hvdtrain.geometry.graph import Ghosts, Graph, Inputs, Pairs
from hvdtrain.geometry.neighbours import fractional
from hvdtrain.geometry.regions import assign_regions
from hvdtrain.geometry.verlet import SKIN, Structure, VerletList, approach
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.exchange import Exchange, RankExchange
from hvdtrain.runtime.ranks import Ranks

_SAME_PLACE = 1e-8  # Å; an atom and the periodic image of another differ by rounding error


class OwnAtoms(NamedTuple):
    """The atoms of a split structure that belong to this rank."""

    positions: np.ndarray
    species: np.ndarray
    ids: np.ndarray  # whole numbers that tell atoms apart on all ranks


class Halo:
    """Builds the graph of this rank's atoms and of their ghosts, which are the other ranks' atoms within reach.

    Any division of the atoms gives the right result, and compact regions give it quickly. A ghost is an atom, and not
    one of its images. The neighbour search finds the images, so thin cells are no special case. With a `skin`, the
    ghosts and the neighbour list serve many steps of dynamics.
    """

    def __init__(self, cutoff: float, ranks: Ranks, skin: bool = False) -> None:
        self._cutoff = cutoff
        self._ranks = ranks
        self._skin = SKIN if skin else 0.0
        self._kept: tuple[Structure, Exchange] | None = None
        self._neighbours = VerletList(cutoff)

    def graph(
        self, atoms: OwnAtoms, cell: np.ndarray, pbc: np.ndarray, dtype: torch.dtype, inputs: Inputs | None = None
    ) -> Graph:
        """Return this rank's graph. Every rank must call this, and a FrameError is raised on all of them."""
        exchange = self._exchange(Structure.of(atoms.positions, cell, pbc), cell)
        owned = len(atoms.positions)
        # Positions, species and ids travel as the columns of one array, which needs only one exchange.
        columns = np.column_stack(atoms).astype(np.float64)
        columns = np.vstack([columns, exchange.fetch(torch.from_numpy(columns)).numpy()])
        species, ids = columns[:, 3:].T.astype(np.int64)
        problem = None
        try:
            require_finite(columns, cell)
            pairs = self._neighbours.pairs(np.ascontiguousarray(columns[:, :3]), cell, pbc, torch.get_num_threads())
            with_owned_atom = np.flatnonzero(np.minimum(*pairs.atoms.T) < owned)
            pairs = Pairs(pairs.atoms.take(with_owned_atom, axis=0), pairs.vectors.take(with_owned_atom, axis=0))
            require_apart(pairs, ids)
        except FrameError as error:
            problem = str(error)
        reports: list[Any] = self._ranks.gather([problem, owned], time_limit=True)
        for message, _ in reports:
            if message:
                raise FrameError(message)
        frame_size = sum(count for _, count in reports)
        ghosts = Ghosts(exchange, torch.from_numpy(species[owned:]), frame_size, torch.from_numpy(ids))
        return Graph.join([species[:owned]], [pairs], dtype, inputs, ghosts)

    def _exchange(self, structure: Structure, cell: np.ndarray) -> Exchange:
        """Return the plan of who lends which atoms to whom. The last one serves until some rank uses up the skin."""
        if self._skin and self._kept:
            earlier, exchange = self._kept
            is_fresh = approach(earlier, structure, self._cutoff) < self._skin
            if all(self._ranks.gather(is_fresh, time_limit=True)):
                return exchange
        fractions, heights = fractional(structure.positions, cell, structure.pbc, self._cutoff)
        reach = (self._cutoff + self._skin) * (1 + 1e-6) / heights
        boxes = self._ranks.gather(_box(fractions, structure.pbc), time_limit=True)
        lent = []
        for rank, box in enumerate(boxes):
            if box is None or rank == self._ranks.rank:
                lent.append(np.arange(0))
            else:
                lent.append(_atoms_near(box, fractions, structure.pbc, reach))
        index = torch.from_numpy(np.concatenate(lent))
        lent_counts = [len(atoms) for atoms in lent]
        one_each = [1] * self._ranks.size
        borrowed_counts = self._ranks.all_to_all(torch.tensor(lent_counts, device="cpu"), one_each, one_each).tolist()
        exchange = RankExchange(len(fractions), index, sum(borrowed_counts), self._ranks, lent_counts, borrowed_counts)
        self._kept = structure, exchange
        return exchange


def _box(fractions: np.ndarray, pbc: np.ndarray) -> list[list[float]] | None:
    """Return the box around some atoms, as its centre and half its width along each axis, or None without atoms.

    Along a periodic axis, the box leaves out the widest gap, wherever that is.
    """
    if not len(fractions):
        return None
    sides = []
    for values, periodic in zip(np.sort(fractions, axis=0).T, pbc, strict=True):
        low, high = values[0], values[-1]
        if periodic and len(values) > 1:
            gaps = np.diff(values)
            widest = gaps.argmax()
            if gaps[widest] > 1 - (high - low):
                low, high = values[widest + 1], values[widest] + 1
        sides.append([float(low + high) / 2, float(high - low) / 2])
    return sides


def _atoms_near(box: list[list[float]], fractions: np.ndarray, pbc: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Return the atoms that are within `reach` of a box, or that have an image there."""
    atoms = np.arange(len(fractions))
    for axis, (centre, half_width) in enumerate(box):
        offsets = fractions[atoms, axis] - centre
        if pbc[axis]:
            offsets -= np.rint(offsets)
        atoms = atoms[np.abs(offsets) <= half_width + reach[axis]]
    return atoms


def require_finite(positions: np.ndarray, cell: np.ndarray) -> None:
    if not (np.isfinite(positions).all() and np.isfinite(cell).all()):
        raise FrameError("a position or cell vector is NaN or infinite. Try a shorter time step.")


def require_apart(pairs: Pairs, ids: np.ndarray) -> None:
    """Refuse two atoms in the same place. `ids` are the atoms' numbers in the message."""
    if np.einsum("ij,ij->i", pairs.vectors, pairs.vectors).min(initial=np.inf) < _SAME_PLACE**2:
        raise FrameError(f"{closest_pair(pairs, ids)}, are in the same place. Remove one, or check the cell.")


def closest_pair(pairs: Pairs, ids: np.ndarray) -> str:
    """Describe the two closest atoms, for a message."""
    distances = np.linalg.norm(pairs.vectors, axis=1)
    first, second = sorted(ids[pairs.atoms[distances.argmin()]])
    return f"atoms {first} and {second}, {distances.min():.2g} Å apart"


def agreed_regions(positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, ranks: Ranks) -> np.ndarray:
    """Return this rank's atoms of a structure that all ranks have."""
    # Rank 0 decides, since other processors may round otherwise.
    owners = ranks.broadcast(assign_regions(positions, cell, pbc, cutoff, ranks.size))
    return np.flatnonzero(owners == ranks.rank)
