"""What a config of two lines gets."""

import json

import numpy as np
import pytest
import yaml

import hvdtrain
from hvdtrain import cli
from hvdtrain.config.loading import load_config
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.training import defaults
from hvdtrain.training.starting_point import StartingPoint
from tests import harness, samples


def frames_with(force, energy, stress=False):
    """Each frame's force RMS is `force`, but for one frame's, and the energies per atom are ±`energy`."""
    frames = [samples.labelled(samples.dimer(2 + n / 50), np.random.RandomState(n)) for n in range(20)]
    for number, atoms in enumerate(frames):
        atoms.arrays["forces"][:] = force if number else 30 * force
        atoms.info["energy"] = 2 * energy * (-1) ** number
        if stress:
            atoms.set_cell([6, 6, 6]), atoms.set_pbc(True)
            atoms.info["stress"] = np.full(6, 0.01)
    return frames


def settled(folder, frames, *overrides):
    """The config that the run records."""
    config = {"output": folder / "run", "data": {"train": samples.write(folder / "a.xyz", frames), "validation": 0}}
    hvdtrain.train(config | {"model": samples.TINY_MODEL, "training": {"epochs": 1}}, overrides)
    return yaml.safe_load((folder / "run/config.yaml").read_text())


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (frames_with(2.0, 0.1), {"huber_delta": 0.6, "energy": 5, "stress": 0}),
        (frames_with(1.0, 0.5, stress=True), {"huber_delta": 0.3, "energy": 3, "stress": 10}),
        (frames_with(0.001, 0.5), {"huber_delta": 0.01, "energy": 1, "stress": 0}),
    ],
)
def test_the_loss_follows_the_data_and_the_log_says_so(tmp_path, caplog, frames, expected):
    assert settled(tmp_path, frames)["loss"] == expected | {"kind": "huber", "forces": 1}
    assert f"loss.huber_delta: {expected['huber_delta']}" in caplog.text


def test_check_goes_by_the_defaults_that_the_run_will_have(tmp_path, capsys, caplog):
    data = {"train": str(samples.write(tmp_path / "a.xyz", frames_with(1, 0.1, stress=True)))}
    (tmp_path / "c.yaml").write_text(json.dumps({"output": str(tmp_path / "run"), "data": data}))
    assert cli.main(["check", str(tmp_path / "c.yaml")]) == 0
    said = capsys.readouterr().out + caplog.text
    assert "loss.stress: 10" in said
    assert "not learnt" not in said


def test_keys_that_are_set_win_and_the_rate_follows_the_optimizer(tmp_path, caplog):
    config = settled(
        tmp_path, frames_with(1, 0.1, True), "optimizer.name=muon", "loss.stress=0", "model.radial_basis=9"
    )
    assert config["optimizer"] == {"name": "muon", "lr": 0.01, "relative": False, "weight_decay": 0}
    assert (config["loss"]["stress"], config["model"]["radial_basis"]) == (0, 9)
    assert "not learnt" in caplog.text


@pytest.mark.parametrize(("few_atoms", "cutoff", "expected"), [(41, 3.5, 5), (41, 6.5, 7), (41, 12, 8), (40, 3.5, 8)])
def test_few_atoms_get_fewer_radial_functions(tmp_path, monkeypatch, few_atoms, cutoff, expected):
    monkeypatch.setattr(defaults, "_FEW_ATOMS", few_atoms)
    assert settled(tmp_path, frames_with(1, 0.1), f"model.cutoff={cutoff}")["model"]["radial_basis"] == expected


@pytest.mark.parametrize(
    ("periodic", "override", "larger"),
    [
        (False, "seed=0", True),
        (False, "training.budget=9m", False),
        (False, "model.layers=1", False),
        (True, "seed=0", False),
    ],
)
def test_a_long_budget_on_molecules_gets_a_model_that_converges_further(
    tmp_path, monkeypatch, periodic, override, larger
):
    monkeypatch.setattr(defaults, "_VERY_FEW_ATOMS", 0)  # that rule would choose the same envelope
    data = {"train": samples.write(tmp_path / "a.xyz", frames_with(1, 0.1, periodic))}
    config = load_config({"output": tmp_path / "run", "data": data, "training": {"budget": "10m"}}, [override])
    start = StartingPoint(config, None)
    start.dataset(SingleProcess())
    model = start.config.model
    assert (model.l_max, model.options) == ((3, {"envelope_order": 3}) if larger else (2, {}))


@pytest.mark.parametrize(
    ("limit", "override", "smooth"), [(41, "seed=0", True), (40, "seed=0", False), (41, "model.cutoff=4", False)]
)
def test_very_few_atoms_get_smooth_radial_functions(tmp_path, monkeypatch, limit, override, smooth):
    monkeypatch.setattr(defaults, "_VERY_FEW_ATOMS", limit)
    data = {"train": samples.write(tmp_path / "a.xyz", frames_with(1, 0.1)), "validation": 0}
    start = StartingPoint(load_config({"output": tmp_path / "run", "data": data}, [override]), None)
    start.dataset(SingleProcess())
    model = start.config.model
    expected = (4, [32], {"envelope_order": 3}) if smooth else (5, [64, 64], {})
    assert (model.radial_basis, model.radial_hidden, model.options) == expected


def test_a_resumed_run_keeps_what_was_chosen(tmp_path, monkeypatch):
    before = settled(tmp_path, frames_with(1, 0.1))
    monkeypatch.setitem(defaults._RATES, "soap", 0.5)
    assert settled(tmp_path, frames_with(1, 0.1), "training.epochs=2")["optimizer"] == before["optimizer"]
    assert harness.status(tmp_path / "run")["epoch"] == 2


def test_rank_counts_and_a_restart_agree_over_100_steps(tmp_path):
    data = {"train": str(samples.write(tmp_path / "a.xyz", copper_gold_frames(55, seed=0)))}
    config = {"output": str(tmp_path / "one"), "dtype": "float64", "device": "cpu", "data": data}
    config["training"] = {"epochs": 20}
    assert hvdtrain.train(config).step >= 100
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"output": str(run := tmp_path / "many")}))
    job = harness.python_job(3, "hvdtrain", tmp_path / "c.yaml")
    harness.wait_until(lambda: (run / "model.safetensors").exists())
    (run / "STOP").touch()
    job.finish()
    assert harness.status(run)["state"] == "stopped"
    harness.python_job(2, "hvdtrain", tmp_path / "c.yaml").finish()
    harness.assert_same_run(run, tmp_path / "one", 1e-6)
