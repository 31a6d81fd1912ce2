"""Committees, selecting frames, the validation split between rounds, weights, and comparing runs."""

import copy
import json
import re
import shutil
import subprocess
from pathlib import Path

import ase.io
import numpy as np
import pytest

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.config.loading import load_config
from hvdtrain.data.dataset import load_dataset
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.evaluation import committee
from hvdtrain.evaluation.selection import farthest_first
from hvdtrain.runtime.ranks import SingleProcess
from tests import harness, samples
from tests.conftest import ROOT
from tests.programs import squeezed_md


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("committee")
    train, test = (samples.write(folder / f"{n}.xyz", copper_gold_frames(n, n)) for n in (40, 3))
    sections = {"data": {"train": train, "validation": 0.2, "test": test}, "training": {"epochs": 4}}
    return [hvdtrain.train(samples.config("", folder / f"seed-{seed}", seed=seed, **sections)) for seed in range(3)]


@pytest.fixture(scope="module")
def runs(outcomes):
    return [str(outcome.model.parent) for outcome in outcomes]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Without labels. Frames 7, 20 and 33 are far from the training frames, and each has a twin and a near twin."""
    frames = [atoms.copy() for atoms in copper_gold_frames(150, 5)]
    for number in (7, 20, 33):
        frames[number].rattle(0.35, seed=number)
        frames[number + 1], frames[number + 2] = frames[number].copy(), frames[number].copy()
        frames[number + 2].rattle(1e-3, seed=0)
    for number, atoms in enumerate(frames):
        atoms.info = {"number": number, "note": 'a "b" c', "dipole": np.array([1.5, 2, 3]), "settings": {"k": [1, 2]}}
        atoms.set_tags(np.arange(len(atoms)))
    return samples.write(tmp_path_factory.mktemp("pool") / "pool.xyz", frames)


def select(models, pool, count, output, *more):
    return main(["select", *models, "--from", str(pool), "--count", str(count), "--output", str(output), *more])


def test_a_committee_gives_the_mean_and_each_atoms_spread(runs, tmp_path):
    atoms = copper_gold_frames(1, 9)[0]
    members = [hvdtrain.Calculator(run, "cpu") for run in runs]
    atoms.calc = copy.deepcopy(hvdtrain.Calculator(runs, "cpu"))
    for name in ("energy", "energies", "forces", "stress", "stresses"):
        expected = np.mean([member.get_property(name, atoms) for member in members], axis=0)
        harness.assert_close(atoms.calc.get_property(name, atoms), expected, 1e-12)
    distances = [np.linalg.norm(member.get_forces(atoms) - atoms.get_forces(), axis=1) for member in members]
    harness.assert_close(atoms.calc.results["forces_std"], np.sqrt(np.mean(np.square(distances), axis=0)), 1e-12)
    assert atoms.calc.results["energy_std"] == pytest.approx(np.std([m.get_potential_energy(atoms) for m in members]))
    assert atoms.get_properties(["energy"])["energy"] == atoms.get_potential_energy()
    for name in ("out.xyz", "out.traj"):
        ase.io.write(tmp_path / name, atoms)
        harness.assert_close(ase.io.read(tmp_path / name).get_forces(), atoms.get_forces(), 1e-7)
    with pytest.raises(hvdtrain.InputError, match="empty"):
        hvdtrain.Calculator([])


@pytest.mark.parametrize("members", [1, 3])
def test_the_strange_frames_are_picked_once_each_and_keep_their_info(runs, pool, tmp_path, members):
    assert select(runs[:members], pool, 8, tmp_path / "picks.xyz") == 0
    picks, frames = ase.io.read(tmp_path / "picks.xyz", ":"), ase.io.read(pool, ":")
    numbers = [atoms.info["number"] for atoms in picks]
    assert len(set(numbers)) == 8 and [len({n, n + 1, n + 2} & set(numbers)) for n in (7, 20, 33)] == [1, 1, 1]
    for number, atoms in zip(numbers, picks, strict=True):
        assert atoms == frames[number] and atoms.get_tags().tolist() == list(range(len(atoms)))
        assert atoms.info.pop("selected_from") == f"{pool}, frame {number}" and atoms.info.pop("uncertainty") > 0
        assert frames[number].calc.results.keys() == {"dipole"} and atoms.calc is None
        np.testing.assert_equal(atoms.info, frames[number].info)


@pytest.mark.full
def test_three_ranks_pick_the_same_frames(runs, pool, tmp_path):
    options = ["--set", "training.max_edges=1000"]
    select(runs, pool, 30, tmp_path / "one.xyz", *options)
    arguments = [*runs, "--from", pool, "--count", 30, "--output", tmp_path / "three.xyz", *options]
    harness.python_job(3, "hvdtrain", "select", *arguments).finish()
    assert (tmp_path / "three.xyz").read_text() == (tmp_path / "one.xyz").read_text()


def test_labelled_frames_and_their_like_are_passed_over(runs, pool, tmp_path):
    labelled = samples.write(tmp_path / "labelled.xyz", ase.io.read(pool, 7))
    assert select(runs, pool, 8, tmp_path / "picks.xyz", "--labelled", str(labelled)) == 0
    assert not {7, 8, 9} & {atoms.info["number"] for atoms in ase.io.read(tmp_path / "picks.xyz", ":")}


def test_frames_of_another_format_are_copied_and_nothing_is_overwritten(runs, tmp_path, capsys, caplog):
    frames = copper_gold_frames(3, 1)
    ase.io.write(tmp_path / "md.traj", frames)
    assert select(runs[:1], tmp_path / "md.traj", 5, tmp_path / "picks.xyz") == 0 and "All are taken" in caplog.text
    for atoms in ase.io.read(tmp_path / "picks.xyz", ":"):
        original = frames[int(atoms.info["selected_from"][-1])]
        assert atoms == original
        assert original.calc is not None and atoms.calc is None
    assert select(runs[:1], tmp_path / "md.traj", 1, tmp_path / "picks.xyz") == 2
    assert "would overwrite" in capsys.readouterr().err and len(ase.io.read(tmp_path / "picks.xyz", ":")) == 3


def test_each_pick_has_the_largest_product_of_uncertainty_and_distance():
    points, uncertainty = np.float32([[0], [1], [4], [10]]), np.array([5, 4.5, 2, 0.3])
    assert farthest_first(uncertainty, points, points[:0], 3).tolist() == [0, 2, 1]
    assert farthest_first(uncertainty, points, np.float32([[0.2]]), 2).tolist() == [2, 1]


def validation_energies(files, **keys):
    config = load_config({"output": "-", "seed": keys.pop("seed", 0), "data": {"train": files, **keys}})
    return set(load_dataset(config, SingleProcess()).validation.column("energy").round(6))


def test_a_frames_side_depends_on_its_content_and_the_split_seed_alone(tmp_path):
    frames = copper_gold_frames(300, 2)
    old, new = samples.write(tmp_path / "old.xyz", frames[:200]), samples.write(tmp_path / "new.xyz", frames[200:])
    mixed = samples.write(tmp_path / "mixed.xyz", frames[::-1] + frames[:50])
    first = validation_energies([old])
    assert 10 <= len(first) <= 32
    assert validation_energies([new, old], seed=5) == first | validation_energies([new]) == validation_energies([mixed])
    assert len(first & validation_energies([old], split_seed=1)) < len(first) / 2
    assert first < validation_energies([old], validation=0.3)
    assert len(validation_energies([old], validation=1e-9)) == 1


def test_the_documented_command_trains_on_without_validating_on_trained_frames(runs, tmp_path, monkeypatch):
    config = json.dumps(samples.config("", runs[0], data={"validation": 0.2, "test": []}, training={"epochs": 1}))
    (tmp_path / "config.yaml").write_text(config)
    old, new = f"{runs[0]}/../40.xyz", samples.write(tmp_path / "new.xyz", copper_gold_frames(20, 7))
    monkeypatch.chdir(tmp_path)
    assert main(["config.yaml", "output=next", f"model.init_from={runs[0]}", f"data.train=[{old}, {new}]"]) == 0
    files = json.loads((tmp_path / "next/validation.json").read_text())["files"]
    assert files[old]["frames"] == json.loads((tmp_path / runs[0] / "validation.json").read_text())["frames"]


def test_weights_by_config_type_and_by_file_multiply_a_frames_own(tmp_path):
    def run(name, explicit, **data):
        frames = copper_gold_frames(12, 3)
        for number, atoms in enumerate(frames):
            atoms.info = {"config_type": ("bulk", "300", "hot")[number % 3], "weight": 1.0 + number % 2}
            if explicit:
                atoms.info["weight"] *= (1, 4, 0.25)[number % 3] * (3 if number < 5 else 1)
        (tmp_path / name).mkdir(exist_ok=True)
        files = [samples.write(tmp_path / name / f"{n}.xyz", part) for n, part in enumerate([frames[:5], frames[5:]])]
        data |= {"train": files, "validation": 0.3, "test": []}
        config = samples.config("", tmp_path / name / "run", data=data, training={"epochs": 2})
        return hvdtrain.train(config).model.parent

    weights = {"config_type_weights": {300: 4, "hot": 0.25}, "per_file": {"0.xyz": {"weight": 3}}}
    harness.assert_same_run(run("config", False, **weights), run("keys", True), 1e-12)
    with pytest.raises(hvdtrain.InputError, match=r"Cannot resume .*'weight': 2"):
        run("config", False, **weights | {"per_file": {"0.xyz": {"weight": 2}}})
    with pytest.raises(hvdtrain.InputError, match=r"has Hot, but no frame .* bulk, 300, hot"):
        run("misspelt", False, config_type_weights={"Hot": 2})


def test_train_returns_the_saved_models_errors(outcomes):
    run, errors = outcomes[0].model.parent, outcomes[0].errors
    assert errors["validation"] == min(harness.records(run, "validation"), key=lambda record: record["loss"])
    file, record = errors["test"].popitem()
    calculator = hvdtrain.Calculator(run, "cpu")
    differences = np.vstack([calculator.get_forces(atoms) - atoms.get_forces() for atoms in ase.io.iread(file)])
    assert record["forces_rmse"] == pytest.approx(np.sqrt(np.mean(differences**2)))


def test_compare_shows_what_differs_with_errors_and_time(outcomes, runs, unbroken, capsys, caplog, tmp_path):
    assert main(["compare", *runs, "--json"]) == 0
    comparison = json.loads(capsys.readouterr().out)
    assert [run["settings"] for run in comparison["runs"]] == [{"seed": seed} for seed in range(3)]
    assert [run["validation"] for run in comparison["runs"]] == [outcome.errors["validation"] for outcome in outcomes]
    assert comparison["runs"][0]["seconds"] == sum(record["seconds"] for record in harness.records(tmp_path / runs[0]))
    assert "other validation frames" not in caplog.text
    assert main(["compare", runs[0], str(unbroken)]) == 0 and "other validation frames" in caplog.text
    text = capsys.readouterr().out
    assert "not comparable" in text and comparison["same_validation"]
    assert "training.epochs" in text and f"{1000 * outcomes[0].errors['validation']['forces_rmse']:.2f}" in text
    assert main(["compare", runs[0], str(tmp_path)]) == 2


def squeezed(factor):
    atoms = copper_gold_frames(1, 9)[0].copy()
    atoms.set_cell(factor * atoms.cell.array, scale_atoms=True)
    return atoms


def test_a_committees_spread_keeps_growing_inside_the_repulsive_core(runs):
    calculator, spreads = hvdtrain.Calculator(runs, "cpu"), []
    for factor in (1, 0.8, 0.7, 0.7 - 1e-6, 0.6, 0.5):
        spreads.append([np.max(calculator.get_property(name, squeezed(factor))) for name in committee.SPREADS])
    assert np.isfinite(spreads).all() and (np.diff(spreads, axis=0) > 0).all() and min(spreads[1]) > 10
    assert spreads[3] == pytest.approx(spreads[2], rel=1e-4)


@pytest.mark.parametrize("members", [1, 3])
def test_a_frame_inside_the_repulsive_core_is_the_most_uncertain(runs, tmp_path, members):
    frames = [atoms.copy() for atoms in copper_gold_frames(6, 5)]
    pool = samples.write(tmp_path / "pool.xyz", [*frames, squeezed(0.65)])
    assert select(runs[:members], pool, 7, tmp_path / "picks.xyz") == 0
    first, *others = ase.io.read(tmp_path / "picks.xyz", ":")
    assert first.info["selected_from"].endswith("frame 6")
    assert first.info["uncertainty"] > max(atoms.info["uncertainty"] for atoms in others)


def test_a_committee_of_one_model_twice_is_refused(runs, pool, tmp_path, capsys):
    assert select([runs[0], f"{runs[0]}/model.safetensors"], pool, 2, tmp_path / "picks.xyz") == 2
    assert "same weights" in capsys.readouterr().err and not (tmp_path / "picks.xyz").exists()


def blocks_of_the_manual(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/active-learning.md").read_text(), re.DOTALL)


def test_the_manuals_exploration_writes_frames_without_labels(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, run in enumerate(runs):
        shutil.copytree(run, f"runs/round-1/{seed}")
    start = squeezed(1)
    start.info["REF_energy"], start.arrays["REF_forces"] = -3.0, np.ones((len(start), 3))
    samples.write("first.xyz", start)
    (script,) = blocks_of_the_manual("python")
    exec(script.replace("range(1000)", "range(2)"), {})
    explored = ase.io.read("explored.xyz", ":")
    assert len(explored) == 2
    for atoms in explored:
        assert (atoms.calc, atoms.info, set(atoms.arrays)) == (None, {}, {"numbers", "positions"})


def run_commands(script):
    """A shell works out the script's commands, and this process runs them, which saves starting one for each."""
    listing = subprocess.check_output(["sh", "-c", 'hvdtrain() { printf "%s\\t" "$@"; echo; }\n' + script], text=True)
    for line in listing.splitlines():
        if not line.startswith("compare"):  # its pattern matches nothing yet
            assert main(line.split("\t")[:-1]) == 0


