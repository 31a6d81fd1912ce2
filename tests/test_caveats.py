"""The caveats that a model's file keeps, as `hvdtrain info` shows them. The frames are synthetic."""

import json
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.models.saving import SavedModel
from tests import samples

MIXED = ["Cu4", "Cu3Au", "Cu2Au2", "CuAu3", "Au4", "Cu3Au"]


def crystals(formulas, shift=0.0, **info):
    random, frames = np.random.RandomState(0), []
    for formula in formulas:
        atoms = samples.labelled(samples.crystal(random), random)
        atoms.symbols = formula
        atoms.info |= info | {"energy": len(atoms) * (shift - 3) + 0.01 * random.normal()}
        frames.append(atoms)
    return frames


def free_atoms(*symbols):
    return [Atoms(symbol, info={"energy": -1.0, "config_type": "IsolatedAtom"}) for symbol in symbols]


@pytest.fixture
def train(tmp_path):
    def train(name, frames, base=None, validated=True, overrides=()):
        validation = [str(samples.write(tmp_path / f"{name}-validation.xyz", [rattled(frames[0])]))]
        data = {"train": samples.write(tmp_path / f"{name}.xyz", frames), "validation": validation if validated else 0}
        model = {"init_from": str(base)} if base else samples.TINY_MODEL
        config = {"output": tmp_path / name, "data": data, "model": model | {"kernels": "torch"}}
        return hvdtrain.train(config, ["training.epochs=1", "optimizer.name=adam", *overrides]).model

    return train


def rattled(atoms):
    copy = atoms.copy()
    copy.rattle(0.1)
    return copy


@pytest.fixture
def caveats(capsys):
    def caveats(model, head="default"):
        capsys.readouterr()
        assert main(["info", str(model), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)["caveats"]
        assert main(["info", str(model)]) == 0
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Caveat")]
        assert lines == [f"Caveat: {caveat['text']}" for caveat in found]
        return {caveat["kind"]: caveat["elements"] for caveat in found if caveat["head"] in (head, None)}

    return caveats


def test_a_model_with_free_atoms_has_none_and_gives_their_energies(train, caveats):
    model = train("whole", crystals(MIXED) + free_atoms("Cu", "Au"))
    assert caveats(model) == {}
    assert hvdtrain.Calculator(model, "cpu", "torch").get_potential_energy(Atoms("Cu")) == pytest.approx(-1, abs=1e-6)


def test_caveats_are_carried_through_fine_tuning_while_they_hold(train, caveats):
    frames = crystals(["Cu2Au2"] * 4)
    for number, atoms in enumerate(frames):
        atoms.info["charge"] = number % 2
    first = train("first", frames, validated=False, overrides=["data.use_charge_and_spin=false"])
    lasting = {"no_free_atoms": ["Cu", "Au"], "undetermined_reference": ["Cu", "Au"], "mixed_charge": []}
    assert caveats(first) == lasting | {"no_validation": []}
    assert caveats(train("same", crystals(["Cu2Au2"] * 4), first)) == lasting
    assert caveats(train("cured", crystals(MIXED) + free_atoms("Cu"), first)) == {
        "no_free_atoms": ["Au"],
        "mixed_charge": [],
    }


def test_fine_tuning_on_some_elements_with_another_zero_of_energy(train, caveats):
    first = train("first", crystals(MIXED) + free_atoms("Cu", "Au"))
    second = train("second", crystals(["Cu4"] * 3, shift=-200), first)
    expected = {"no_free_atoms": ["Cu"], "other_zero_of_energy": ["Au"], "not_retrained": ["Au"]}
    assert caveats(second) == expected
    assert caveats(train("third", crystals(["Cu4"] * 3, shift=-200), second)) == expected


def test_a_head_borrows_the_reference_energy_of_an_element_that_it_lacks(train, caveats):
    frames = crystals(MIXED, head="pbe") + crystals(["Cu4"] * 3, head="hse")
    for name, base in (("new", None), ("tuned", train("copper", crystals(["Cu4"] * 3)))):
        model = train(name, frames, base)
        assert caveats(model, "hse")["borrowed_reference"] == ["Au"]
        assert "borrowed_reference" not in caveats(model, "pbe")
        gold = SavedModel.read(model).weights["reference_energies"][:, 1]
        assert gold[0] == gold[1] != 0


def test_a_model_of_an_earlier_release_says_that_it_recorded_none(caveats):
    assert caveats(Path(__file__).parent / "formats/v3/run") == {"unrecorded": []}


def test_predicted_labels_no_forces_and_a_network_that_moves_lone_atoms(train, caveats):
    overrides = ["data.per_file={odd.xyz: {predicted: true}}", "model.options={first_self_connection: true}"]
    model = train("odd", crystals(MIXED) + free_atoms("Cu", "Au"), overrides=[*overrides, "loss.forces=0"])
    assert caveats(model) == {"predicted_labels": [], "no_force_labels": [], "inexact_free_atoms": []}
    assert hvdtrain.Calculator(model, "cpu", "torch").get_potential_energy(Atoms("Cu")) != pytest.approx(-1, abs=1e-6)
