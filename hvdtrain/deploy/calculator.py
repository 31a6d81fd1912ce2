"""A saved model as an ASE calculator."""

import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator as ase_calculator
from ase.outputs import Properties, all_outputs

from hvdtrain.config.schema import KeysConfig
from hvdtrain.data.batches import species_table
from hvdtrain.data.heads import chosen_head
from hvdtrain.data.reading.electronic_state import state_entries, state_in_info
from hvdtrain.data.requirements import unknown_element
from hvdtrain.data.states import known_state
from hvdtrain.deploy.shared_atoms import SharedAtoms
from hvdtrain.distributed.devices import driver_problem
from hvdtrain.distributed.horovod_ranks import join_ranks
from hvdtrain.distributed.launchers import is_one_of_several
from hvdtrain.evaluation import committee
from hvdtrain.geometry.graph import Graph, Inputs
from hvdtrain.geometry.halo import closest_pair, require_apart, require_finite
from hvdtrain.geometry.neighbours import cell_volume
from hvdtrain.geometry.padding import padded_graph
from hvdtrain.geometry.verlet import VerletList
from hvdtrain.models import splitting
from hvdtrain.models.cuda_graphs import CudaGraphs
from hvdtrain.models.fingerprint import fingerprint
from hvdtrain.models.recipe import select_kernels
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.agreement import require_agreement
from hvdtrain.runtime.errors import FrameError, InputError
from hvdtrain.runtime.ranks import Ranks, SingleProcess
from hvdtrain.targets import CHARGE, HEAD, SPIN, TARGETS

log = logging.getLogger(__name__)

_PROPERTIES = ["free_energy", "energies", "stresses", *(target.name for target in TARGETS)]


