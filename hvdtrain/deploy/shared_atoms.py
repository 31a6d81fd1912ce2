"""One structure that every rank of an ASE script holds whole, and that the ranks calculate together."""

import numpy as np
import torch
from ase import Atoms

from hvdtrain.geometry.graph import Graph, Inputs
from hvdtrain.geometry.halo import Halo, OwnAtoms, agreed_regions
from hvdtrain.geometry.verlet import Structure, approach
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks

_SAME = 1e-6  # Å


class SharedAtoms:
    """All methods are collective."""

    def __init__(self, cutoff: float, ranks: Ranks) -> None:
        self._cutoff, self._ranks, self._halo = cutoff, ranks, Halo(cutoff, ranks, skin=True)
        self._divided: Structure | None = None
        self._own = np.zeros(0, dtype=int)

    def of_first_rank(self, atoms: Atoms) -> Atoms:
        """Rank 0's atoms, from which the others' may differ by rounding alone."""
        numbers, positions, cell, pbc = self._ranks.broadcast(
            [atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc]
        )
        same = (
            np.array_equal(numbers, atoms.numbers)
            and np.array_equal(pbc, atoms.pbc)
            and all(
                np.allclose(*both, 0, _SAME, True) for both in ((positions, atoms.positions), (cell, atoms.cell.array))
            )
        )
        for rank, (count, is_same) in enumerate(self._ranks.gather([len(atoms), same], time_limit=True)):
            if count != len(numbers):
                raise InputError(
                    f"Rank {rank} has {count} atoms and rank 0 has {len(numbers)}. With distributed=True, give every "
                    "rank the same structure."
                )
            if not is_same:
                raise InputError(
                    f"The atoms of rank {rank} differ from rank 0's, but with distributed=True all ranks calculate one "
                    "structure. Give random numbers, such as a thermostat's, the same seed on every rank, as with "
                    "rng=np.random.default_rng(0)."
                )
        return Atoms(numbers=numbers, positions=positions, cell=cell, pbc=pbc)

    def graph(self, atoms: Atoms, species: np.ndarray, dtype: torch.dtype, inputs: Inputs) -> Graph:
        """This rank's part. Regions are kept until the atoms have moved far enough to blur them."""
        cell, ranks = atoms.cell.array, self._ranks
        now = Structure.of(atoms.positions, cell, atoms.pbc)
        is_stale = self._divided is None or not approach(self._divided, now, self._cutoff) < self._cutoff
        if any(ranks.gather(is_stale, time_limit=True)):
            self._own, self._divided = agreed_regions(atoms.positions, cell, atoms.pbc, self._cutoff, ranks), now
        own = OwnAtoms(atoms.positions[self._own], species[self._own], self._own)
        return self._halo.graph(own, cell, atoms.pbc, dtype, inputs)
