"""Where labels come from: predictions are not taken for them, picks have none, and names keep their meaning."""

import json
import os
from dataclasses import replace

import ase.io
import numpy as np
import pytest
from ase import units

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.config.loading import as_dict
from hvdtrain.data.inherited_settings import inheritable
from hvdtrain.models.saving import SavedModel
from tests import samples
from tests.data_tools import data_config, load
from tests.harness import assert_close
from tests.test_units import load_as_old_run


@pytest.fixture
def frames():
    random = np.random.RandomState(0)
    return [samples.labelled(samples.crystal(random), random, stress=True) for _ in range(3)]


@pytest.fixture
def labelled(frames, tmp_path):
    return samples.write(tmp_path / "dft.xyz", frames)


def run(*arguments):
    return main(list(map(str, arguments)))


def picks_from(model, pool, *more):
    output = pool.with_name(f"picks-{pool.suffix[1:]}.xyz")
    assert run("select", model, "--from", pool, "--count", 3, "--output", output, *more) == 0
    return sorted(ase.io.read(output, ":"), key=lambda atoms: atoms.info["selected_from"])


def test_predictions_are_labels_only_if_marked(unbroken, frames, labelled, tmp_path):
    predicted = tmp_path / "predicted.xyz"
    assert run("evaluate", unbroken, labelled, "--predictions", predicted) == 0
    others = samples.write(tmp_path / "others.xyz", samples.mixed_frames(5, seed=3))
    for train, settings in [
        (tmp_path, {}),
        (tmp_path, {"skip_unreadable": True, "keys": {"energy": "energy", "forces": "forces", "stress": "stress"}}),
        (others, {"validation": str(predicted)}),
        (others, {"test": str(predicted)}),
    ]:
        with pytest.raises(InputError, match=r"predicted.xyz: .*a model's predictions.*predicted: true"):
            load(train, **settings)
    of_model = [atoms.get_potential_energy() for atoms in ase.io.read(predicted, ":")]
    for dataset in (load(predicted, per_file={"pred*": {"predicted": True}}), load_as_old_run(predicted)):
        assert_close(dataset.train.column("energy").tolist(), of_model)
    train = load(predicted, keys={"energy": "label_energy", "forces": "label_forces"}).train
    assert_close(train.column("energy").tolist(), [atoms.info["energy"] for atoms in frames])
    assert train.column("labelled").tolist() == [[True, True, False]] * 3
    assert all(set(atoms.info) == {"selected_from", "uncertainty"} for atoms in picks_from(unbroken, predicted))


@pytest.mark.parametrize("name", ["md.traj", "md.db"])
def test_a_trajectory_that_a_model_drove_is_a_pool_but_no_training_file(unbroken, frames, tmp_path, name):
    for atoms in frames:
        atoms.info.clear()
        del atoms.arrays["forces"]
        atoms.calc = hvdtrain.Calculator(unbroken, "cpu")
        atoms.get_forces()
    ase.io.write(tmp_path / name, frames)
    with pytest.raises(InputError, match="predictions, from the calculator 'hvdtrain'"):
        load(tmp_path / name)
    assert [atoms.calc for atoms in picks_from(unbroken, tmp_path / name)] == [None] * 3


def test_picks_are_in_angstrom_and_have_no_label_of_any_name(unbroken, frames, tmp_path):
    in_bohr = [atoms.copy() for atoms in frames]
    for atoms in in_bohr:
        atoms.set_cell(atoms.cell / units.Bohr, scale_atoms=True)
        atoms.info = {"REF_energy": -3, "pbe0": -3.5, "length_unit": "Bohr", "config_type": "hot", "charge": 0.0}
        atoms.arrays["g"] = atoms.arrays["REF_forces"] = atoms.arrays.pop("forces")
        atoms.set_initial_magnetic_moments([0.5] * len(atoms))
    arrays = {"R": [atoms.positions for atoms in frames], "z": frames[0].numbers, "F": np.ones((3, 4, 3))}
    np.savez(tmp_path / "pool.npz", **arrays, E=np.ones(3))  # of an unknown energy unit

    from_xyz = picks_from(unbroken, samples.write(tmp_path / "pool.xyz", in_bohr))
    from_npz = picks_from(unbroken, tmp_path / "pool.npz")
    for original, first, second in zip(frames, from_xyz, from_npz, strict=True):
        assert_close([first.positions, first.cell.array], [original.positions, original.cell.array], 1e-7)
        assert set(first.info) == {"config_type", "charge", "selected_from", "uncertainty"}
        assert set(first.arrays) == {"numbers", "positions", "initial_magmoms"} and first.calc is None
        assert_close(second.positions, original.positions)
        assert set(second.info) == {"selected_from", "uncertainty"} and set(second.arrays) == {"numbers", "positions"}