class _Inputs(NamedTuple):
    """The arguments of a potential: a graph, and each frame's volume if there is a cell."""

    graph: Graph
    volumes: torch.Tensor | None

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "_Inputs":
        """Return the inputs with `change` applied to every tensor."""
        volumes = None if self.volumes is None else change(self.volumes)
        return _Inputs(self.graph.map(change), volumes)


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

    @torch.inference_mode(False)  # weights that are made in that mode can take no part in a gradient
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
        saved = SavedModel.read(model, trust_code)
        self.heads = saved.recipe.heads
        self._head = chosen_head(self.heads, head, os.fspath(model), "--head, or head= of Calculator")
        if dtype is not None:
            saved = replace(saved, recipe=replace(saved.recipe, dtype=_dtype_name(dtype)))
        self.ranks: Ranks = SingleProcess()
        if distributed and is_one_of_several():
            device = self._join_ranks(saved, device)
        self._device = _usable_device(device)
        self._dtype = saved.recipe.torch_dtype
        self._potential = saved.build().to(self._device).requires_grad_(False)
        select_kernels(self._potential, kernels)
        if distributed:
            splitting.prepare_to_split(self._potential, self.ranks, *self._advice_on_splitting())
        self.elements: list[str] = list(saved.recipe.elements)
        for member in self._other_members:
            self.elements = [element for element in self.elements if element in member.elements]
        self._species = species_table(saved.recipe.elements)
        self._states = saved.recipe.states.get(self._head)
        self._takes_states = saved.recipe.takes_states
        self._keys = KeysConfig(**saved.reading.get("keys", {}))
        self._core_has_acted = False
        self._start()

    def _join_ranks(self, saved: SavedModel, device: str | torch.device) -> str | torch.device:
        """Meet the other ranks, check that all have the same model, and return this rank's device."""
        if str(device) in ("auto", "cuda"):
            self.ranks = join_ranks(str(device))
            device = self.ranks.device
        else:
            self.ranks = join_ranks("cpu")  # the user has named this rank's device, so none is claimed
        facts = {
            "the dtype": saved.recipe.dtype,
            "the head": self._head,
            "the model's fingerprint": fingerprint(saved),
        }
        require_agreement(self.ranks, facts)
        return device

    def _start(self) -> None:
        """Make the parts that are not copied or pickled with a calculator."""
        self._lock = threading.RLock()  # ASE keeps the last structure and its results on the calculator
        self._neighbours = VerletList(self._potential.cutoff)
        self._cuda_graphs = CudaGraphs(self._potential)
        self._shared_atoms = SharedAtoms(self._potential.cutoff, self.ranks) if self.ranks.size > 1 else None

    def _advice_on_splitting(self) -> tuple[str, str]:
        """Return what asked for a split structure and how to do without, for a model that cannot be split."""
        return "distributed=True", "Leave it out, and run one process."

    def __getstate__(self) -> dict[str, Any]:
        if self.ranks.size > 1:
            raise TypeError("A distributed calculator belongs to its ranks, and cannot be copied. Make another.")
        return {
            name: value for name, value in vars(self).items() if name not in ("_lock", "_neighbours", "_cuda_graphs")
        }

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
        return [state_entries(atoms.info, member._keys) for member in (self, *self._other_members) if member._states]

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
                has_all_atoms = self._shared_atoms is not None or self.ranks.size == 1
                name = atoms.get_chemical_formula() if has_all_atoms else "the atoms"
                raise InputError(f"Cannot calculate {name}: {error}") from None
            if not self._core_has_acted and any(results.get("core_depth", 0) > 0 for results in member_results):
                self._core_has_acted = True
                self._warn_of_core()
            results = committee.combine(member_results) if self._is_committee else member_results[0]
            self.results = {name: values for name, values in results.items() if not name.startswith("core_")}

    def _warn_of_core(self) -> None:
        if self.ranks.is_writer:
            log.warning(
                "The repulsive core has acted: atoms are much closer or more crowded than in any training frame. It "
                "keeps them apart, but its energies and forces are not accurate. If such structures matter, label "
                "some and train on them. This is said only once."
            )

    def _results(self, atoms: Atoms, properties: Sequence[str]) -> dict[str, Any]:
        """Return this one model's results, in float64 and with the names and shapes that ASE expects.

        Per-atom stress costs extra. `virials`, which is that times the volume, also exists without a cell.
        """
        virials = "stresses" in properties or "virials" in properties
        volume = cell_volume(atoms.cell.array) if atoms.pbc.any() else 0.0
        with torch.autocast(self._device.type, enabled=False):
            prediction = self._predict(atoms, volume, virials)
        results: dict[str, Any] = {}
        for name, values in prediction.items():
            real_rows = len(atoms) if splitting.is_per_atom(name) else 1
            results[name] = values[:real_rows].cpu().double().numpy()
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

    @torch.inference_mode(False)  # a replay's buffers outlive the caller's mode
    def _predict(self, atoms: Atoms, volume: float, virials: bool) -> dict[str, torch.Tensor]:
        """Return the potential's outputs for the atoms. The rows of any padding follow the real ones."""
        species = self._species_of(atoms)
        require_finite(atoms.positions, atoms.cell.array)
        if self._shared_atoms:
            graph = self._shared_atoms.graph(atoms, species, self._dtype, self._frame_inputs(atoms))
            return splitting.joined(self._predict_part(graph, volume, virials), graph, len(atoms))
        pairs = self._neighbours.pairs(atoms.positions, atoms.cell.array, atoms.pbc, torch.get_num_threads())
        require_apart(pairs, np.arange(len(atoms)))
        graph = Graph.join([species], [pairs], self._dtype, self._frame_inputs(atoms))
        size = self._cuda_graphs.size_for(graph)
        if size:
            graph = padded_graph(graph, size, self._potential.cutoff)
        volumes = torch.from_numpy(np.full(graph.frames, volume)) if volume else None
        key = (size, volumes is None, virials) if size else None
        return self._cuda_graphs.call(partial(self._forward, virials=virials), _Inputs(graph, volumes), key)

    def _frame_inputs(self, atoms: Atoms) -> Inputs:
        """Return what the model must know of a frame besides its atoms, and refuse a state that it never saw."""
        inputs = {HEAD: [self.heads.index(self._head)]} if len(self.heads) > 1 else {}
        if not self._states:
            return inputs
        charge, spin = known_state(state_in_info(atoms.info, self._keys, atoms.numbers, atoms.pbc), self._states)
        if self._takes_states:
            inputs |= {CHARGE: [round(charge)], SPIN: [round(spin)]}
        return inputs

    def _predict_part(self, graph: Graph, volume: float, virials: bool) -> dict[str, torch.Tensor]:
        """Return the potential's outputs for this rank's part of a split structure."""
        inputs = _Inputs(graph, torch.tensor([volume], dtype=torch.float64) if volume else None)
        return self._forward(inputs.map(lambda tensor: tensor.to(self._device)), virials)

    def _forward(self, inputs: _Inputs, virials: bool) -> dict[str, torch.Tensor]:
        return self._potential(*inputs, virials, core_depths=True)

    def _species_of(self, atoms: Atoms) -> np.ndarray:
        """Return each atom's place among the model's elements, or refuse an element that it does not have."""
        species = self._species[atoms.numbers]
        if (species < 0).any():
            atom = int(np.argmin(species))
            raise FrameError(f"atom {atom}: {unknown_element(atoms.numbers[atom], self.elements)}")
        return species


def _dtype_name(dtype: str | torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in ("float32", "float64"):
        raise InputError(f'dtype must be "float32" or "float64", not {dtype!r}.')
    return name


def _usable_device(device: str | torch.device) -> torch.device:
    """Return the torch device that `device` names, or refuse one that cannot be used."""
    if device == "auto":  # torch warns if it finds a GPU that it cannot start
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", str(device))
    gpus = torch.cuda.device_count()
    if match is None or int(match[1] or 0) >= gpus:
        raise InputError(f"The device {device} is not available. Use auto, cpu, or cuda:N; torch sees {gpus} GPUs.")
    problem = driver_problem()
    if problem:
        raise InputError(f"{problem} To do without a GPU, use the device cpu.")
    return torch.device(device)
