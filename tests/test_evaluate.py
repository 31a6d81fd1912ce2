"""`hvdtrain evaluate`: its errors against NumPy's, its predictions, and what it refuses."""

import json
import re

import ase.io
import numpy as np
import pytest

import hvdtrain
from hvdtrain.cli import main
from tests import harness, samples
from tests.test_same_result import numpy_metrics

ODD_NAME = 'a "b" <i>=1'


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("evaluate"), samples.mixed_frames(40, seed=9)
    for place, atoms in enumerate(frames):
        atoms.info["config_type"] = "bulk" if place % 3 else ODD_NAME
    frames[33].arrays["forces"] += 40
    samples.write(folder / "all.xyz", frames)
    samples.write(folder / "odd.xyz", frames[::3])
    for name, part in (("a.xyz", frames[:30]), ("b.xyz", frames[30:])):
        samples.write(folder / name, part)
    return folder


def evaluate(capsys, *arguments):
    assert main(["evaluate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_errors_by_file_type_and_element_equal_numpy(unbroken, files, capsys):
    scores = evaluate(capsys, unbroken, files / "a.xyz", files / "b.xyz")
    groups = {
        "all.xyz": scores,
        "b.xyz": scores["files"][f"{files}/b.xyz"],
        "odd.xyz": scores["config_types"][ODD_NAME],
    }
    for name, record in groups.items():
        expected = numpy_metrics(unbroken, files / name, {"energy": 0, "forces": 0, "stress": 0})
        harness.assert_close(
            {key: record[key] for key in expected if "_" in key}, {k: v for k, v in expected.items() if "_" in k}
        )
        assert record["frames"] == len(ase.io.read(files / name, ":"))
        if record is scores:
            for symbol, errors in expected["elements"].items():
                assert scores["elements"][symbol]["forces_rmse"] == pytest.approx(errors["forces_rmse"])
    assert scores["worst"]["forces"][0]["frame"] == f"{files}/b.xyz, frame 3"

    assert main(["evaluate", str(unbroken), str(files / "a.xyz"), str(files / "b.xyz")]) == 0
    assert f"{1000 * scores['forces_rmse']:.2f}" in capsys.readouterr().out


@pytest.mark.full
def test_predictions_are_in_input_order_and_the_same_on_three_ranks(unbroken, files, tmp_path, capsys):
    arguments = [unbroken / "model.safetensors", files / "a.xyz", files / "b.xyz", "--set=training.max_edges=200"]
    alone = evaluate(capsys, *arguments, "--predictions", tmp_path / "1.xyz")
    job = harness.Job(3, "hvdtrain", "evaluate", *arguments, "--json", "--predictions", tmp_path / "3.xyz").finish()
    harness.assert_close(json.loads(job.stdout), alone, 1e-12)
    assert (tmp_path / "1.xyz").read_text() == (tmp_path / "3.xyz").read_text()

    calculator = hvdtrain.Calculator(unbroken, device="cpu")
    for original, written in zip(
        ase.io.read(files / "all.xyz", ":"), ase.io.read(tmp_path / "3.xyz", ":"), strict=True
    ):
        assert written.info["config_type"] == original.info["config_type"]
        assert written.info.get("label_energy") == pytest.approx(original.calc.results.get("energy"))
        np.testing.assert_allclose(written.positions, original.positions, atol=1e-9)
        for name in ["energy", "forces", "stress"] if original.pbc.all() else ["energy", "forces"]:
            harness.assert_close(written.calc.results[name], calculator.get_property(name, original))


def test_predictions_replace_only_earlier_predictions(unbroken, files, capsys):
    names = ("a.xyz", "b.xyz", ".", "out.xyz", "out.xyz")
    command = ["evaluate", str(unbroken), str(files / "a.xyz"), "--predictions"]
    assert [main([*command, str(files / name)]) for name in names] == [2, 2, 2, 0, 0]
    assert capsys.readouterr().err.count("would overwrite") == 3


def test_set_changes_the_precision_and_refuses_what_has_no_effect(unbroken, files, capsys):
    double, single = (evaluate(capsys, unbroken, files / "a.xyz", *more) for more in ([], ["--set=dtype=float32"]))
    assert 0 < abs(single["forces_rmse"] - double["forces_rmse"]) < 1e-5
    for setting in ("model.cutoff=3", "model={cutoff: 3}", "loss.stress=1", "data.validation=0"):
        assert main(["evaluate", str(unbroken), str(files / "a.xyz"), "--set", setting]) == 2
        assert "has no effect on a saved model" in capsys.readouterr().err


def test_predictions_are_scored_against_their_labels_with_the_keys_that_the_refusal_names(
    unbroken, files, tmp_path, capsys
):
    first = evaluate(capsys, unbroken, files / "a.xyz", "--predictions", tmp_path / "out.xyz")
    assert main(["evaluate", str(unbroken), str(tmp_path / "out.xyz")]) == 2
    keys = re.search(r"data\.keys=\{(.*?)\}", capsys.readouterr().err)[1]
    again = evaluate(capsys, unbroken, tmp_path / "out.xyz", "--set", f"data.keys={{{keys}, stress: label_stress}}")
    harness.assert_close(*({key: scores[key] for key in first if "_rmse" in key} for scores in (again, first)))
