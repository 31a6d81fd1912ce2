"""training.budget chooses a number of epochs, and has no other effect. How well it keeps time is for the benchmarks."""

import json
import shutil

import pytest
import yaml

import hvdtrain
from hvdtrain.training import budget
from tests import harness, samples

SOAP = {"name": "soap", "lr": 0.02}


def epochs_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["training"]["epochs"]


@pytest.fixture
def epochs_take(monkeypatch):
    """The steps are still timed and undone, but an epoch is said to take this long."""

    def set_seconds(seconds):
        monkeypatch.setattr(budget, "_timed", lambda *arguments: real(*arguments[:3], 0.1) and (seconds, 0))

    real = budget._timed
    return set_seconds


@pytest.mark.full
def test_two_ranks_agree_on_the_epochs_and_end_as_a_run_that_was_given_them(sample_data, tmp_path):
    sections = {"optimizer": {"lr": 0.002}, "model": samples.TINY_MODEL}
    config = samples.config(sample_data, tmp_path / "two", training={"budget": "8s"}, **sections)
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    harness.python_job(2, "hvdtrain", tmp_path / "c.yaml").finish()
    epochs = epochs_of(tmp_path / "two")
    hvdtrain.train(samples.config(sample_data, tmp_path / "one", training={"epochs": epochs}, **sections))
    harness.assert_same_run(tmp_path / "two", tmp_path / "one")


def test_a_resumed_run_keeps_to_the_epochs_until_they_are_changed(sample_data, tmp_path, epochs_take, caplog):
    epochs_take(1000)
    config = samples.config(sample_data, tmp_path / "run", optimizer=SOAP, training={"budget": "1h"})
    assert hvdtrain.train(config, ["training.max_time=0.001s"]).state == "stopped"
    assert "Budget: 1h gives 3 epochs" in caplog.text and epochs_of(tmp_path / "run") == 3
    shutil.copytree(tmp_path / "run", tmp_path / "copy")

    epochs_take(1)
    assert hvdtrain.train(config, ["training.budget=2h"]).epoch == 3 and "counts only when a run begins" in caplog.text
    hvdtrain.train(samples.config(sample_data, tmp_path / "plain", optimizer=SOAP, training={"epochs": 3}))
    harness.assert_same_run(tmp_path / "run", tmp_path / "plain", 1e-12)
    assert (
        hvdtrain.train(tmp_path / "run/config.yaml", [f"output={tmp_path}/copy", "training.max_time=null"]).epoch == 3
    )
    assert hvdtrain.train(config, ["training.epochs=4"]).epoch == 4


def test_a_budget_without_room_for_an_epoch_says_so(sample_data, tmp_path, epochs_take, caplog):
    epochs_take(100)
    assert hvdtrain.train(samples.config(sample_data, tmp_path / "run", training={"budget": "1m"})).epoch == 1
    assert "has no room for one" in caplog.text


def test_start_up_does_not_use_the_budget_and_the_warm_up_fits_the_epochs(sample_data, tmp_path, epochs_take):
    epochs_take(0.001)  # reading the data alone takes longer than this whole budget
    config = samples.config(sample_data, tmp_path / "run", training={"budget": "0.005s"}) | {"schedule": {}}
    assert hvdtrain.train(config).step == 4 * 6
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["schedule"]["warmup_steps"] == 4
    hvdtrain.train(tmp_path / "run/config.yaml", [f"output={tmp_path}/again", "training.budget=null"])
    harness.assert_same_run(tmp_path / "again", tmp_path / "run", 1e-12)


def test_the_clock_leaves_out_compiling_and_slow_moments():
    """Each tenth step takes 11 s and the others 1 s, but for the first one and for a third of the timing."""
    usual = [1] * 9 + [11]
    assert budget.typical_step([500, *usual[1:], *usual * 2, *[5 * step for step in usual * 3], *usual * 3]) == 2
