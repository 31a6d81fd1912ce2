"""The HTML report, and the loggers with their real packages, offline."""

import json
import re
import shutil

import numpy as np
import pytest

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.reporting import loggers
from tests import harness, samples


@pytest.mark.full
def test_the_report_is_self_contained_and_keeps_users_text_as_text(sample_data, tmp_path):
    frames = samples.mixed_frames(900, seed=4)
    for place, atoms in enumerate(frames):
        atoms.info["config_type"] = f"<script>{place}</script>"
    data = {"validation": samples.write(tmp_path / "<b>.xyz", frames)}
    run = hvdtrain.train(samples.config(sample_data, tmp_path / "run", data=data, training={"epochs": 2})).model.parent
    assert main(["report", str(run), "--md-steps", "5"]) == 0
    page = (run / "report.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;7" in page and "and 780 more" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 6 and len(page) < 600_000
    best = min(harness.records(run, "validation"), key=lambda record: record["loss"])
    assert f"{1000 * best['forces_rmse']:.2f}" in page and f"{1000 * best['elements']['Li']['forces_mae']:.2f}" in page

    points = json.loads((run / "validation.json").read_text())["parity"]["energy"]
    calculator = hvdtrain.Calculator(run, "cpu")
    sampled = [atoms for atoms in frames[::3] if "energy" in atoms.info]
    expected = sorted([a.info["energy"] / len(a), calculator.get_potential_energy(a) / len(a)] for a in sampled)
    np.testing.assert_allclose(np.sort(points, axis=0), np.sort(expected, axis=0), atol=1e-5)


@pytest.mark.parametrize("lines", [0, 1, 3])
@pytest.mark.full
def test_the_report_of_a_live_run(unbroken, tmp_path, lines):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "validation.json").unlink()
    kept = (run / "metrics.jsonl").read_text().splitlines(keepends=True)[:lines]
    (run / "metrics.jsonl").write_text("".join(kept) + '{"epoch": 2, "st')
    assert main(["report", str(run), "--md-steps", "0"]) == 0
    assert ("Learning curves" if lines else "No epoch has ended yet") in (run / "report.html").read_text()
    assert main(["report", str(tmp_path)]) == 2


@pytest.mark.full
def test_three_ranks_stopped_and_resumed_log_one_run(sample_data, tmp_path, monkeypatch):
    harness.require("wandb", "tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "NAME": "my-own-name",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    run = tmp_path / "run"
    (tmp_path / "c.yaml").write_text(
        json.dumps(samples.config(sample_data, run, logging={"wandb": "test", "tensorboard": True}))
    )
    job = harness.python_job(3, "tests.programs.stopped", tmp_path / "c.yaml", "SIGUSR1@15", "SIGUSR1@999").finish()
    assert "logger failed" not in job.stderr and harness.status(run)["state"] == "finished"

    sessions = list(run.glob("wandb/offline-run-*/run-*.wandb"))
    assert [path.name for path in sessions] == [f"run-{harness.last_checkpoint(run)['logger_id']}.wandb"] * 2
    assert all(b"validation/forces_rmse" in path.read_bytes() for path in sessions)
    assert all(b"my-own-name" in path.read_bytes() for path in sessions)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("validation/loss")
    expected = [
        (record["step"], pytest.approx(record["loss"], rel=1e-6)) for record in harness.records(run, "validation")
    ]
    assert [(event.step, event.value) for event in events] == expected


@pytest.mark.parametrize("trouble", ["raise OSError('no network')", "import time; time.sleep(600)"])
def test_a_logger_that_fails_or_hangs_does_not_stop_training(sample_data, tmp_path, monkeypatch, caplog, trouble):
    (tmp_path / "wandb.py").write_text(trouble)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(loggers, "SECONDS_TO_FINISH", 3)
    config = samples.config(sample_data, tmp_path / "run", logging={"wandb": "test"}, training={"epochs": 2})
    assert hvdtrain.train(config).state == "finished"
    assert caplog.text.count("The wandb logger failed") == 1
