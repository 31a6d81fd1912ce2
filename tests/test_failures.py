"""Launches that go wrong end quickly, say why, and write nothing wrong."""

import json
import re
import sys
import time

import pytest

from hvdtrain.distributed.launchers import detect_launch
from tests import harness, samples

FOUR_TASKS = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "4"}


@pytest.fixture
def config(sample_data, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps(samples.config(sample_data, tmp_path / "run", training={"epochs": 1})))
    return path


def command_after(preamble, *arguments, env):
    code = f"import os, sys\n{preamble}\nfrom hvdtrain.cli import main\nsys.exit(main())"
    return harness.Job(None, sys.executable, "-c", code, *arguments, env=env)


def test_four_tasks_without_horovod_are_refused_before_anything_is_written(config):
    job = command_after("sys.modules['horovod'] = None", config, env=FOUR_TASKS).finish(2)
    assert "hvdtrain install-horovod" in job.stderr and "Traceback" not in job.stderr
    assert not (config.parent / "run").exists()


@pytest.mark.full
def test_four_tasks_with_a_horovod_of_size_1_are_refused(config):
    job = command_after("import horovod.torch as hvd; hvd.init()", config, env=FOUR_TASKS).finish(2)
    assert "srun started 4 tasks, but Horovod reports a size of 1" in job.stderr
    assert not (config.parent / "run").exists()


@pytest.mark.full
def test_plain_hvdtrain_in_a_batch_script_runs_even_without_horovod(config):
    batch_script = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_NPROCS": "4"}
    command_after("sys.modules['horovod'] = None", config, env=batch_script).finish()
    assert harness.status(config.parent / "run")["state"] == "finished"


@pytest.mark.parametrize("shell", [{"SLURM_PTY_PORT": "1"}, {"SLURM_STEP_ID": "4294967290"}])
def test_an_interactive_slurm_shell_is_no_launch(shell):
    assert detect_launch(FOUR_TASKS).size == 4
    assert detect_launch(FOUR_TASKS | shell) is None


@pytest.mark.full
def test_a_rank_that_raises_while_another_is_busy_ends_the_job_with_the_cause_first(config):
    job = harness.python_job(3, "tests.programs.troubled", "raise", config).finish(1)
    assert time.time() - float(re.search(r"raised at (\S+)", job.stdout)[1]) < 30  # the busy rank needs 600
    before_the_cause = job.stderr.partition("ZeroDivisionError: the real cause")[0]
    assert "rank 1 failed" in before_the_cause and "Another rank" not in before_the_cause
    harness.wait_until(lambda: not job.processes(), timeout=15)


@pytest.mark.parametrize(
    ("override", "message"), [("model.cutof=4", "unknown key model.cutof"), ("data.train=~no.xyz", "no file ~no.xyz")]
)
def test_wrong_input_is_reported_once_by_several_ranks(config, override, message):
    job = harness.Job(2, "hvdtrain", config, override).finish(1)  # horovodrun turns any status into 1
    assert job.stderr.count("hvdtrain: error") == job.stderr.count(message) == 1
    assert "Exit code: 2" in job.stderr and "<stderr>:Traceback" not in job.raw_stderr
    assert not (config.parent / "run").exists()


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("die", "Another rank has failed, was killed"), ("hang", "one of them is frozen"), ("freeze", "cluster.timeout")],
)
@pytest.mark.full
def test_a_dead_or_frozen_rank_ends_the_job(config, trouble, message):
    job = harness.python_job(2, "tests.programs.troubled", trouble, config, "cluster.timeout=6s").finish(1, timeout=120)
    assert message in job.stderr and "<stderr>:Traceback" not in job.raw_stderr
    status = harness.status(config.parent / "run")
    assert (status["state"], status["step"]) == ("failed", 2) and message in status["reason"]
    harness.wait_until(lambda: not job.processes(), timeout=15)


@pytest.mark.full
def test_out_of_memory_names_max_edges(config):
    job = harness.python_job(None, "tests.programs.troubled", "memory", config).finish(1)
    assert "Set training.max_edges" in job.stderr and "Traceback" not in job.stderr
