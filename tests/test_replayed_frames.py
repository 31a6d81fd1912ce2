"""Fine-tuning with replay and with several heads."""

import json
import shutil
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch

import hvdtrain
from hvdtrain import InputError
from hvdtrain.models.extending import extended
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.text import counted
from tests import harness, samples

FROZEN = {"optimizer": {"lr": 1e-300}, "training": {"epochs": 1}}


@pytest.fixture
def inputs(unbroken, tmp_path):
    """New frames of copper alone, and a pool without labels: 1 Cu, 2 CuAu, 3 without Cu, and one with Ag."""
    folder, random = tmp_path / "inputs", np.random.RandomState(0)
    folder.mkdir()
    shutil.copy(unbroken / "model.safetensors", folder / "base.safetensors")
    crystals = [samples.crystal(random) for _ in range(12)]
    for atoms, symbols in zip(crystals, ["Au4", "Cu3Ag", "Cu4", "CuAu3", "LiAu3", *["Cu4"] * 7], strict=True):
        atoms.symbols = symbols
    samples.write(folder / "pool.xyz", [*crystals[:5], samples.dimer(2.4), samples.dimer(2.3, "LiAu")])
    samples.write(tmp_path / "new.xyz", [samples.labelled(atoms, random, stress=True) for atoms in crystals[5:]])
    return folder


def config_of(inputs, name, **sections):
    config = {
        "output": str(inputs.parent / name),
        "dtype": "float64",
        "device": "cpu",
        "data": {"train": str(inputs.parent / "new.xyz"), "validation": 0.3, "cache": str(inputs / "cache")},
        "model": {"init_from": str(inputs / "base.safetensors")},
        "replay": {"files": str(inputs / "pool.xyz"), "batch_size": 2},
        "loss": {"stress": 1},
        "optimizer": {"lr": 0.05},
        "schedule": {"warmup_steps": 2},
        "training": {"batch_size": 2, "epochs": 3},
    }
    return {key: own | sections.get(key, {}) if isinstance(own, dict) else own for key, own in config.items()}


def test_frames_are_chosen_by_element_and_labelled_by_the_starting_model(inputs, caplog):
    config = config_of(inputs, "run", replay={"frames": 3}, data={"per_file": {"new.xyz": {"head": "hse"}}}, **FROZEN)
    run, base = hvdtrain.train(config).model.parent, hvdtrain.Calculator(inputs / "base.safetensors", "cpu")
    kept, pool = harness.last_checkpoint(run)["replay"], ase.io.read(inputs / "pool.xyz", ":")
    assert kept["places"].tolist() == [2, 3, 5]
    harness.assert_close(kept["labels"]["forces"], np.vstack([base.get_forces(pool[n]) for n in (2, 3, 5)]))
    train, validation = harness.records(run)
    replayed = train["heads"]["replay"]
    assert replayed["frames"] == 5 and max(replayed[f"{name}_rmse"] for name in ("energy", "forces", "stress")) < 1e-9
    assert list(validation["heads"]) == ["hse"]

    energies = [hvdtrain.Calculator(run, "cpu", head=h).get_potential_energy(pool[2]) for h in (None, "hse", "replay")]
    assert energies[0] == energies[1] != pytest.approx(energies[2])
    assert energies[2] == pytest.approx(base.get_potential_energy(pool[2]), abs=1e-9)
    frames = counted(validation["frames"], "validation frame")
    line = f"Starting model, RMSE on {frames}: energy {1000 * validation['energy_rmse']:.2f}"
    assert caplog.text.index(line) < caplog.text.index("Epoch 1/1")


def test_replay_keeps_what_the_model_knew(inputs):
    pool = [atoms for atoms in ase.io.read(inputs / "pool.xyz", ":") if "Ag" not in atoms.symbols]

    def forces(model, head=None):
        return np.vstack(list(map(hvdtrain.Calculator(model, "cpu", head=head).get_forces, pool)))

    config = config_of(inputs, "with", data={"validation": 0}, replay={"weight": 10}, training={"epochs": 15})
    kept = forces(hvdtrain.train(config).model, "replay")
    lost = forces(hvdtrain.train(config | {"output": inputs.parent / "without", "replay": {}}).model)
    before = forces(inputs / "base.safetensors")
    assert np.linalg.norm(kept - before) < np.linalg.norm(lost - before) / 3


