"""A run that is stopped, damaged or changed ends as the unbroken one does, or is refused."""

import json
import resource
import shutil
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ase.io
import pytest
from horovod.runner.common.util import safe_shell_exec

import hvdtrain
from hvdtrain import InputError
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.training import slurm
from hvdtrain.training.folder.files import RunFolder
from hvdtrain.training.step import Stepper
from tests import harness, samples
from tests.programs.runs import scenarios

PLATEAU = {
    "optimizer": {"lr": 0.3},
    "schedule": {"name": "plateau", "patience": 1},
    "training": {"patience": 3, "epochs": 60},
}


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def config_file(sample_data, run):
    def write(**sections):
        (run.parent / "c.yaml").write_text(json.dumps(samples.config(sample_data, run, **sections)))
        return run.parent / "c.yaml"

    return write


@pytest.fixture
def train(sample_data, run, monkeypatch):
    """Trains in this process, and stops after step `until`."""
    real_step = Stepper.step

    def train(until=None, **sections):
        def step(self, *arguments):
            if self._state.position.step + 1 == until:
                signal.raise_signal(signal.SIGUSR1)
            return real_step(self, *arguments)

        monkeypatch.setattr(Stepper, "step", step)
        return hvdtrain.train(samples.config(sample_data, run, **sections))

    return train


def test_a_run_with_charges_and_spins_resumes_as_if_unbroken(train, run, sample_data, tmp_path):
    sections = scenarios(sample_data, "")["charged"]
    assert train(until=5, **sections).state == "stopped"
    train(**sections)
    unbroken = hvdtrain.train(samples.config(sample_data, tmp_path / "unbroken", **sections)).model
    harness.assert_same_run(run, unbroken.parent)
    assert harness.last_checkpoint(run)["weights"]["network.state_embedding.rows"].abs().min() > 0


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.full
def test_stops_seen_by_one_rank_on_2_1_and_3_ranks(config_file, run, train, unbroken):
    launches = {
        2: {"SIGTERM@2": "2 SIGTERM", "STOP@4": "4 STOP file"},
        1: {"SIGINT@9": "9 SIGINT"},
        3: {"SIGUSR1@15": "15 SIGUSR1", "validation@18": "18 SIGTERM", "SIGINT@19": "19 SIGINT"},
    }
    for ranks, stops in launches.items():
        job = harness.python_job(ranks, "tests.programs.stopped", config_file(), *stops).finish()
        outcomes = Counter(line for line in job.stdout.splitlines() if line.startswith("OUTCOME"))
        assert outcomes == {f"OUTCOME stopped {end} / stopped {end.split()[0]}": ranks for end in stops.values()}
    assert train().state == "finished"
    harness.assert_same_run(run, unbroken)


@pytest.mark.full
def test_sigterm_to_horovodrun_saves_within_its_five_seconds(config_file, run):
    job = harness.Job(2, "hvdtrain", config_file(training={"epochs": 100_000}))
    harness.wait_until(lambda: harness.status(run).get("epoch"))
    job.process.terminate()
    job.finish(status=None)
    status = harness.status(run)
    assert (status["state"], status["reason"]) == ("stopped", "SIGTERM")
    assert harness.last_checkpoint(run)["position"]["step"] == status["step"]


@pytest.mark.full
def test_that_grace_holds_where_the_shell_becomes_the_rank(config_file, run):
    """As it does wherever /bin/sh is bash. This is the code with which horovodrun starts and ends a rank."""
    command = f"exec env HOROVOD_RANK=0 HOROVOD_SIZE=1 hvdtrain {config_file(training={'epochs': 100_000})}"
    with ThreadPoolExecutor() as pool:
        rank = pool.submit(safe_shell_exec.execute, command, events=[end := threading.Event()])
        try:
            harness.wait_until(lambda: harness.status(run).get("epoch"))
        finally:
            end.set()
    assert rank.done() and (harness.status(run)["state"], harness.status(run)["reason"]) == ("stopped", "SIGTERM")


def test_max_time_stops_and_still_makes_progress(train, run, unbroken):
    outcomes = [train(training={"max_time": "0.001s"}) for _ in range(8)]
    assert [(o.state, o.step, o.reason) for o in outcomes] == [("stopped", n, "max_time") for n in range(1, 9)]
    train()
    harness.assert_same_run(run, unbroken)


