"""A saved model as an ASE calculator."""

import os
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator as ase_calculator

from hvdtrain.data.batches import species_table
from hvdtrain.data.frames import FrameError
from hvdtrain.data.neighbours import cell_volume, find_pairs
from hvdtrain.data.requirements import unknown_element
from hvdtrain.graph import Graph
from hvdtrain.models.recipe import select_kernels
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import TARGETS


class Calculator(ase_calculator.Calculator):
    """Energy, per-atom energies, forces and, in a periodic cell, stress. Needs no Horovod.

    `model` is a model.safetensors or its run folder. `device` is `auto` or a torch device. `kernels` is as
    in the config. `trust_code` allows importing the factory that a model of your own names.
    """

    implemented_properties: ClassVar[list[str]] = ["free_energy", "energies", *(t.name for t in TARGETS)]  # type: ignore[misc]

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str | torch.device = "auto",
        kernels: str = "auto",
        trust_code: bool = False,
    ) -> None:
        super().__init__()
        saved = SavedModel.read(model, trust_code)
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        gpu = re.fullmatch(r"cuda(?::(\d+))?", str(device))
        if str(device) != "cpu" and not (gpu and int(gpu[1] or 0) < torch.cuda.device_count()):
            gpus = torch.cuda.device_count()
            raise InputError(f"The device {device} is not available. Use auto, cpu, or cuda:N; torch sees {gpus} GPUs.")
        self._device, self._dtype = torch.device(device), saved.recipe.torch_dtype
        self._potential = saved.build().to(self._device).requires_grad_(False)
        select_kernels(self._potential, kernels)
        self.elements = saved.recipe.elements
        self._species = species_table(saved.recipe.elements)

    def _get_name(self) -> str:
        return "hvdtrain"

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Any = ase_calculator.all_changes,
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        atoms = self.atoms
        assert atoms is not None
        volume = cell_volume(atoms.cell.array) if atoms.pbc.any() else 0.0
        volumes = torch.tensor([volume], dtype=torch.float64, device=self._device) if volume else None
        prediction = self._potential(self._graph(atoms), volumes)
        results: dict[str, Any] = {name: values.double().cpu().numpy() for name, values in prediction.items()}
        for target in TARGETS:
            if not target.per_atom and target.name in results:
                results[target.name] = results[target.name][0] if target.shape else results[target.name].item()
        self.results = results | {"free_energy": results["energy"]}

    def _graph(self, atoms: Atoms) -> Graph:
        species = self._species[atoms.numbers]
        try:
            if (species < 0).any():
                atom = int(np.argmin(species))
                raise FrameError(f"atom {atom}: {unknown_element(atoms.numbers[atom], self.elements)}")
            if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
                raise FrameError("a position or cell vector is NaN or infinite. Try a shorter time step.")
            pairs = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, self._potential.cutoff)
        except FrameError as error:
            raise InputError(f"Cannot calculate {atoms.get_chemical_formula()}: {error}") from None
        return Graph.join([species], [pairs], self._dtype).map(lambda tensor: tensor.to(self._device))