def test_an_older_models_units_are_not_inherited_and_its_keys_are(unbroken, frames, labelled, tmp_path, capsys):
    atomic = {"units": {"energy": "Hartree", "length": "Bohr"}}
    stored = as_dict(data_config("unused", per_file={"*.xyz": atomic}, keys={"energy": "pbe"}, **atomic).data)
    replace(SavedModel.read(unbroken), reading=stored).write(older := tmp_path / "older.safetensors")
    for atoms in frames:
        atoms.info["pbe"], atoms.info["energy"] = atoms.info["energy"], 0.0
    renamed = samples.write(tmp_path / "renamed.xyz", frames)
    scores = []
    for model, path in ((unbroken, labelled), (older, renamed)):
        assert run("evaluate", model, path, "--json") == 0
        found = json.loads(capsys.readouterr().out)
        scores.append([found["energy_rmse"], found["forces_rmse"]])
    assert scores[0] == scores[1]
    assert_close(picks_from(older, renamed)[0].positions, frames[0].positions, 1e-7)
    assert run("evaluate", older, renamed, "--set", "data.per_file={'*.npz': {units: {energy: meV}}}") == 2
    assert "matches no file" in capsys.readouterr().err


def test_a_model_keeps_no_units_and_no_pattern_outside_the_project():
    entry = {"head": "pbe", "units": {"energy": "meV"}, "type_map": ["H"]}
    patterns = dict.fromkeys(["/home/ada/*.xyz", "~/ada/*.xyz", "../ada/*.xyz", "pbe-*.xyz"], entry)
    kept = inheritable(as_dict(data_config("/home/ada", per_file=patterns, units={"energy": "meV"}).data))
    assert list(kept["per_file"]) == ["pbe-*.xyz"] and kept["per_file"]["pbe-*.xyz"]["head"] == "pbe"
    assert not any(word in json.dumps(kept) for word in ("ada", "meV", "type_map"))


def test_a_file_name_that_is_not_utf8(unbroken, labelled, tmp_path, capsys):
    path = tmp_path / os.fsdecode(b"caf\xe9.xyz")
    path.write_bytes(labelled.read_bytes())
    assert run("evaluate", unbroken, path, labelled, "--predictions", tmp_path / "out.xyz") == 0
    assert ase.io.read(tmp_path / "out.xyz", 0).info["predicted_for"].endswith(r"caf\xe9.xyz, frame 0")
    assert picks_from(unbroken, path)[0].info["selected_from"].endswith(r"caf\xe9.xyz, frame 0")


@pytest.mark.parametrize("key", ["head", "config_type"])
def test_names_that_are_not_utf8_are_refused(frames, tmp_path, key):
    for atoms, name in zip(frames, ("pbe", "pbé", "pbè"), strict=True):
        atoms.info[key] = name
    path = samples.write(tmp_path / "a.xyz", frames)
    assert len(set(load(path).train.column(key))) == 3
    path.write_bytes(path.read_text().encode("latin-1"))
    with pytest.raises(InputError, match=rf"a.xyz, frame 1: its {key} .*UTF-8.*Latin-1"):
        load(path)
    assert len(load_as_old_run(path).train) == 3


def test_maces_spelling_of_the_default_head(unbroken, frames, labelled, tmp_path):
    frames[0].info["head"] = "Default"
    path = samples.write(tmp_path / "a.xyz", frames)
    assert list(load([path, labelled], per_file={"dft.xyz": {"head": "Default"}}).train.by_head()) == ["default"]
    assert list(load_as_old_run(path).train.by_head()) == ["default", "Default"]
    given = {"Default": {"Cu": -1, "Au": -2}}
    assert load(path, reference_energies=given).statistics.reference_energies("default") == [-1, -2]
    model = SavedModel.read(unbroken)
    assert "units" not in model.reading
    replace(model, recipe=replace(model.recipe, heads=["Default"], states={})).write(tmp_path / "older.safetensors")
    for model_path in (unbroken, tmp_path / "older.safetensors"):
        for option in ([], ["--head", "default"], ["--head", "Default"]):
            assert run("evaluate", model_path, path, *option) == 0
