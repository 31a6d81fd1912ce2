"""`hvdtrain distill`, with a tiny teacher and synthetic frames."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.config.loading import load_config
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.models.saving import SavedModel
from tests import harness, samples

OPTIONS = ["--frames", "46", "--temperature", "600"]


def bare(atoms):
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)


def force_rmse(model, frames):
    calculator = hvdtrain.Calculator(model, "cpu")
    errors = np.vstack([calculator.get_forces(bare(atoms)) - atoms.get_forces() for atoms in frames])
    return np.square(errors).mean() ** 0.5


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Its training frames have no labels, and its test frames have EMT's."""
    folder = tmp_path_factory.mktemp("distill")
    train = samples.write(folder / "structures.xyz", [bare(atoms) for atoms in copper_gold_frames(6, 7)])
    test = samples.write(folder / "emt.xyz", copper_gold_frames(3, 8))
    content = samples.config("", folder / "run", data={"train": train, "validation": 0.2, "test": test})
    content["training"] |= {"epochs": 4}
    (folder / "config.yaml").write_text(json.dumps(content, default=str))
    return folder / "config.yaml"


@pytest.fixture(scope="module")
def run(emt_model, config):
    assert main(["distill", str(emt_model), str(config), *OPTIONS]) == 0
    return config.parent / "run"


@pytest.mark.parametrize(("name", "count"), [("given", 6), ("rattled", 23), ("md", 23), ("student-md", 5)])
def test_the_frames_differ_and_have_the_teachers_labels(run, emt_model, name, count):
    frames = ase.io.read(run / f"teacher/{name}.xyz", ":")
    assert len({atoms.get_potential_energy() for atoms in frames}) == count
    assert force_rmse(emt_model, frames) < 1e-6


def test_the_student_is_fast_unless_the_config_says_otherwise(run):
    model = load_config(run / "config.yaml").model
    assert model.preset == "fast" and model.features == samples.TINY_MODEL["features"]


def test_the_report_has_the_errors_against_the_teacher_and_the_labels(run, emt_model):
    report = json.loads((run / "distillation.json").read_text())
    own_md, labelled = ase.io.read(run / "teacher/student-md.xyz", ":"), ase.io.read(run.parent / "emt.xyz", ":")
    force_rms = np.square(np.vstack([atoms.get_forces() for atoms in own_md])).mean() ** 0.5
    assert report["labels"].keys() == {"test"}
    actual = [report["md"], report["labels"]["test"]["student"], report["labels"]["test"]["teacher"]]
    expected = [force_rmse(run, own_md), force_rmse(run, labelled), force_rmse(emt_model, labelled)]
    harness.assert_close([errors["forces_rmse"] for errors in actual], expected)
    harness.assert_close(report["md_force_rms"], force_rms)
    assert expected[0] < 0.5 * force_rms


def test_the_labels_are_kept_for_the_same_command_and_refused_for_another(
    run, emt_model, config, unbroken, capsys, caplog
):
    written = (run / "teacher/md.xyz").stat().st_mtime_ns
    assert main(["distill", str(emt_model), str(config), *OPTIONS]) == 0
    assert "in its own MD" in caplog.text and "hold a model's predictions" not in caplog.text
    for teacher, words, message in [
        (emt_model, ["--frames", "3"], "another value of --frames"),
        (emt_model, [f"data.validation={run.parent / 'emt.xyz'}", *OPTIONS], "another value of data.validation"),
        (unbroken, OPTIONS, "another value of the teacher"),
        (emt_model, [f"output={unbroken}"], "holds a run that is no student's"),
        (emt_model, ["--temperature", "-5"], "must be above 0 K"),
    ]:
        assert main(["distill", str(teacher), str(config), *words]) == 2
        assert message in capsys.readouterr().err
    assert (run / "teacher/md.xyz").stat().st_mtime_ns == written and not (unbroken / "teacher").exists()


@pytest.mark.full
def test_two_ranks_give_the_same_student(run, emt_model, config, tmp_path):
    harness.Job(2, "hvdtrain", "distill", emt_model, config, f"output={tmp_path}", *OPTIONS).finish()
    for name in ("rattled", "md"):
        assert (tmp_path / f"teacher/{name}.xyz").read_text() == (run / f"teacher/{name}.xyz").read_text()
    harness.assert_close(*(dict(SavedModel.read(folder).weights) for folder in (tmp_path, run)))
