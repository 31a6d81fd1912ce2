"""The calculator of one rank of a parallel LAMMPS, which has only the atoms of its local_atoms domain."""

from typing import Any

import numpy as np
import torch
from ase import Atoms

from hvdtrain.deploy.calculator import Calculator
from hvdtrain.geometry.halo import Halo, OwnAtoms
from hvdtrain.models import splitting


class DomainCalculator(Calculator):
    """A calculator that is given only this rank's atoms, with LAMMPS's ids as their tags.

    Per-atom results are those of these atoms, and the others are the whole system's.
    """

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **options, distributed=True)
        self._shared_atoms = None  # LAMMPS has divided the atoms already
        self._halo = Halo(self._potential.cutoff, self.ranks, skin=True)

    def _advice_on_splitting(self) -> tuple[str, str]:
        return "`hvdtrain lammps` under a launcher", "Start it without one."

    def _predict(self, atoms: Atoms, volume: float, virials: bool) -> dict[str, torch.Tensor]:
        local_atoms = OwnAtoms(atoms.positions, self._species[atoms.numbers], atoms.get_tags().astype(np.int64))
        graph = self._halo.graph(local_atoms, atoms.cell.array, atoms.pbc, self._dtype, self._frame_inputs(atoms))
        return splitting.of_own_atoms(self._predict_part(graph, volume, virials), graph)
