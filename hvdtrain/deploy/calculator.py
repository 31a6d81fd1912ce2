"""A saved model as an ASE calculator."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator as ase_calculator

from hvdtrain.data.batches import species_table
from hvdtrain.data.frames import FrameError
from hvdtrain.data.heads import chosen_head
from hvdtrain.data.neighbours import cell_volume
from hvdtrain.data.padding import padded_graph
from hvdtrain.data.requirements import unknown_element
from hvdtrain.data.verlet import VerletList
from hvdtrain.distributed.devices import driver_problem
from hvdtrain.graph import Graph, Pairs
from hvdtrain.models.recipe import select_kernels
from hvdtrain.models.replays import Replays
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import TARGETS

_SAME_PLACE = 1e-8  # Å; an atom and the periodic image of another differ by rounding error


class _Inputs(NamedTuple):
    graph: Graph
    volumes: torch.Tensor | None

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "_Inputs":
        return _Inputs(self.graph.map(change), None if self.volumes is None else change(self.volumes))


class Calculator(ase_calculator.Calculator):
    """Energy, per-atom energies, forces and, in a periodic cell, stress. Needs no Horovod.

    `model` is a model.safetensors or its run folder. `device` is `auto` or a torch device. `kernels` is as
    in the config. `trust_code` allows importing the factory that a model of your own names. `dtype` is
    float32 or float64, and by default what the model was trained in. `head` may be left out
    if the model has one, or one named `default`.
    """

    implemented_properties: ClassVar[list[str]] = ["free_energy", "energies", *(t.name for t in TARGETS)]  # type: ignore[misc]

    @torch.inference_mode(False)  # weights that are made in that mode can take no part in a gradient
    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str | torch.device = "auto",
        kernels: str = "auto",
        trust_code: bool = False,
        dtype: str | torch.dtype | None = None,
        head: str | None = None,
    ) -> None:
        super().__init__()
        saved = SavedModel.read(model, trust_code)
        self.heads = saved.recipe.heads
        self._head = chosen_head(self.heads, head, os.fspath(model), "--head, or head= of Calculator")
        if dtype is not None:
            saved = replace(saved, recipe=replace(saved.recipe, dtype=_dtype_name(dtype)))
        self._device, self._dtype = _usable_device(device), saved.recipe.torch_dtype
        self._potential = saved.build().to(self._device).requires_grad_(False)
        select_kernels(self._potential, kernels)
        self.elements = saved.recipe.elements
        self._species = species_table(saved.recipe.elements)
        self._start()

    def _start(self) -> None:
        """A copy makes these for itself."""
        self._lock = threading.RLock()  # ASE keeps the last structure and its results on the calculator
        self._neighbours, self._replays = VerletList(self._potential.cutoff), Replays(self._potential)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_neighbours", "_replays")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _get_name(self) -> str:
        return "hvdtrain"

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """Dynamics asks several times a step, and ASE's comparison is slow. Equality covers all that a model sees."""
        return [] if self.atoms is not None and self.atoms == atoms else super().check_state(atoms, tol)

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        with self._lock:
            return super().get_property(name, atoms, allow_calculation)

    def calculate_properties(self, atoms: Atoms, properties: Sequence[str]) -> Any:
        with self._lock:
            return super().calculate_properties(atoms, properties)

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Any = ase_calculator.all_changes,
    ) -> None:
        with self._lock:
            self.results = {}  # or after an error, the last structure's would pass for this one's
            super().calculate(atoms, properties, system_changes)
            assert self.atoms is not None
            try:
                self.results = self._results(self.atoms)
            except FrameError as error:
                raise InputError(f"Cannot calculate {self.atoms.get_chemical_formula()}: {error}") from None

    def _results(self, atoms: Atoms) -> dict[str, Any]:
        species, pairs = self._species_of(atoms), self._pairs_of(atoms)
        per_atom = {"energies", *(target.name for target in TARGETS if target.per_atom)}
        volume = cell_volume(atoms.cell.array) if atoms.pbc.any() else 0.0
        results: dict[str, Any] = {
            name: values[: len(atoms) if name in per_atom else 1].cpu().double().numpy()
            for name, values in self._predict(species, pairs, volume).items()
        }
        if not all(np.isfinite(values).all() for values in results.values()):
            closest = f" The closest are {_closest_pair(pairs)}." if len(pairs.atoms) else ""
            raise FrameError(f"the model gives NaN or infinity for these atoms.{closest} Check the structure.")
        for target in TARGETS:
            if not target.per_atom and target.name in results:
                results[target.name] = results[target.name][0] if target.shape else results[target.name].item()
        return results | {"free_energy": results["energy"]}

    @torch.inference_mode(False)  # a replay's buffers outlive the caller's mode
    def _predict(self, species: np.ndarray, pairs: Pairs, volume: float) -> dict[str, torch.Tensor]:
        """The rows of any padding follow the real ones."""
        heads = [self.heads.index(self._head)] if len(self.heads) > 1 else None
        graph = Graph.join([species], [pairs], self._dtype, heads)
        if size := self._replays.size_for(graph):
            graph = padded_graph(graph, size, self._potential.cutoff)
        volumes = torch.from_numpy(np.full(graph.frames, volume)) if volume else None
        key = (size, volumes is None) if size else None
        with torch.autocast(self._device.type, enabled=False):
            return self._replays.call(lambda inputs: self._potential(*inputs), _Inputs(graph, volumes), key)

    def _species_of(self, atoms: Atoms) -> np.ndarray:
        species = self._species[atoms.numbers]
        if (species < 0).any():
            atom = int(np.argmin(species))
            raise FrameError(f"atom {atom}: {unknown_element(atoms.numbers[atom], self.elements)}")
        return species

    def _pairs_of(self, atoms: Atoms) -> Pairs:
        if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
            raise FrameError("a position or cell vector is NaN or infinite. Try a shorter time step.")
        pairs = self._neighbours.pairs(atoms.positions, atoms.cell.array, atoms.pbc, torch.get_num_threads())
        if np.einsum("ij,ij->i", pairs.vectors, pairs.vectors).min(initial=np.inf) < _SAME_PLACE**2:
            raise FrameError(f"{_closest_pair(pairs)}, are in the same place. Remove one, or check the cell.")
        return pairs


def _closest_pair(pairs: Pairs) -> str:
    distances = np.linalg.norm(pairs.vectors, axis=1)
    first, second = sorted(pairs.atoms[distances.argmin()])
    return f"atoms {first} and {second}, {distances.min():.2g} Å apart"


def _dtype_name(dtype: str | torch.dtype) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in ("float32", "float64"):
        raise InputError(f'dtype must be "float32" or "float64", not {dtype!r}.')
    return name


def _usable_device(device: str | torch.device) -> torch.device:
    if device == "auto":  # torch warns if it finds a GPU that it cannot start
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) != "cpu":
        gpu, gpus = re.fullmatch(r"cuda(?::(\d+))?", str(device)), torch.cuda.device_count()
        if not (gpu and int(gpu[1] or 0) < gpus):
            raise InputError(f"The device {device} is not available. Use auto, cpu, or cuda:N; torch sees {gpus} GPUs.")
        if problem := driver_problem():
            raise InputError(f"{problem} To do without a GPU, use the device cpu.")
    return torch.device(device)
