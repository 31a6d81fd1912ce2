"""The number of ranks changes how long a run takes, and nothing else."""

import functools
import json

import ase.io
import numpy as np
import pytest

import hvdtrain
from tests import harness, samples
from tests.programs.runs import scenarios

ONE, THREE, FOUR = (pytest.param(ranks, marks=pytest.mark.full) for ranks in (1, 3, 4))
RANK_COUNTS = [ONE, 2, THREE, FOUR]
# SOAP magnifies rounding errors more than Adam does.
TOLERANCES = {"float32": 2e-5, "soap": 1e-6, "shipped_defaults": 1e-6}
SHIPPED = "shipped_defaults_in_float32"


@pytest.fixture(scope="module")
def launches(sample_data, tmp_path_factory):
    """Gives the finished job of a rank count, whose `output` holds a run folder for each scenario."""
    root = tmp_path_factory.mktemp("launches")

    @functools.cache
    def launch(ranks):
        environment = {"LATE_START": "45"} if ranks == 3 else {}
        job = harness.python_job(ranks, "tests.programs.runs", sample_data, root / str(ranks), env=environment)
        job.output = root / str(ranks)
        return job.finish()

    return launch


@pytest.mark.parametrize("ranks", RANK_COUNTS)
@pytest.mark.parametrize("scenario", [name for name in (*scenarios("", ""), "one_bad_frame") if name != SHIPPED])
def test_weights_ema_and_metrics_equal_those_without_a_launcher(launches, ranks, scenario):
    tolerance = TOLERANCES.get(scenario, harness.TOLERANCE)
    harness.assert_same_run(launches(ranks).output / scenario, launches(None).output / scenario, tolerance)


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_the_shipped_defaults_agree_in_float32(launches, ranks):
    """SOAP's state is left out, because float32 barely determines the eigenvectors of nearly equal eigenvalues."""
    run, reference = launches(ranks).output / SHIPPED, launches(None).output / SHIPPED
    harness.assert_close(harness.records(run), harness.records(reference), 5e-4, "metrics")
    ours, theirs = harness.last_checkpoint(run), harness.last_checkpoint(reference)
    for part in ("weights", "ema", "schedule", "position"):
        harness.assert_close(ours[part], theirs[part], 5e-4, part)


@pytest.mark.full
def test_eight_ranks_agree_and_their_run_resumes_on_three(launches, sample_data, tmp_path):
    config = samples.config(sample_data, tmp_path / "run", **scenarios(sample_data, "")["shipped_defaults"])
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    job = harness.python_job(8, "hvdtrain", tmp_path / "c.yaml")
    harness.wait_until(lambda: (tmp_path / "run/model.safetensors").exists(), timeout=300)
    (tmp_path / "run/STOP").touch()
    assert "would pay, and this run has 8" in job.finish().stderr
    assert harness.status(tmp_path / "run")["state"] == "stopped"
    harness.python_job(3, "hvdtrain", tmp_path / "c.yaml").finish()
    harness.assert_same_run(
        tmp_path / "run", launches(None).output / "shipped_defaults", TOLERANCES["shipped_defaults"]
    )


def test_that_comparison_sees_a_small_change_in_tiny_moments(launches):
    state = harness.last_checkpoint(launches(None).output / "clipped")["optimizer"]
    assert all(values.max() < harness.TOLERANCE for values in state["exp_avg_sq"].values())
    changed = state | {"exp_avg_sq": {name: 1.0001 * values for name, values in state["exp_avg_sq"].items()}}
    with pytest.raises(AssertionError, match="exp_avg_sq"):
        harness.assert_same_moments(changed, state, harness.TOLERANCE)


def test_the_compared_runs_are_long_enough_and_learn(launches):
    for scenario in ("mixed", "three_frames", "float32", "soap"):
        train = harness.records(launches(None).output / scenario, "train")
        assert train[-1]["step"] >= 30
        assert train[-1]["loss"] < train[0]["loss"]


@pytest.mark.full
def test_micro_batches_do_not_change_the_result(launches):
    harness.assert_same_run(launches(3).output / "micro_batches", launches(None).output / "mixed")


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_every_frame_counts_once(launches, ranks):
    counts = {(r["split"], r["frames"]) for r in harness.records(launches(ranks).output / "mixed")}
    assert counts == {("train", 23), ("validation", 7), ("test", 1)}
    assert {r["frames"] for r in harness.records(launches(ranks).output / "three_frames", "train")} == {3}


