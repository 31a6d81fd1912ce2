"""Fine-tuning, and the ZBL repulsion."""

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator

import hvdtrain
from hvdtrain import InputError
from hvdtrain.models.saving import SavedModel
from hvdtrain.training import defaults
from tests import harness, samples


def tune(base, frames, folder, **sections):
    data = {"train": samples.write(folder / "new.xyz", frames), "validation": 0}
    return hvdtrain.train(
        {"output": folder / "tuned", "dtype": "float64", "data": data} | sections, [f"model.init_from={base}"]
    )


def test_a_shift_of_the_energies_is_absorbed_and_an_absent_element_is_kept(unbroken, tmp_path, caplog):
    """The labels are the base model's own, in another level of theory's zero of energy."""
    base, random = hvdtrain.Calculator(unbroken, "cpu"), np.random.RandomState(0)
    frames = [samples.crystal(random) for _ in range(6)]
    for atoms in frames:
        energy = (
            base.get_potential_energy(atoms) - 100 * (atoms.symbols == "Cu").sum() + 7 * (atoms.symbols == "Au").sum()
        )
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=base.get_forces(atoms))
    outcome = tune(unbroken, frames, tmp_path, optimizer={"lr": 1e-300}, training={"epochs": 1})
    (record,) = harness.records(outcome.model.parent)
    assert record["energy_rmse"] < 1e-6 and record["forces_rmse"] < 1e-6
    assert SavedModel.read(outcome.model).recipe.elements == ["Li", "Cu", "Au"]
    assert "another zero of energy, and lack Li" in caplog.text


def test_one_composition_moves_the_reference_energies_least_and_absent_elements_not_at_all(
    unbroken, sample_data, tmp_path
):
    """The labels are 0.2 eV an atom above the base model's, and every frame is Cu3Au."""
    base, random = hvdtrain.Calculator(unbroken, "cpu"), np.random.RandomState(0)
    frames = [samples.crystal(random) for _ in range(4)]
    for atoms in frames:
        atoms.symbols = "Cu3Au"
        atoms.calc = SinglePointCalculator(atoms, energy=base.get_potential_energy(atoms) + 0.8, forces=np.ones((4, 3)))
    data = {"train": samples.write(tmp_path / "a.xyz", frames), "validation": sample_data / "seven.xyz"}  # with Li
    outcome = tune(unbroken, frames, tmp_path, data=data, optimizer={"weight_decay": 0.1}, training={"epochs": 3})
    old, new = (SavedModel.read(path).weights for path in (unbroken, outcome.model))
    harness.assert_close(new["reference_energies"] - old["reference_energies"], np.array([[0, 0.24, 0.08]]))
    assert (new["network.embedding"] == old["network.embedding"]).all(dim=1).tolist() == [True, False, False]

    for atoms in frames:  # a new element has no value to keep, so it takes all of a shift
        labels, atoms.symbols = atoms.calc.results, "Cu3Ag"
        atoms.calc = SinglePointCalculator(atoms, **labels | {"energy": labels["energy"] - 5000})
    new = SavedModel.read(
        tune(unbroken, frames, tmp_path, output=tmp_path / "Ag", training={"epochs": 1}).model
    ).weights
    harness.assert_close(new["reference_energies"][:, [0, 1, 3]], old["reference_energies"])
    assert new["reference_energies"][0, 2] == pytest.approx(-5000, abs=20)


