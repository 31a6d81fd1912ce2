"""The tests that every architecture must pass. To run them on a factory, give pytest a file with:

from hvdtrain.testing import ArchitectureTests

class TestMine(ArchitectureTests):
    model = {"name": "my_models:build", "cutoff": 4.0, "options": {"width": 64}}
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress

from hvdtrain.config.loading import load_config, with_defaults
from hvdtrain.data.batches import species_table
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.models.importers import read_model
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe, find_architecture, select_kernels
from hvdtrain.models.saving import SavedModel
from hvdtrain.training.defaults import of_the_preset


class ArchitectureTests:
    """The tests of a model in float64 against symmetry and finite differences.

    The model is untrained, unless it has `init_from`.
    """

    model: ClassVar[dict[str, Any]]
    """The `model` section of a config."""
    elements: ClassVar[Sequence[str]] = ("H", "C", "O", "Cu")
    mirror_symmetric: ClassVar[bool] = True

    def test_rotation_and_mirror_image(self) -> None:
        rotation = np.linalg.qr(np.random.RandomState(0).normal(size=(3, 3))).Q
        rotation *= np.sign(np.linalg.det(rotation))
        atoms = self._crystal()
        for turn in [rotation, -rotation] if self.mirror_symmetric else [rotation]:
            turned = Atoms(atoms.numbers, atoms.positions @ turn.T, cell=atoms.cell.array @ turn.T, pbc=True)
            before, after = self._predict(atoms), self._predict(turned)
            _require_close("energies of a turned frame", after["energies"], before["energies"])
            _require_close("forces of a turned frame", after["forces"], before["forces"] @ turn.T)
            _require_close("stress of a turned frame", after["stress"], turn @ before["stress"] @ turn.T)

    def test_translation_and_the_order_of_atoms(self) -> None:
        atoms = self._crystal()
        order = [2, 0, 3, 1]
        moved = atoms[order]
        moved.translate([7.3, -1.9, 0.4])
        before, after = self._predict(atoms), self._predict(moved)
        for name in ("energies", "forces"):
            _require_close(f"{name} of moved and reordered atoms", after[name], before[name][order])

    def test_forces_and_stress_match_finite_differences(self) -> None:
        atoms = self._crystal()
        step = 1e-5

        def derivative(change: Callable[[np.ndarray], Atoms], shape: tuple[int, int]) -> np.ndarray:
            steps = step * np.eye(shape[0] * shape[1]).reshape(-1, *shape)
            up = self._predict(*map(change, steps))["energy"]
            down = self._predict(*map(change, -steps))["energy"]
            return (up - down).reshape(shape) / (2 * step)

        def displaced(shifts: np.ndarray) -> Atoms:
            return Atoms(atoms.numbers, atoms.positions + shifts, cell=atoms.cell, pbc=True)

        def strained(strain: np.ndarray) -> Atoms:
            stretch = np.eye(3) + strain
            return Atoms(atoms.numbers, atoms.positions @ stretch, cell=atoms.cell.array @ stretch, pbc=True)

        prediction = self._predict(atoms)
        _require_close("forces", prediction["forces"], -derivative(displaced, (len(atoms), 3)), 1e-6)
        _require_close("stress", prediction["stress"][0], derivative(strained, (3, 3)) / atoms.cell.volume, 1e-6)

    def test_energy_and_forces_are_smooth_at_the_cutoff(self) -> None:
        """A third atom leaves a dimer. A jump there heats up molecular dynamics."""
        cutoff = self._cutoff()

        def with_third_atom_at(fraction: float) -> dict[str, np.ndarray]:
            positions = cutoff * np.array([[0, 0, 0], [-0.3, 0.2, 0], [fraction, 0, 0]])
            return self._predict(Atoms(self._symbols(3), positions))

        near = with_third_atom_at(0.5)
        inside = with_third_atom_at(1 - 1e-7)
        outside = with_third_atom_at(1 + 1e-7)
        for name in ("energy", "forces"):
            _require_close(f"{name} at the cutoff", near[name] - inside[name], near[name] - outside[name], 1e-5)

    def test_size_consistency(self) -> None:
        cell = self._predict(self._crystal())
        supercell = self._predict(self._crystal().repeat((2, 1, 3)))
        _require_close("energy of a supercell", supercell["energy"], 6 * cell["energy"])
        _require_close("forces of a supercell", supercell["forces"], np.tile(cell["forces"], (6, 1)))
        _require_close("stress of a supercell", supercell["stress"], cell["stress"])
        far = self._cluster()[:3]
        far.translate([10 * self._cutoff(), 0, 0])
        apart = [self._predict(part)["energies"] for part in (self._cluster(), far)]
        _require_close("energies of distant parts", self._predict(self._cluster() + far)["energies"], np.hstack(apart))

    def test_frames_in_a_batch_do_not_affect_each_other(self) -> None:
        frames = [self._cluster(), Atoms(self._symbols(1)), self._crystal()]
        together = self._predict(*frames)
        alone = [self._predict(frame) for frame in frames]
        for name, values in together.items():
            _require_close(f"{name} in a batch", values, np.concatenate([single[name] for single in alone]))

    def test_save_and_load(self) -> None:
        recipe, potential = self._built()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            SavedModel(recipe, potential.state_dict(), {}).write(path)
            loaded = SavedModel.read(path, trust_code=True).build()
        before, after = self._predict(self._crystal()), self._predict(self._crystal(), potential=loaded)
        for name, values in after.items():
            _require_close(f"{name} of the loaded model", values, before[name])

    @classmethod
    @cache
    def _built(cls) -> tuple[Recipe, Potential]:
        """Return the recipe and the potential of `model`, which are built once for each class."""
        config = load_config({"output": "-", "data": {"train": "-"}, "dtype": "float64", "model": cls.model})
        config = with_defaults(config, dict(find_architecture(config.model.name).defaults) | of_the_preset(config))
        if config.model.init_from is not None:
            saved = read_model(config.model.init_from, trust_code=True)
            recipe = replace(saved.recipe, dtype="float64")
            potential = replace(saved, recipe=recipe).build().requires_grad_(False)
        else:
            recipe = Recipe.from_config(config, list(cls.elements), neighbours=10.0)
            potential = recipe.build(seed=1).eval()  # not a loaded model's seed, so that a weight left unsaved shows
        select_kernels(potential, config.model.kernels)
        return recipe, potential

    def _predict(self, *frames: Atoms, potential: Potential | None = None) -> dict[str, np.ndarray]:
        """Return the prediction for one batch of frames, with each stress as a 3 by 3 matrix."""
        potential = potential or self._built()[1]
        species = [species_table(potential.elements)[frame.numbers] for frame in frames]
        pairs = [find_pairs(frame.positions, frame.cell.array, frame.pbc, potential.cutoff) for frame in frames]
        volumes = torch.tensor([frame.cell.volume or 1.0 for frame in frames], dtype=torch.float64)
        prediction = potential(Graph.join(species, pairs, torch.float64), volumes)
        results = {name: values.numpy() for name, values in prediction.items()}
        return results | {"stress": voigt_6_to_full_3x3_stress(results["stress"])}

    def _cutoff(self) -> float:
        recipe, _ = self._built()
        return recipe.cutoff

    def _symbols(self, count: int) -> list[str]:
        return [self.elements[place % len(self.elements)] for place in range(count)]

    def _crystal(self) -> Atoms:
        """Return a skewed cell without symmetry, so small that atoms pair with their own images."""
        cell = self._cutoff() * np.array([[0.83, 0.06, 0.0], [0.14, 0.94, 0.03], [-0.09, 0.11, 1.17]])
        places = [[0.02, 0.05, 0.0], [0.45, 0.5, 0.3], [0.8, 0.2, 0.62], [0.2, 0.7, 0.8]]
        return Atoms(self._symbols(4), scaled_positions=places, cell=cell, pbc=True)

    def _cluster(self) -> Atoms:
        return Atoms(self._symbols(4)[::-1], self._crystal().positions)


def _require_close(what: str, actual: np.ndarray, expected: np.ndarray, tolerance: float = 1e-10) -> None:
    """Fail unless two arrays agree within a tolerance that is relative to the largest expected entry.

    It is relative so that the small outputs of an untrained network prove something.
    """
    scale = np.abs(expected).max()
    if not scale > 0:
        raise AssertionError(
            f"The {what} should be finite and not all zero. A readout that starts at zero hides faults."
        )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=f"Wrong {what}.")