def test_two_heads_and_replay_are_the_same_on_1_and_3_ranks_and_across_restarts(inputs, tmp_path):
    frames = samples.mixed_frames(9, seed=4)
    for atoms in frames[::2]:
        atoms.info["head"] = "r2scan"
    samples.write(tmp_path / "new.xyz", frames)
    configs = {name: config_of(inputs, name, replay={"frames": 5}) for name in ("one", "three", "1-3", "3-1")}
    hvdtrain.train(configs["one"])
    gone = config_of(tmp_path / "gone", "1-3", replay={"frames": 5})  # neither the model nor the pool is there
    for _ in range(2):
        assert hvdtrain.train(configs["1-3"], ["training.max_time=0.001s"]).state == "stopped"
    brief = config_of(inputs, "3-1", replay={"frames": 5}, training={"max_time": "0.001s"})
    files = [tmp_path / f"{number}.yaml" for number in range(3)]
    for file, config in zip(files, (configs["three"], gone, brief), strict=True):
        file.write_text(json.dumps(config))
    harness.python_job(3, "tests.programs.in_turn", *files).finish()
    assert harness.status(tmp_path / "3-1")["state"] == "stopped"
    shutil.rmtree(inputs)
    hvdtrain.train(configs["3-1"])

    one = SavedModel.read(tmp_path / "one")
    assert one.recipe.heads == ["default", "r2scan", "replay"]
    for name in ("three", "1-3", "3-1"):
        harness.assert_same_run(tmp_path / name, tmp_path / "one")
        harness.assert_close(SavedModel.read(tmp_path / name).origin, one.origin)
        ours, theirs = (harness.last_checkpoint(tmp_path / run)["replay"]["labels"] for run in (name, "one"))
        harness.assert_close(ours, theirs, 0)
    with pytest.raises(InputError, match=r"replay.files is \[\] now"):
        hvdtrain.train(configs["one"] | {"replay": {}})


def test_a_new_head_starts_from_its_namesake_or_from_the_one_that_is_named(inputs):
    base = SavedModel.read(path := inputs / "base.safetensors")
    recipe = replace(base.recipe, heads=["pbe", "hse"])
    weights = extended(base, recipe, [0, 0], 0, "").state_dict()
    weights["network.readout"][:, 1] += 1
    SavedModel(recipe, weights, base.reading).write(path)

    def readouts(name, **sections):
        return SavedModel.read(hvdtrain.train(config_of(inputs, name, **FROZEN, **sections)).model).weights[
            "network.readout"
        ]

    with pytest.raises(InputError, match=r"has the heads pbe, hse. Choose one with model.init_head"):
        readouts("refused")
    named = {"per_file": {"new.xyz": {"head": "hse"}}}
    assert torch.equal(readouts("a", model={"init_head": "hse"}), weights["network.readout"][:, [1, 1]])
    assert torch.equal(readouts("b", data=named, replay={"head": "pbe"}), weights["network.readout"][:, [1, 0]])


def test_refusals(inputs):
    silver = samples.write(inputs / "silver.xyz", [samples.dimer(2.4, "CuAg")])
    for sections, message in [
        ({"replay": {"files": str(silver)}}, "silver.xyz.* only elements that the model"),
        ({"replay": {"head": "pbe"}}, "no head 'pbe'. Choose from default with replay.head"),
        ({"replay": {"files": []}}, "replay must have files"),
        ({"model": {"init_from": None}}, "replay.files is for fine-tuning"),
        ({"data": {"per_file": {"new.xyz": {"head": "replay"}}}}, "replay needs that name"),
    ]:
        with pytest.raises(InputError, match=message):
            hvdtrain.train(config_of(inputs, "run", **sections))
    assert not (inputs.parent / "run").exists()