def numpy_metrics(model, path, weights):
    calculator = hvdtrain.Calculator(model, device="cpu")
    errors = {"energy": [], "forces": [], "stress": []}
    penalties, by_element = dict.fromkeys(errors, 0.0), {}
    for atoms in ase.io.read(path, ":"):
        for name, label in atoms.calc.results.items():
            error = np.atleast_1d(calculator.get_property(name, atoms) - label)
            error /= len(atoms) if name == "energy" else 1
            errors[name].extend(error.ravel())
            penalties[name] += atoms.info.get("weight", 1) * (error**2).sum()
            for symbol, row in zip(atoms.symbols, error, strict=True) if name == "forces" else ():
                by_element.setdefault(symbol, []).extend(row)

    def summary(name, values):
        mae, rmse = (np.abs(values).mean(), np.sqrt(np.square(values).mean())) if values else (None, None)
        return {f"{name}_mae": mae, f"{name}_rmse": rmse}

    result = {"loss": sum(weights[name] * penalties[name] / len(values) for name, values in errors.items() if values)}
    for name, values in errors.items():
        result |= summary(name, values)
    return result | {"elements": {symbol: summary("forces", values) for symbol, values in by_element.items()}}


@pytest.mark.parametrize("ranks", [None, 2, THREE, FOUR])
@pytest.mark.parametrize(("split", "file"), [("validation", "seven.xyz"), ("test", "one.xyz")])
def test_metrics_equal_numpy_on_the_saved_model(launches, sample_data, ranks, split, file):
    """In seven.xyz one frame has lithium and one has stress, so only one rank sees each."""
    run = launches(ranks).output / "mixed"
    best = min(harness.records(run, split), key=lambda record: record["loss"])
    expected = numpy_metrics(run, sample_data / file, {"energy": 2, "forces": 1, "stress": 3})
    assert ("Li" in expected["elements"]) == (expected["stress_rmse"] is not None) == (split == "validation")
    harness.assert_close({key: best[key] for key in expected}, expected)


@pytest.mark.full
def test_plateau_and_early_stopping_follow_the_validation_loss(launches):
    run = launches(4).output / "plateau"
    losses = [record["loss"] for record in harness.records(run, "validation")]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 60
    stalls = [loss >= min(losses[:epoch], default=np.inf) for epoch, loss in enumerate(losses)]
    expected = [0.3 * 0.5 ** sum(stalls[:epoch]) for epoch in range(len(losses))]
    assert [record["lr"] for record in harness.records(run, "train")] == pytest.approx(expected)


@pytest.mark.full
def test_a_stretched_dimer_has_finite_energy_and_no_force(launches, sample_data):
    """On three ranks it is all that one rank gets."""
    atoms = ase.io.read(sample_data / "three.xyz", 2)
    atoms.calc = hvdtrain.Calculator(launches(3).output / "three_frames", device="cpu")
    assert np.isfinite(atoms.get_potential_energy())
    assert not atoms.get_forces().any()


@pytest.mark.parametrize("ranks", [None, 2, THREE])
def test_a_nan_on_one_rank_skips_the_step_and_names_the_frame(launches, sample_data, ranks):
    frame = [len(atoms) for atoms in ase.io.read(sample_data / "train.xyz", ":")].index(64)
    assert launches(ranks).stderr.count(f"infinite in {sample_data}/train.xyz, frame {frame}.") == 6
    assert all(r["frames"] in (19, 20) for r in harness.records(launches(ranks).output / "one_bad_frame", "train"))


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_persistent_nan_fails_on_all_ranks_with_the_last_good_checkpoint(launches, ranks):
    output = launches(ranks).output
    for rank in range(ranks):
        assert "10 steps in a row" in (output / f"diverged.{rank}").read_text()
    assert harness.status(output / "diverged")["state"] == "failed"
    checkpoint = harness.last_checkpoint(output / "diverged")
    assert checkpoint["position"]["step"] == 5
    assert all(tensor.isfinite().all() for tensor in checkpoint["weights"].values())


@pytest.mark.full
def test_a_rank_0_that_starts_45_seconds_late_is_waited_for(launches):
    assert harness.status(launches(3).output / "mixed")["state"] == "finished"


@pytest.mark.full
def test_only_rank_0_prints_and_without_a_progress_bar(launches):
    output = launches(4).raw_stdout + launches(4).raw_stderr
    assert {line[:3] for line in output.splitlines()} == {"[0]"}
    assert "%|" not in output


def test_horovod_is_only_imported_for_several_ranks(launches):
    assert [(launches(n).output / "imported_horovod").read_text() for n in (None, 2)] == ["False", "True"]
