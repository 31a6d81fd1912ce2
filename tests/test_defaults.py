"""What a config of two lines gets."""

import dataclasses
import json

import ase.io
import numpy as np
import pytest
import yaml
from ase.build import bulk

import hvdtrain
from hvdtrain import cli
from hvdtrain.config.loading import load_config
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.training import defaults
from hvdtrain.training.new_run import plan_new_run
from hvdtrain.training.optim.schedule import Schedule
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
        (frames_with(2.0, 0.1), {"huber_delta": 0.6, "energy": 300, "stress": 0}),
        (frames_with(1.0, 0.5, stress=True), {"huber_delta": 0.3, "energy": 220, "stress": 10}),
        (frames_with(0.001, 0.5), {"huber_delta": 0.01, "energy": 1, "stress": 0}),
    ],
)
def test_the_loss_follows_the_data_and_the_log_says_so(tmp_path, caplog, frames, expected):
    assert settled(tmp_path, frames)["loss"] == expected | {"kind": "huber", "forces": 1}
    assert f"loss.huber_delta: {expected['huber_delta']}" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "first", "last"),
    [((), 2, 300), (["loss.energy=7"], 7, 7), (["loss.kind=mse"], 5, 5), (["second_stage.start=0.5"], 5, 5)],
)
def test_the_energys_weight_rises_late_unless_the_user_sets_the_balance(tmp_path, overrides, first, last):
    config = chosen(tmp_path, frames_with(2.0, 0.1), *overrides)
    weights = [
        config.loss.energy * Schedule(config.schedule).energy_fraction(step, 1000) for step in (0, 499, 999, 2000)
    ]
    assert weights == pytest.approx([first, first ** (7 / 8) * last ** (1 / 8), last, last], rel=0.01)


@pytest.mark.parametrize("key", ["parity=true", "radial_knots=null", "self_connections=null", "options.norm=true"])
def test_a_key_of_another_packages_form_gives_the_original_nequip_and_clashes_with_a_preset(tmp_path, key):
    model = chosen(tmp_path, frames_with(1, 0.1), f"model.{key}").model
    assert (model.preset, model.layers, model.products, model.radial_decay) == (None, 4, 1, False)
    if "self_connections" not in key:
        config = chosen(tmp_path, frames_with(1, 0.1), f"model.{key}", "model.preset=fast")
        with pytest.raises(hvdtrain.InputError, match=r"does not work with .* model\.preset: null"):
            Recipe.from_config(config, ["Cu"], 10).build()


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
    assert [config["optimizer"][key] for key in ("name", "lr", "weight_decay")] == ["muon", 0.01, 0]
    assert (config["loss"]["stress"], config["model"]["radial_basis"]) == (0, 9)
    assert "not learnt" in caplog.text


def chosen(folder, frames, *overrides):
    """The config that a run would start with."""
    data = {"train": samples.write(folder / "a.xyz", frames), "validation": 0}
    return plan_new_run(load_config({"output": folder / "run", "data": data}, overrides), SingleProcess()).config


@pytest.mark.parametrize("override", ["model.cutoff=5.0", "training.budget=599s", "training.budget=10m", "seed=0"])
def test_neither_the_data_nor_the_budget_chooses_the_network(tmp_path, override):
    molecules, crystals = frames_with(1, 0.1), copper_gold_frames(60, seed=0)
    assert chosen(tmp_path, molecules, override).model.model_dump() == chosen(tmp_path, crystals).model.model_dump()


@pytest.mark.parametrize("name", ["nequip", "mace"])
def test_presets_rise_in_size_and_other_keys_override_them(tmp_path, name):
    sizes = []
    for preset in ("fast", "balanced", "accurate"):
        config = chosen(tmp_path, frames_with(1, 0.1), f"model.name={name}", f"model.preset={preset}")
        sizes.append(sum(weights.numel() for weights in Recipe.from_config(config, ["Cu"], 10).build().parameters()))
    assert sizes[0] < sizes[1] < sizes[2]
    config = chosen(tmp_path, frames_with(1, 0.1), f"model.name={name}", "model.preset=accurate", "model.l_max=1")
    assert config.model.l_max == 1


@pytest.mark.parametrize("override", ["model.name=some.module:factory", "model.init_from=first"])
def test_a_preset_that_could_have_no_effect_is_refused(tmp_path, override):
    with pytest.raises(hvdtrain.InputError, match=r"remove model\.preset"):
        chosen(tmp_path, frames_with(1, 0.1), "model.preset=fast", override)