@pytest.mark.full
def test_the_manuals_committee_has_one_schedule_in_each_round(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.write("first.xyz", copper_gold_frames(12, 0))
    Path("dft-2").mkdir()
    samples.write("dft-2/new.xyz", copper_gold_frames(4, 1))
    (config,) = blocks_of_the_manual("yaml")
    committee_script, *_, next_round = blocks_of_the_manual("sh")
    Path("config.yaml").write_text(config.replace("30m", "1s") + f"model: {json.dumps(samples.TINY_MODEL)}\n")
    for number, script in ((1, committee_script), (2, next_round)):
        run_commands(script)
        members = [harness.records(Path(f"runs/round-{number}/{seed}"), "train") for seed in range(3)]
        assert len({tuple((record["step"], record["lr"]) for record in records) for records in members}) == 1
        assert len({records[-1]["loss"] for records in members}) == 3


@pytest.mark.full
def test_two_ranks_give_the_same_spread_and_say_once_that_the_core_acted(runs, tmp_path):
    job = harness.python_job(2, "tests.programs.squeezed_md", tmp_path, *runs[:2]).finish()
    assert job.stderr.count("The repulsive core has acted") == 1
    atoms = squeezed_md.structure()
    spread = hvdtrain.Calculator(runs[:2], "cpu").get_property("forces_std", atoms)
    assert spread[-1] > 100
    for rank in range(2):
        harness.assert_close(json.loads((tmp_path / f"{rank}.json").read_text()), spread)
