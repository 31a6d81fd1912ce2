"""One structure split over real ranks gives what one process gives: in training, in `evaluate` and in ASE."""

import json
import shutil
import time

import ase.io
import numpy as np
import pytest
from ase.build import bulk

import hvdtrain
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.geometry.regions import assign_regions
from tests import harness
from tests.programs import own_models, split_jobs
from tests.split_samples import awkward_structures


@pytest.fixture(scope="module")
def alone(sample_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    harness.python_job(None, "tests.programs.split_jobs", sample_data, folder).finish()
    return folder


@pytest.fixture(scope="module", params=[2, 3, 4])
def split(request, alone, sample_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    job = harness.python_job(request.param, "tests.programs.split_jobs", sample_data, folder).finish()
    return folder, request.param, job


def read(path):
    return json.loads(path.read_text())


def test_training_gives_the_same_weights_and_metrics(split, alone, sample_data):
    edges = [
        2 * len(find_pairs(a.positions, a.cell.array, a.pbc, 3.5).atoms)
        for a in ase.io.iread(sample_data / "seven.xyz")
    ]
    assert min(edges) < 130 < max(edges)
    harness.assert_same_run(split[0] / "run", alone / "run", 1e-9)
    harness.assert_close(read(split[0] / "run/validation.json"), read(alone / "run/validation.json"), 1e-9)


def test_a_split_run_resumes_on_one_process(split, alone, sample_data, tmp_path):
    run = shutil.copytree(split[0] / "stopped", tmp_path / "run")
    assert harness.status(run)["step"] == 2
    hvdtrain.train(split_jobs.config(sample_data, run), ["training.split_above=null"])
    harness.assert_same_run(run, alone / "run", 1e-9)


def test_evaluate_gives_the_same_errors_and_predictions(split, alone):
    harness.assert_close(read(split[0] / "evaluated0.json"), read(alone / "evaluated0.json"), 1e-9)
    ours, theirs = ([atoms.get_forces() for atoms in ase.io.iread(folder / "out.xyz")] for folder in (split[0], alone))
    harness.assert_close(ours, theirs, 2e-8)  # the file has eight decimals


def test_every_rank_of_an_ase_script_gets_the_results_for_rank_0s_atoms(split, alone):
    (folder, ranks, _), expected = split, read(alone / "calculated0.json")
    assert "atoms 7 and 40, 0 Å apart" in expected["refusal"]
    for rank in range(ranks):
        harness.assert_close(read(folder / f"calculated{rank}.json"), expected, 1e-9)


@pytest.mark.parametrize("split", [3], indirect=True)
def test_both_networks_and_both_kernels_give_the_same_gradients_for_awkward_structures(split):
    assert split[2].stdout.count("compared 32") == 3


def test_per_atom_stress_sums_to_the_stress_and_is_that_of_each_atoms_surroundings(alone):
    calculator, atoms = hvdtrain.Calculator(alone / "run", "cpu"), awkward_structures()["triclinic"]
    stresses = calculator.get_property("stresses", atoms)
    harness.assert_close(stresses.sum(0), calculator.get_stress(atoms), 1e-13)
    harness.assert_close(
        calculator.get_property("stresses", atoms.repeat((2, 1, 1)))[len(atoms) :], stresses / 2, 1e-13
    )
    assert stresses.std(0).min() > 1e-8


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_regions_have_about_equal_edges_where_the_density_differs(ranks):
    dense, sparse = bulk("Cu", a=3.4, cubic=True).repeat((6, 6, 6)), bulk("Cu", a=5.1, cubic=True).repeat((12, 4, 4))
    sparse.translate([20.4, 0, 0])
    atoms = dense + sparse
    atoms.cell[0, 0] = 120  # with vacuum
    atoms.rattle(0.2, seed=0)
    owners = assign_regions(atoms.positions, atoms.cell.array, atoms.pbc, 5.0, ranks)
    pairs = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 5.0).atoms
    costs = np.bincount(owners[pairs.ravel()]) + 6 * np.bincount(owners)
    assert costs.max() < 1.15 * costs.mean() and np.bincount(owners).max() > 1.2 * len(atoms) / ranks


def test_a_factorys_model_is_refused_with_the_reason(sample_data, tmp_path):
    config = own_models.config(sample_data, tmp_path / "run")
    with pytest.raises(hvdtrain.InputError, match=r"training.split_above .* exchange features .* Remove that key"):
        hvdtrain.train(config, ["training.split_above=100"])
    model = hvdtrain.train(config, ["training.epochs=1"]).model
    with pytest.raises(hvdtrain.InputError, match=r"distributed=True .* is a factory's"):
        hvdtrain.Calculator(model, "cpu", trust_code=True, distributed=True)


@pytest.mark.full
def test_a_rank_that_is_killed_while_the_other_waits_for_its_features_ends_the_job(alone, sample_data, tmp_path):
    config = split_jobs.config(sample_data, tmp_path / "run")
    config["training"]["split_above"] = 1
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    job = harness.python_job(2, "tests.programs.troubled", "die", tmp_path / "c.yaml").finish(1, timeout=120)
    status = harness.status(tmp_path / "run")
    assert (status["state"], status["step"]) == ("failed", 2) and "Another rank has failed, was killed" in job.stderr
    assert time.time() - (tmp_path / "run/config.yaml").stat().st_mtime < 60  # the timeout is 600 s
    harness.wait_until(lambda: not job.processes(), timeout=15)
