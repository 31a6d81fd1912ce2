"""The report's trials, on models whose faults are known, and the manual's recipes for properties."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.evaluation.md_faults import Curve, Probes, Trajectory
from hvdtrain.models.saving import SavedModel
from hvdtrain.reporting import md_trials
from tests import harness, samples
from tests.conftest import ROOT


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    data = {"train": samples.write(folder / "$a$.xyz", copper_gold_frames(60, 0)), "validation": 0.1, "test": []}
    sections = {"data": data, "optimizer": {"name": "soap"}, "loss": {"stress": 100.0}, "training": {"epochs": 50}}
    return hvdtrain.train(samples.config("", folder / "run", **sections)).model.parent


def top_of_report(run, *options):
    assert main(["report", str(run), "--md-steps", "100", *options]) == 0
    return (run / "report.html").read_text().split("</style>")[1].partition("<table>")[0]


@pytest.mark.full
def test_a_sound_model_passes(run):
    assert "found nothing against MD" in top_of_report(run)
    assert re.findall("<h2>(Hot MD|Compression|Dimers)", (run / "report.html").read_text()) == [
        "Hot MD",
        "Compression",
        "Dimers",
    ]
    assert "not tried in MD" in top_of_report(run, "--md-steps", "0")


def test_holes_and_blow_ups_are_put_in_words_at_the_top(run, tmp_path):
    run, model = shutil.copytree(run, tmp_path / "run"), SavedModel.read(run)
    weights = {name: tensor for name, tensor in model.weights.items() if not name.startswith("core.")}
    weights["network.readout"] = -10 * weights["network.readout"]  # what was a wall now attracts
    replace(model, recipe=replace(model.recipe, core=False), weights=weights).write(run / "model.safetensors")
    top = top_of_report(run)
    assert all(words in top for words in ("Do not trust", "Blow-up: in MD from", "Hole: when", "Hole: as the dimer"))


def test_a_run_without_coverage_gets_it_from_its_training_command(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "coverage.json").unlink()
    assert "give its training command again" in top_of_report(copy)
    hvdtrain.train(copy / "config.yaml", [f"output={copy}"])
    assert (copy / "coverage.json").read_text() == (run / "coverage.json").read_text()


def test_a_bond_is_no_hole_but_a_fall_behind_a_barrier_is():
    r = np.linspace(0.3, 5, 200)
    morse = 5 * (1 - np.exp(-2.7 * (r - 1.21))) ** 2 - 5
    shapes = [morse, np.minimum(morse, 20 + 50 * r), np.where(r < 0.4, np.nan, morse), 4 * morse]
    faults = [Probes([Curve("O–O", ["O", "O"], r, energies, (2.2, 5))], 1, [], []).faults() for energies in shapes]
    assert [len(of_shape) for of_shape in faults] == [0, 1, 1, 1] and "not finite" in faults[2][0]


def test_a_dip_high_on_the_wall_says_how_high_it_lies():
    scales = np.array([0.5, 0.6, 0.7, 0.8, 1.0])
    curves = [Curve("a", ["Cu"], scales, np.array([50, bottom, 10, 4, 0.0]), (0.95, 1.1)) for bottom in (9, -3)]
    high, deep = (Probes([], 0, [curve], []).faults()[0] for curve in curves)
    assert high.endswith("falls by 1 eV/atom. It is still 9 eV/atom above the frame's own there.")
    assert deep.endswith("falls by 13 eV/atom.")


def test_a_drift_is_reported_and_a_collapse_ends_the_trial():
    drifting, collapsing = Trajectory("a", 8, 1000, 1.0), Trajectory("b", 8, 1000, 0.5)
    assert all(drifting.record(0.0, 0.1 + 0.01 * step, 1.0, 2.0, "Cu–Cu") for step in range(4))
    assert [collapsing.record(0.0, 0.1, r / 2, r, "Cu–Cu") for r in (2.0, 1.5, 0.8)] == [True, True, False]
    assert Probes([], 0, [], [drifting, collapsing]).faults() == [
        "Drift: in MD from a at 1000 K, the total energy moved by 30 meV/atom.",
        "Blow-up: in MD from b at 1000 K, Cu–Cu collapsed to 0.80 Å after 1 fs.",
    ]


@pytest.mark.full
def test_the_manuals_recipes_give_emts_properties_of_copper(run, tmp_path, monkeypatch):
    harness.require("phonopy")
    section = (ROOT / "docs/using-a-model.md").read_text().partition("## Properties")[2]
    first, *recipes = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "runs/first")
    ours, emt = {}, {}
    exec("\n".join([first, *recipes]), ours)
    labels = re.sub(r"hvdtrain.Calculator\(.*\)", "EMT()", first)
    exec("\n".join(["from ase.calculators.emt import EMT", labels, *recipes]), emt)
    # Two routes to one number, which holds the recipes to account whatever the model.
    for properties in (ours, emt):
        assert (properties["elastic"][0, 0] + 2 * properties["elastic"][0, 1]) / 3 == pytest.approx(
            properties["bulk_modulus"], rel=0.03
        )
        assert np.abs(properties["frequencies"][0]).max() < 0.01
    assert ours["volume"] == pytest.approx(emt["volume"], rel=0.03)
    np.testing.assert_allclose(ours["frequencies"][1:], emt["frequencies"][1:], rtol=0.2)


def test_the_top_of_the_report_has_the_caveats_and_is_then_not_all_clear(run):
    top = top_of_report(run, "--md-steps", "5")
    assert top.index("no free atoms of Cu, Au") < top.index("found nothing against MD") and "box good" not in top


def test_an_unbound_dimer_is_not_all_clear_unless_its_shells_are_closed():
    r = np.linspace(0.5, 5, 100)
    wall, morse = 100 * np.exp(-3 * r), 3 * (1 - np.exp(-1.5 * (r - 2.25))) ** 2 - 3
    compression = Curve("a", ["Si"], np.array([0.5, 1]), np.array([9.0, 0]), None)
    for symbol, energies, is_clear in (("Si", wall, False), ("Si", morse, True), ("Ar", wall, True)):
        dimer = Curve(f"{symbol}–{symbol}", [symbol, symbol], r, energies, None)
        probes = Probes([dimer], 1, [compression], [Trajectory("a", 8, 1000, 1.0)])
        assert ("box good" in md_trials.verdict(probes, has_caveats=False)) == is_clear
        assert ("unbound in the model: Si–Si" in md_trials.caveats_box([], probes)) != is_clear