@pytest.mark.parametrize(("frames", "epochs", "batch", "warmup"), [(8, 1, 2, 0), (8, 10, 2, 8), (60, 100, 10, 20)])
def test_the_batch_and_the_warm_up_fit_the_data(tmp_path, frames, epochs, batch, warmup):
    config = chosen(tmp_path, copper_gold_frames(frames, seed=0), f"training.epochs={epochs}")
    assert (config.training.batch_size, config.schedule.warmup_steps) == (batch, warmup)


@pytest.mark.parametrize("seed", range(3))
def test_five_steps_on_crystals_of_many_elements_do_not_wreck_the_model(tmp_path, real_data, seed):
    """Few batches have each element, and the run is too short for a warm-up."""
    crystals = sorted(ase.io.read(real_data / "materials/mptrj-random-1k.xyz", ":300"), key=len)[:20]
    ase.io.write(tmp_path / "crystals.xyz", crystals)
    data = {"train": tmp_path / "crystals.xyz", "validation": 0}
    hvdtrain.train({"output": tmp_path / "run", "seed": seed, "data": data, "training": {"epochs": 1}})
    calculator = hvdtrain.Calculator(tmp_path / "run")
    errors = [(calculator.get_potential_energy(a) - a.get_potential_energy()) / len(a) for a in crystals]
    assert np.abs(errors).max() < 100  # eV/atom; one long step makes it astronomical


def dimers(count):
    return [samples.labelled(samples.dimer(2 + n / count), np.random.RandomState(n)) for n in range(count)]


@pytest.mark.parametrize(
    ("count", "side", "cells", "batch"),
    [(176, 3.6, 1, 10), (177, 3.6, 1, 16), (800, 3.6, 1, 64), (800, 20, 1, 16), (800, None, 1, 16), (300, 3.6, 5, 16)],
)
def test_the_batch_grows_with_the_frames_and_more_slowly_for_molecules_or_large_frames(
    tmp_path, count, side, cells, batch
):
    random, frames = np.random.RandomState(0), []
    for _ in range(count):
        atoms = bulk("Cu", a=3.6, cubic=True).repeat(cells)
        atoms.rattle(0.05, rng=random)
        atoms.cell, atoms.pbc = [(side or 0) * cells] * 3, side is not None
        frames.append(samples.labelled(atoms, random))
    assert chosen(tmp_path, frames).training.batch_size == batch


def test_only_a_new_built_in_model_of_hot_cells_has_a_ridge_which_many_atoms_weaken(tmp_path, unbroken, monkeypatch):
    crystals = frames_with(3.0, 0.1)
    for atoms in crystals:
        atoms.set_cell([5, 5, 5]), atoms.set_pbc(True)
    ridge = chosen(tmp_path, crystals).optimizer.ridge
    assert ridge == 1.5e-5
    assert chosen(tmp_path, frames_with(3.0, 0.1)).optimizer.ridge == 0
    assert chosen(tmp_path, copper_gold_frames(20, seed=0)).optimizer.ridge == 0
    own_network = "model.name=tests.programs.own_models:PairNetwork"
    for other in (f"model.init_from={unbroken}", own_network, "optimizer.name=adam", "loss.kind=mse"):
        assert chosen(tmp_path, crystals, other).optimizer.ridge == 0
    monkeypatch.setattr(defaults, "_MOST_ATOMS_WITH_FULL_RIDGE", sum(map(len, crystals)) / 3)
    assert chosen(tmp_path, crystals).optimizer.ridge == pytest.approx(ridge / 3)


def test_the_bond_length_is_that_of_the_frames_with_most_of_the_atoms(tmp_path):
    random = np.random.RandomState(0)
    small = [bulk("Cu", a=3.6 + n / 100) for n in range(9)]
    large = bulk("Cu", a=2.2 * 2**0.5).repeat(3)
    settled(tmp_path, [samples.labelled(atoms, random) for atoms in [*small, large]], "model.radial_decay=true")
    assert SavedModel.read(tmp_path / "run").recipe.settings["bond_length"] == 2.2


def test_auto_is_the_default_batch(tmp_path):
    frames = dimers(1200)
    assert chosen(tmp_path, frames).training.batch_size == 24
    assert chosen(tmp_path, frames, "training.batch_size=auto") == chosen(tmp_path, frames)
    assert chosen(tmp_path, frames, "model.name=tests.programs.own_models:PairNetwork").training.batch_size == 10
    with pytest.raises(hvdtrain.InputError, match=r"training\.batch_size must be auto, or a whole number"):
        chosen(tmp_path, frames, "training.batch_size=large")


