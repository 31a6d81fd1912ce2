"""A saved model as an ASE calculator."""

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator as ase_calculator
from ase.outputs import Properties, all_outputs

from hvdtrain.config.schema import KeysConfig
from hvdtrain.data.reading.electronic_state import state_entries
from hvdtrain.deploy.predictor import CORE_WARNING, Predictor, as_arrays, read_model
from hvdtrain.deploy.shared_atoms import SharedAtoms
from hvdtrain.distributed.horovod_ranks import join_ranks
from hvdtrain.distributed.launchers import is_one_of_several
from hvdtrain.evaluation import committee
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.halo import closest_pair, require_apart, require_finite
from hvdtrain.geometry.neighbours import cell_volume
from hvdtrain.geometry.verlet import VerletList
from hvdtrain.models import splitting
from hvdtrain.models.fingerprint import fingerprint
from hvdtrain.models.potential import Prediction
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.agreement import require_agreement
from hvdtrain.runtime.errors import FrameError, InputError
from hvdtrain.runtime.ranks import Ranks, SingleProcess
from hvdtrain.targets import TARGETS

log = logging.getLogger(__name__)

_PROPERTIES = ["free_energy", "energies", "stresses", *(target.name for target in TARGETS)]


class Calculator(ase_calculator.Calculator):
    """An ASE calculator for energy, per-atom energies, forces and, in a periodic cell, stress. It needs no Horovod.

    `model` is a model.safetensors or its run folder. A list of them is a committee, which gives their mean, with
    `energy_std` and `forces_std`. `device` is `auto` or a torch device. `kernels` is as in the config.
    `trust_code` allows importing the factory that a model of your own names. `dtype` is
    float32 or float64, and by default what the model was trained in. `head` may be left out
    if the model has one, or one named `default`. With `distributed`, the ranks of a launcher share each structure.
    The total charge and the spin multiplicity are read from `atoms.info["charge"]` and `atoms.info["spin"]`.
    """

    implemented_properties = _PROPERTIES

    def __init__(
        self,
        model: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        device: str | torch.device = "auto",
        kernels: str = "auto",
        trust_code: bool = False,
        dtype: str | torch.dtype | None = None,
        head: str | None = None,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        # In a committee, this calculator is the first member and holds the others.
        self._is_committee = not isinstance(model, str | os.PathLike)
        self._other_members: list[Calculator] = []
        if not isinstance(model, str | os.PathLike):
            paths = list(model)
            if not paths:
                raise InputError("The list of models is empty. Give a committee at least one.")
            model = paths[0]
            for path in paths[1:]:
                self._other_members.append(Calculator(path, device, kernels, trust_code, dtype, head, distributed))
            self.implemented_properties = [*self.implemented_properties, *committee.SPREADS]
        saved, head = read_model(model, trust_code, dtype, head)
        self.heads = saved.recipe.heads
        self.ranks: Ranks = SingleProcess()
        if distributed and is_one_of_several():
            device = self._join_ranks(saved, head, device)
        self._model = Predictor(saved, head, device, kernels)
        if distributed:
            cure = "Leave it out, and run one process."
            splitting.prepare_to_split(self._model.potential, self.ranks, "distributed=True", cure)
        self.elements: list[str] = list(saved.recipe.elements)
        for member in self._other_members:
            self.elements = [element for element in self.elements if element in member.elements]
        self._keys = KeysConfig(**saved.reading.get("keys", {}))
        self._core_has_acted = False
        self._start()

    def _join_ranks(self, saved: SavedModel, head: str, device: str | torch.device) -> str | torch.device:
        """Meet the other ranks, check that all have the same model, and return this rank's device."""
        if str(device) in ("auto", "cuda"):
            self.ranks = join_ranks(str(device))
            device = self.ranks.device
        else:
            self.ranks = join_ranks("cpu")  # the user has named this rank's device, so none is claimed
        facts = {
            "the dtype": saved.recipe.dtype,
            "the head": head,
            "the model's fingerprint": fingerprint(saved),
        }
        require_agreement(self.ranks, facts)
        return device

    def _start(self) -> None:
        """Make the parts that are not copied or pickled with a calculator."""
        self._lock = threading.RLock()  # ASE keeps the last structure and its results on the calculator
        cutoff = self._model.potential.cutoff
        self._neighbours = VerletList(cutoff)
        self._shared_atoms = SharedAtoms(cutoff, self.ranks) if self.ranks.size > 1 else None

    def __getstate__(self) -> dict[str, Any]:
        if self.ranks.size > 1:
            raise TypeError("A distributed calculator belongs to its ranks, and cannot be copied. Make another.")
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_neighbours")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _get_name(self) -> str:
        return "hvdtrain"

    def set(self, **parameters: Any) -> dict[str, Any]:
        """Refuse any change of parameters. ASE would accept it, and the results would stay as they are."""
        if parameters:
            raise InputError(f"A Calculator cannot change its {', '.join(parameters)}. Make a new one.")
        return {}

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """Return what has changed since the last calculation."""
        if self.atoms is None:
            return super().check_state(atoms, tol)
        if self._state_entries(self.atoms) != self._state_entries(atoms):  # ASE does not compare `info`
            return ["info"]
        # Dynamics asks several times a step, and ASE's comparison is slow. Equality covers the rest that a model sees.
        return [] if self.atoms == atoms else super().check_state(atoms, tol)

    def _state_entries(self, atoms: Atoms) -> list[dict[str, Any]]:
        """Return the entries of `atoms.info` in which each member looks for the charge and the spin."""
        members = [member for member in (self, *self._other_members) if member._model.states]
        return [state_entries(atoms.info, member._keys) for member in members]

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        with self._lock:
            return super().get_property(name, atoms, allow_calculation)

    def calculate_properties(self, atoms: Atoms, properties: Sequence[str]) -> Any:
        with self._lock:
            self.calculate(atoms, properties)
            missing = [name for name in properties if name not in self.results]
            if missing:
                raise ase_calculator.PropertyNotPresent(missing[0])
            return self.export_properties()

    def export_properties(self) -> Properties:
        """Return the results whose names ASE knows. It would refuse the others."""
        return Properties({name: value for name, value in self.results.items() if name in all_outputs})

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Any = ase_calculator.all_changes,
    ) -> None:
        """Run the model, or each member of the committee, and put the outcome into `results`."""
        with self._lock:
            self.results = {}  # or after an error, the last structure's would pass for this one's
            super().calculate(atoms, properties, system_changes)
            assert self.atoms is not None
            atoms = self.atoms
            if self._shared_atoms:
                atoms = self._shared_atoms.of_first_rank(atoms, self._state_entries(atoms))
            try:
                member_results = [member._results(atoms, properties) for member in (self, *self._other_members)]
            except FrameError as error:
                raise InputError(f"Cannot calculate {atoms.get_chemical_formula()}: {error}") from None
            if any(results.get("core_depth", 0) > 0 for results in member_results):
                self._core_acts()
            results = committee.combine(member_results) if self._is_committee else member_results[0]
            self.results = {name: values for name, values in results.items() if not name.startswith("core_")}

    def _core_acts(self) -> None:
        if not self._core_has_acted and self.ranks.is_writer:
            log.warning(CORE_WARNING)
        self._core_has_acted = True

    def _results(self, atoms: Atoms, properties: Sequence[str]) -> dict[str, Any]:
        """Return this one model's results, in float64 and with the names and shapes that ASE expects.

        Per-atom stress costs extra. `virials`, which is that times the volume, also exists without a cell.
        """
        virials = "stresses" in properties or "virials" in properties
        volume = cell_volume(atoms.cell.array) if atoms.pbc.any() else 0.0
        results: dict[str, Any] = as_arrays(self._predict(atoms, volume, virials), len(atoms))
        if not all(np.isfinite(values).all() for values in results.values()):
            closest = self._closest_atoms(atoms)
            raise FrameError(f"the model gives NaN or infinity for these atoms.{closest} Check the structure.")
        for target in TARGETS:
            if not target.per_atom and target.name in results:
                values = results[target.name]
                results[target.name] = values[0] if target.shape else values.item()
        if "stresses" in properties:
            atom_virials = results.pop("virials")  # ASE does not know that name
            if volume:
                results["stresses"] = atom_virials / volume
        results["free_energy"] = results["energy"]
        return results

    def _closest_atoms(self, atoms: Atoms) -> str:
        """Return a sentence on the two closest atoms, after a space, or nothing if this process cannot tell."""
        if self.ranks.size > 1:
            return ""
        pairs = self._neighbours.pairs(atoms.positions, atoms.cell.array, atoms.pbc)
        if not len(pairs.atoms):
            return ""
        return f" The closest are {closest_pair(pairs, np.arange(len(atoms)))}."

    def _predict(self, atoms: Atoms, volume: float, virials: bool) -> Prediction:
        """Return the potential's outputs for the atoms. The rows of any padding follow the real ones."""
        model = self._model
        species = model.species_of(atoms.numbers)
        require_finite(atoms.positions, atoms.cell.array)
        inputs = model.frame_inputs(atoms.info, atoms.numbers, atoms.pbc, self._keys)
        if self._shared_atoms:
            graph = self._shared_atoms.graph(atoms, species, model.dtype, inputs)
            return splitting.joined(model.predict(graph, volume, virials), graph, self.ranks)
        pairs = self._neighbours.pairs(atoms.positions, atoms.cell.array, atoms.pbc, torch.get_num_threads())
        require_apart(pairs, np.arange(len(atoms)))
        return model.predict(Graph.join([species], [pairs], model.dtype, inputs), volume, virials)
