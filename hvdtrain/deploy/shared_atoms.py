"""One structure that every rank of an ASE script holds whole, and that the ranks calculate together."""

from typing import Any

import numpy as np
import torch
from ase import Atoms

from hvdtrain.geometry.graph import Graph, Inputs
from hvdtrain.geometry.halo import Halo, OwnAtoms, agreed_regions
from hvdtrain.geometry.verlet import Structure, approach
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks

_ROUNDING = 1e-6  # Å


class SharedAtoms:
    """Divides a structure that all ranks hold into one region for each. All ranks call its methods together."""

    def __init__(self, cutoff: float, ranks: Ranks) -> None:
        self._cutoff = cutoff
        self._ranks = ranks
        self._halo = Halo(cutoff, ranks, skin=True)
        self._divided: Structure | None = None  # as it was when the regions were drawn
        self._region = np.zeros(0, dtype=int)  # the indices of this rank's atoms

    def of_first_rank(self, atoms: Atoms, state: object) -> Atoms:
        """Return rank 0's atoms, and refuse if another rank's differ from them by more than rounding, or in `state`."""
        arrays = [atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc]
        numbers, positions, cell, pbc = self._ranks.broadcast(arrays)
        is_same_here = (
            np.array_equal(numbers, atoms.numbers)
            and np.array_equal(pbc, atoms.pbc)
            and np.allclose(positions, atoms.positions, rtol=0, atol=_ROUNDING, equal_nan=True)
            and np.allclose(cell, atoms.cell.array, rtol=0, atol=_ROUNDING, equal_nan=True)
        )
        answers: list[Any] = self._ranks.gather([len(atoms), is_same_here, str(state)], time_limit=True)
        for rank, (count, is_same, its_state) in enumerate(answers):
            if its_state != answers[0][2]:
                raise InputError(f"Rank {rank} has another charge or spin than rank 0. Give all the same atoms.info.")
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
        return Atoms(numbers=numbers, positions=positions, cell=cell, pbc=pbc, info=atoms.info)

    def graph(self, atoms: Atoms, species: np.ndarray, dtype: torch.dtype, inputs: Inputs) -> Graph:
        """Return the graph of this rank's region. Regions are kept until atoms have moved far enough to blur them."""
        cell = atoms.cell.array
        structure = Structure.of(atoms.positions, cell, atoms.pbc)
        is_fresh = self._divided is not None and bool(approach(self._divided, structure, self._cutoff) < self._cutoff)
        if not all(self._ranks.gather(is_fresh, time_limit=True)):
            self._region = agreed_regions(atoms.positions, cell, atoms.pbc, self._cutoff, self._ranks)
            self._divided = structure
        local_atoms = OwnAtoms(atoms.positions[self._region], species[self._region], self._region)
        return self._halo.graph(local_atoms, cell, atoms.pbc, dtype, inputs)