def test_the_optimizer_follows_a_batch_that_the_user_sets_and_set_keys_win(tmp_path):
    frames = dimers(500)
    usual, large = (chosen(tmp_path, frames, f"training.batch_size={size}") for size in (10, 80))
    assert (usual.optimizer.lr, usual.optimizer.betas, usual.optimizer.refresh_every) == (0.035, None, 10)
    assert (large.optimizer.lr, large.optimizer.betas, large.optimizer.refresh_every) == (0.07, [0.9, 0.9], 1)
    shrinkages = [c.optimizer.lr * c.optimizer.weight_decay / c.training.batch_size for c in (usual, large)]
    assert shrinkages[0] == pytest.approx(shrinkages[1])
    assert large.training.ema_decay < usual.training.ema_decay
    assert chosen(tmp_path, frames, "training.batch_size=80", "optimizer.lr=0.001").optimizer.lr == 0.001


def test_a_large_batch_is_cut_into_micro_batches(tmp_path):
    frames = copper_gold_frames(60, seed=0)
    assert chosen(tmp_path, frames).training.max_edges is None
    assert chosen(tmp_path, frames, "training.batch_size=1000").training.max_edges == 100_000


def test_check_gives_the_batch_and_the_ranks_that_would_pay(tmp_path, capsys):
    """The frames are alike, so no more ranks than frames can pay, and large frames hide a step's fixed cost."""
    random = np.random.RandomState(0)
    frames = [samples.labelled(samples.crystal(random, (4, 4, 4)), random) for _ in range(24)]
    data = {"train": str(samples.write(tmp_path / "a.xyz", frames)), "validation": 0}
    (tmp_path / "c.yaml").write_text(json.dumps({"output": str(tmp_path / "run"), "data": data}))

    def check(*overrides):
        assert cli.main(["check", str(tmp_path / "c.yaml"), *overrides, "--json"]) == 0
        report = json.loads(capsys.readouterr().out)["train"]
        return report["batch_size"], report["useful_ranks"]

    assert check("training.batch_size=1") == (1, 1)
    assert check("training.batch_size=1", "training.split_above=100")[1] > 1
    batch_size, useful_ranks = check()
    assert batch_size == 6
    assert 6 <= useful_ranks < 10


def test_the_huber_loss_of_an_imported_model_follows_the_data(tmp_path, unbroken):
    dataclasses.replace(SavedModel.read(unbroken), origin={"source": "SevenNet"}).write(tmp_path / "imported")
    start = frames_with(2.0, 0.1), f"model.init_from={tmp_path}/imported"
    assert chosen(tmp_path, *start).loss.kind == "mae"
    assert chosen(tmp_path, *start, "loss.kind=huber").loss.huber_delta == 0.6


def test_a_resumed_run_keeps_what_was_chosen(tmp_path, monkeypatch):
    before = settled(tmp_path, frames_with(1, 0.1))
    monkeypatch.setitem(defaults._RATES, "soap", 0.5)
    assert settled(tmp_path, frames_with(1, 0.1), "training.epochs=2")["optimizer"] == before["optimizer"]
    assert harness.status(tmp_path / "run")["epoch"] == 2


@pytest.mark.full
@pytest.mark.parametrize("optimizer", [{}, {"ridge": 1.5e-5}], ids=["defaults", "ridge"])
def test_rank_counts_and_a_restart_agree_over_100_steps(tmp_path, optimizer):
    data = {"train": str(samples.write(tmp_path / "a.xyz", copper_gold_frames(55, seed=0)))}
    config = {"output": str(tmp_path / "one"), "dtype": "float64", "device": "cpu", "data": data}
    config |= {"training": {"epochs": 20}, "optimizer": optimizer}
    assert hvdtrain.train(config).step >= 100
    (tmp_path / "c.yaml").write_text(json.dumps(config | {"output": str(run := tmp_path / "many")}))
    job = harness.python_job(3, "hvdtrain", tmp_path / "c.yaml")
    harness.wait_until(lambda: (run / "model.safetensors").exists())
    (run / "STOP").touch()
    job.finish()
    assert harness.status(run)["state"] == "stopped"
    harness.python_job(2, "hvdtrain", tmp_path / "c.yaml").finish()
    harness.assert_same_run(run, tmp_path / "one", 1e-6)