def test_new_elements_are_learnt_and_frozen_layers_stay(unbroken, tmp_path):
    """Silver is the base model's gold under another name, so there is an embedding that fits the labels."""
    base, random = hvdtrain.Calculator(unbroken, "cpu"), np.random.RandomState(0)
    frames = [samples.crystal(random) for _ in range(8)] + [samples.dimer(2.3, "LiCu")]
    for atoms in frames:
        labels = {name: base.get_property(name, atoms) for name in ("energy", "forces")}
        atoms.symbols[atoms.symbols == "Au"] = "Ag"
        atoms.calc = SinglePointCalculator(atoms, **labels)
    sections = {"model": {"freeze": ["layers.0", "*.radial.*"]}, "schedule": {"warmup_steps": 5}}
    outcome = tune(unbroken, frames, tmp_path, training={"epochs": 80}, **sections)
    first, *_, last = (record["elements"]["Ag"]["forces_rmse"] for record in harness.records(outcome.model.parent))
    assert last < first / 5
    start = tune(
        unbroken, frames, tmp_path, output=tmp_path / "start", optimizer={"lr": 1e-300}, training={"epochs": 1}
    )
    sections["model"] = {"freeze": ["layers.*", "mixture", "readout"]}  # so that only the embedding can learn
    sections["optimizer"] = {"lr": 0.05}  # and can cover the whole way in 80 steps
    alone = tune(unbroken, frames, tmp_path, output=tmp_path / "alone", training={"epochs": 80}, **sections)
    first, *_, last = (record["elements"]["Ag"]["forces_rmse"] for record in harness.records(alone.model.parent))
    before, after = (SavedModel.read(run.model).weights["network.embedding"][2] for run in (start, alone))
    assert last < first / 3 and (after - before).norm() > 0.1
    old, new = SavedModel.read(unbroken), SavedModel.read(outcome.model)
    assert new.recipe.elements == ["Li", "Cu", "Ag", "Au"] and new.recipe.settings == old.recipe.settings
    for name in (name for name in old.weights if name.startswith("network.layers") and "by_element" not in name):
        assert torch.equal(old.weights[name], new.weights[name]) == ("layers.0" in name or "radial" in name), name


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"cutoff": 5}, r"model.cutoff is 5.0, but .* has 3.5"),
        ({"freeze": ["layer0"]}, "Choose from embedding.* layers.0"),
    ],
)
def test_refusals(unbroken, sample_data, tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        tune(unbroken, ase.io.read(sample_data / "seven.xyz", ":"), tmp_path, model=model)
    assert not (tmp_path / "tuned").exists()


def test_fine_tuning_has_its_own_defaults_which_a_resumed_run_keeps(unbroken, tmp_path, caplog, monkeypatch):
    frames, brief = samples.mixed_frames(7, seed=1), {"epochs": 1, "batch_size": 10}
    warmup = {"warmup_steps": 20}
    tune(unbroken, frames, tmp_path, training=brief, schedule=warmup)
    assert "Defaults for fine-tuning on these frames: optimizer.lr: 0.01," in caplog.text
    monkeypatch.setitem(defaults._FINE_TUNING_RATES, "soap", 1.0)
    run = tune(unbroken, frames, tmp_path, training=brief | {"epochs": 2}, schedule=warmup).model.parent
    assert [record["lr"] for record in harness.records(run)] == pytest.approx([0.01 / 20, 0.01 / 10])
    tune(unbroken, frames, tmp_path, output=tmp_path / "own", training=brief, schedule=warmup, optimizer={"lr": 0.2})
    assert harness.records(tmp_path / "own")[0]["lr"] == pytest.approx(0.2 / 20)


def test_a_relative_step_is_the_plain_one_times_each_tensors_size(unbroken, tmp_path):
    frames, old, steps = samples.mixed_frames(7, seed=1), SavedModel.read(unbroken).weights, []
    for relative in (False, True):
        sections = {"optimizer": {"relative": relative}, "training": {"epochs": 1, "batch_size": 7, "ema_decay": None}}
        new = SavedModel.read(tune(unbroken, frames, tmp_path, output=tmp_path / str(relative), **sections).model)
        steps.append({name: new.weights[name] - old[name] for name in old if name.startswith("network.layers")})
    assert all(step.any() for name, step in steps[0].items() if "radial" in name)
    harness.assert_close(steps[1], {name: step * old[name].square().mean().sqrt() for name, step in steps[0].items()})


def test_zbl_follows_its_formula_and_ends_at_the_covalent_radii(sample_data, tmp_path):
    for zbl in (True, False):
        sections = {"model": {"zbl": zbl}, "optimizer": {"lr": 1e-300}, "training": {"epochs": 1}}
        hvdtrain.train(samples.config(sample_data, tmp_path / str(zbl), **sections), ["model.repulsive_core=false"])
    with_zbl, without = (hvdtrain.Calculator(tmp_path / name, "cpu") for name in ("True", "False"))

    def added(distance, name="energy"):
        return with_zbl.get_property(name, samples.dimer(distance)) - without.get_property(
            name, samples.dimer(distance)
        )

    x = 0.2 * (29**0.23 + 79**0.23) / 0.4685
    screening = np.dot([0.1818, 0.5099, 0.2802, 0.02817], np.exp(-x * np.array([3.2, 0.9423, 0.4029, 0.2016])))
    assert added(0.2) == pytest.approx(14.4 * 29 * 79 / 0.2 * screening, rel=1e-3)
    assert added(2.69) == pytest.approx(0, abs=1e-12) and added(2.6) > 0
    assert np.linalg.norm(added(1.5, "forces")[1]) == pytest.approx((added(1.5 - 1e-5) - added(1.5 + 1e-5)) / 2e-5)


def test_without_energies_the_reference_energies_stay(unbroken, tmp_path):
    random = np.random.RandomState(0)
    frames = [samples.labelled(samples.crystal(random), random, energy=False) for _ in range(4)]
    outcome = tune(unbroken, frames, tmp_path, loss={"energy": 0}, training={"epochs": 1})
    old, new = (SavedModel.read(path).weights["reference_energies"] for path in (unbroken, outcome.model))
    assert torch.equal(old, new)
