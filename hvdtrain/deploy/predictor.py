"""One head of a saved model on its device, ready for many force calls. ASE and LAMMPS both go through it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hvdtrain.config.schema import KeysConfig
from hvdtrain.data.batches import species_table
from hvdtrain.data.heads import chosen_head
from hvdtrain.data.reading.electronic_state import state_in_info
from hvdtrain.data.requirements import unknown_element
from hvdtrain.data.states import known_state
from hvdtrain.distributed.devices import driver_problem
from hvdtrain.geometry.graph import Graph, Inputs
from hvdtrain.geometry.padding import padded_graph
from hvdtrain.models.cuda_graphs import CudaGraphs
from hvdtrain.models.potential import Prediction
from hvdtrain.models.recipe import select_kernels
from hvdtrain.models.saving import SavedModel
from hvdtrain.models.splitting import is_per_atom
from hvdtrain.runtime.errors import FrameError, InputError
from hvdtrain.targets import CHARGE, HEAD, SPIN

CORE_WARNING = (
    "The repulsive core has acted: atoms are much closer or more crowded than in any training frame. It keeps them "
    "apart, but its energies and forces are not accurate. If such structures matter, label some and train on them. "
    "This is said only once."
)


class _Arguments(NamedTuple):
    """The arguments of a potential: a graph, and each frame's volume if there is a cell."""

    graph: Graph
    volumes: torch.Tensor | None

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "_Arguments":
        """Return the arguments with `change` applied to every tensor."""
        volumes = None if self.volumes is None else change(self.volumes)
        return _Arguments(self.graph.map(change), volumes)


def read_model(
    path: str | os.PathLike[str], trust_code: bool, dtype: str | torch.dtype | None, head: str | None
) -> tuple[SavedModel, str]:
    """Return a saved model in the dtype that is asked for, and the name of the head that is meant."""
    saved = SavedModel.read(path, trust_code)
    option = "--head, or head= of Calculator, or `head` of pair_style"
    head = chosen_head(saved.recipe.heads, head, os.fspath(path), option)
    if dtype is not None:
        saved = replace(saved, recipe=replace(saved.recipe, dtype=_dtype_name(dtype)))
    return saved, head


class Predictor:
    """A potential whose weights no longer change, and the way from atoms to what it takes."""

    @torch.inference_mode(False)  # weights that are made in that mode can take no part in a gradient
    def __init__(self, saved: SavedModel, head: str, device: str | torch.device, kernels: str) -> None:
        recipe = saved.recipe
        self.device = _usable_device(device)
        self.dtype = recipe.torch_dtype
        self.potential = saved.build().to(self.device).requires_grad_(False)
        self.kernels = select_kernels(self.potential, kernels)
        self.potential.abilities.freeze()
        self.elements = list(recipe.elements)
        self.states = recipe.states.get(head)
        self.takes_states = recipe.takes_states
        self._head = recipe.heads.index(head)
        self._head_input = {HEAD: [self._head]} if len(recipe.heads) > 1 else {}
        self._species = species_table(recipe.elements)
        self.cuda_graphs = CudaGraphs(self.potential)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cuda_graphs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.cuda_graphs = CudaGraphs(self.potential)

    def species_of(self, numbers: np.ndarray) -> np.ndarray:
        """Return each atom's place among the model's elements, or refuse an element that it does not have."""
        species = self._species[numbers]
        if (species < 0).any():
            atom = int(np.argmin(species))
            raise FrameError(f"atom {atom}: {unknown_element(numbers[atom], self.elements)}")
        return species

    def reference_energies(self, numbers: np.ndarray) -> np.ndarray:
        """Return the reference energy of each atomic number, in eV."""
        return self.potential.reference_energies[self._head].cpu().numpy()[self.species_of(numbers)]

    def frame_inputs(self, info: Mapping[str, Any], numbers: np.ndarray, pbc: np.ndarray, keys: KeysConfig) -> Inputs:
        """Return what the model must know of a frame besides its atoms, and refuse a state that it never saw."""
        if not self.states:
            return self._head_input
        charge, spin = known_state(state_in_info(info, keys, numbers, pbc), self.states)
        if not self.takes_states:
            return self._head_input
        return self._head_input | {CHARGE: [round(charge)], SPIN: [round(spin)]}

    @torch.inference_mode(False)  # a replay's buffers outlive the caller's mode
    def predict(self, graph: Graph, volume: float, virials: bool) -> Prediction:
        """Return the potential's outputs for one frame, with stress unless `volume` is 0. Any padding comes last."""
        size = None if graph.ghosts else self.cuda_graphs.size_for(graph)
        if size:
            graph = padded_graph(graph, size, self.potential.cutoff)
        volumes = torch.from_numpy(np.full(graph.frames, volume)) if volume else None
        key = (size, volumes is None, virials) if size else None
        with torch.autocast(self.device.type, enabled=False):
            return self.cuda_graphs.call(partial(self._forward, virials=virials), _Arguments(graph, volumes), key)

    def _forward(self, arguments: _Arguments, virials: bool) -> Prediction:
        return self.potential(*arguments, virials, core_depths=True)


def as_arrays(prediction: Prediction, atoms: int) -> dict[str, np.ndarray]:
    """Return the prediction for one frame of so many atoms in float64, without the rows of any padding."""
    arrays = {}
    for name, values in prediction.items():
        real_rows = atoms if is_per_atom(name) else 1
        arrays[name] = values[:real_rows].cpu().double().numpy()
    return arrays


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