@pytest.mark.parametrize(("answer", "seconds"), [("1-02:03:04", 93784), ("5:06", 306), ("UNLIMITED", None)])
def test_the_jobs_time_left_is_read_from_squeue(tmp_path, monkeypatch, answer, seconds):
    harness.fake_command(tmp_path, monkeypatch, "squeue", f"echo {answer}")
    assert slurm.slurm_time_left({"SLURM_JOB_ID": "7"}) == seconds


def test_the_jobs_time_limit_stops_the_run_and_hopeless_jobs_are_counted(train, run, tmp_path, monkeypatch):
    harness.fake_command(tmp_path, monkeypatch, "squeue", "echo 0:00")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert [train().reason for _ in range(2)] == ["time limit"] * 2
    assert harness.status(run)["idle_stops"] == 2


def test_a_finished_run_says_so_and_changes_nothing(train, run, caplog):
    train(training={"epochs": 1})
    before = contents(run)
    assert train(training={"epochs": 1}).state == "finished"
    assert contents(run) == before and "already finished" in caplog.text
    (run / "STOP").touch()
    assert train(training={"epochs": 1}).state == "finished" and contents(run) == before


def test_the_best_model_and_patience_outlast_a_restart(train, run, sample_data, tmp_path):
    reference = hvdtrain.train(samples.config(sample_data, tmp_path / "reference", **PLATEAU))
    assert "no better loss" in reference.reason
    train(until=reference.step - 8, **PLATEAU)
    assert harness.last_checkpoint(run)["position"]["stale_epochs"] == 1
    best = (run / "model.safetensors").read_bytes()
    train(**PLATEAU)
    harness.assert_same_run(run, tmp_path / "reference")
    harness.assert_close(*(harness.load_model(model) for model in ((run / "model.safetensors").read_bytes(), best)), 0)


def test_the_last_few_checkpoints_are_written_although_validation_never_improves(train, run):
    train(until=27, optimizer={"lr": 1e-300}, training={"checkpoint_every": 4})
    assert harness.last_checkpoint(run)["position"]["stale_epochs"] == 3
    assert sorted(int(path.stem[5:]) for path in (run / "checkpoints").iterdir()) == [20, 24, 27]


@pytest.mark.parametrize("place", [None, 3, 40, 0.2, 0.9, -1])
def test_a_damaged_newest_checkpoint_is_announced_and_passed_over(train, run, unbroken, caplog, place):
    train(until=15, training={"checkpoint_every": 10})
    newest = max((run / "checkpoints").iterdir())
    content = bytearray(newest.read_bytes())
    if place is None:
        del content[-9:]
    else:
        content[int(place * len(content)) if isinstance(place, float) else place] ^= 1
    newest.write_bytes(content)
    train()
    assert f"{newest} is damaged" in caplog.text and "Resuming after step 10" in caplog.text
    harness.assert_same_run(run, unbroken)


def test_a_run_without_a_whole_checkpoint_is_not_overwritten(train, run):
    train(until=8)
    for path in (run / "checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"No checkpoint .* is whole"):
        train()
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(InputError, match="would overwrite it"):
        train()
    assert contents(run) == before


def test_a_full_disk_during_a_save_leaves_earlier_checkpoints_whole(train, run, unbroken):
    train(until=3)
    before = contents(run / "checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # the kernel fails each write past this size
    try:
        with pytest.raises(ExplainedError, match=r"Could not write .*checkpoints/step-.* Free some space"):
            train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(run / "checkpoints") == before and harness.status(run)["state"] == "failed"
    train()
    harness.assert_same_run(run, unbroken)


def test_more_epochs_are_accepted(train, run, sample_data, tmp_path):
    constant = {"schedule": {"name": "constant"}}
    train(training={"epochs": 2}, **constant)
    train(**constant)
    harness.assert_same_run(run, hvdtrain.train(samples.config(sample_data, tmp_path / "six", **constant)).model.parent)


def test_another_cutoff_or_other_data_is_refused_but_data_may_move(train, run, sample_data, tmp_path):
    train(until=3)
    before = contents(run)
    with pytest.raises(InputError, match=r"model.cutoff is 4.0 now but was 3.5"):
        train(model={"cutoff": 4})
    text = (sample_data / "train.xyz").read_text()
    (tmp_path / "moved.xyz").write_text(text.replace("energy=-", "energy=-1", 1))
    with pytest.raises(InputError, match=r"content of data.train has changed"):
        train(data={"train": tmp_path / "moved.xyz"})
    with pytest.raises(InputError, match=r"content of data.train has changed"):
        train(data={"train": [sample_data / "train.xyz", sample_data / "three.xyz"]})
    assert contents(run) == before
    (tmp_path / "moved.xyz").write_text(text)
    assert train(until=5, data={"train": tmp_path / "moved.xyz"}).step == 5


@pytest.mark.full
def test_a_live_runs_folder_is_refused_and_a_killed_ones_is_not(config_file, train, run):
    forever = {"training": {"epochs": 100_000}}
    job = harness.Job(None, sys.executable, "-m", "hvdtrain", config_file(**forever))
    harness.wait_until(lambda: harness.status(run).get("epoch"))
    with pytest.raises(InputError, match="Another job is running"):
        train(**forever)
    assert harness.status(run)["state"] == "running"
    job.kill()
    job.finish(-9)
    assert train(until=2, **forever).state == "stopped"


def test_a_config_of_the_users_own_in_the_run_folder_is_kept(train, run):
    run.mkdir()
    (run / "config.yaml").write_text("# mine")
    train(until=1)
    assert (run / "config.original.yaml").read_text() == "# mine"


@pytest.mark.parametrize("until", [10, 18, 27])
def test_muon_zbl_and_a_second_stage_resume_exactly(train, run, sample_data, tmp_path, until):
    sections = scenarios(sample_data, "")["muon_zbl_two_stages"]
    hvdtrain.train(samples.config(sample_data, tmp_path / "reference", **sections))
    train(until, **sections)
    train(**sections)
    harness.assert_same_run(run, tmp_path / "reference")


def test_soap_resumes_exactly_before_and_after_a_refresh_of_its_bases(train, run, sample_data, tmp_path):
    sections = scenarios(sample_data, "")["soap"]
    hvdtrain.train(samples.config(sample_data, tmp_path / "reference", **sections))
    for until in (3, 39, 40, None):
        train(until, **sections)
    harness.assert_same_run(run, tmp_path / "reference")


def test_the_second_stage_starts_when_patience_runs_out(train, run):
    stuck = {"optimizer": {"lr": 1e-300}, "schedule": {"name": "constant"}, "training": {"patience": 2, "epochs": 50}}
    outcome = train(second_stage={"start": 40, "lr": 2e-300, "energy": 0, "forces": 7, "stress": 0}, **stuck)
    assert (outcome.epoch, outcome.reason) == (6, "no better loss in 2 epochs")
    assert [record["lr"] for record in harness.records(run, "train")] == [1e-300] * 3 + [2e-300] * 3
    last = harness.records(run, "test")[0]
    assert last["loss"] == pytest.approx(7 * last["forces_rmse"] ** 2)


def test_a_checkpoint_wins_over_init_from(train, run, unbroken, sample_data, tmp_path, caplog):
    base = shutil.copy(unbroken / "model.safetensors", tmp_path / "base.safetensors")
    hvdtrain.train(samples.config(sample_data, tmp_path / "reference", model={"init_from": base}))
    train(until=9, model={"init_from": base})
    base.unlink()
    train(model={"init_from": base})
    assert "the run's own checkpoint wins" in caplog.text
    harness.assert_same_run(run, tmp_path / "reference")


def test_moved_data_must_keep_its_units(train, sample_data, tmp_path):
    in_mev = {"units": {"energy": "meV"}}
    train(until=2, data={"per_file": {"train.xyz": in_mev}})
    moved = shutil.copy(sample_data / "train.xyz", tmp_path / "moved.xyz")
    with pytest.raises(InputError, match=r"data.per_file now reads .* but read .*meV"):
        train(data={"train": moved})
    assert train(until=3, data={"train": moved, "per_file": {"moved.xyz": in_mev}}).step == 3


def test_fewer_epochs_do_not_bring_back_the_peak_learning_rate(train, run):
    train(until=21)
    train(training={"epochs": 2})
    assert harness.records(run, "train")[-1]["lr"] == pytest.approx(0.05 * 0.001)


def test_init_from_may_be_removed_once_there_is_a_checkpoint(unbroken, sample_data, run):
    config = samples.config(sample_data, run, training={"max_time": "0.001s"})
    models = [{"init_from": unbroken}, {}, {}]
    assert [hvdtrain.train(config | {"model": model}).step for model in models] == [1, 2, 3]


@pytest.mark.parametrize(("every", "epoch"), [(8, 1), (99, None)])
def test_the_validation_details_are_rolled_back_with_the_model(train, run, every, epoch):
    sections = {"training": {"checkpoint_every": every}}
    train(until=13, **sections)
    max((run / "checkpoints").iterdir()).unlink()
    (run / "validation.json").write_text(json.dumps({"epoch": 2}))
    train(until=9 if epoch else 1, **sections)
    assert RunFolder(run).read_validation().get("epoch") == epoch


def test_test_files_that_are_added_to_a_finished_run_are_evaluated(unbroken, sample_data, run):
    shutil.copytree(unbroken, run)
    files = [f"{sample_data}/one.xyz", f"{sample_data}/seven.xyz"]
    for _ in range(2):
        hvdtrain.train(samples.config(sample_data, run, data={"test": files}))
    assert harness.records(run)[:-1] == harness.records(unbroken) and harness.records(run)[-1]["file"] == files[1]
    best = min(record["loss"] for record in harness.records(run, "validation"))
    assert harness.records(run)[-1]["loss"] == pytest.approx(best)


def test_a_job_whose_folder_was_replaced_ends_without_writing_there(sample_data, run, monkeypatch):
    real_step, second = Stepper.step, {}

    def step(self, *arguments):
        if self._state.position.step == 3 and not second:
            shutil.rmtree(run)
            second["started"] = True
            hvdtrain.train(samples.config(sample_data, run, seed=1, training={"epochs": 1}))
            second["files"] = contents(run)
        return real_step(self, *arguments)

    monkeypatch.setattr(Stepper, "step", step)
    with pytest.raises(ExplainedError, match="was deleted, moved or taken by another job"):
        hvdtrain.train(samples.config(sample_data, run))
    assert contents(run) == second["files"]


def test_a_run_does_not_resume_on_labels_that_are_now_read_differently(train, monkeypatch):
    train(until=2)
    monkeypatch.setattr(FrameSet, "force_rms", lambda self: 27.2)
    with pytest.raises(InputError, match="the run began on misread data"):
        train()


@pytest.mark.full
def test_with_rank_0_frozen_another_rank_records_the_failure(config_file, run):
    job = harness.python_job(2, "tests.programs.troubled", "freeze 0", config_file(), "cluster.timeout=6s")
    job.finish(1, timeout=120)
    assert (harness.status(run)["state"], harness.status(run)["step"]) == ("failed", 2)


@pytest.mark.parametrize("name", ["model.safetensors", "validation.json", "coverage.json"])
def test_a_finished_run_restores_a_result_that_was_cut_short(sample_data, unbroken, tmp_path, name):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:-40])
    assert hvdtrain.train(samples.config(sample_data, run)).state == "finished"
    harness.assert_same_run(run, unbroken, 0)
    assert (run / name).stat().st_size == (unbroken / name).stat().st_size


def test_other_test_files_change_no_training_frame_and_never_count_one(train, run, sample_data, tmp_path, caplog):
    frames = [atoms for atoms in ase.io.read(sample_data / "train.xyz", ":") if len(atoms) in (8, 12)]
    first, later = samples.write(tmp_path / "first.xyz", frames[:2]), samples.write(tmp_path / "later.xyz", frames[1:4])
    train(until=3, data={"test": first})
    train(data={"test": []})
    train(data={"test": later})
    counts = {(record["split"], record["frames"]) for record in harness.records(run)}
    assert counts == {("train", 21), ("validation", 7), ("test", 1)}
    assert "began with them in data.train: 2 test frames" in caplog.text
