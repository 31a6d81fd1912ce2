"""Jobs on two hosts, through `horovodrun -H`."""

import json
import time

import pytest

import hvdtrain
from tests import harness, samples
from tests.hosts import Hosts

pytestmark = pytest.mark.full

SECTIONS = {"optimizer": {"name": "soap", "lr": 0.01}, "training": {"epochs": 40, "checkpoint_every": 5}}
TOLERANCE = 1e-6  # that of SOAP on one host


@pytest.fixture
def hosts(tmp_path_factory):
    hosts = Hosts(tmp_path_factory.mktemp("hosts"))
    yield hosts
    hosts.close()


@pytest.fixture(scope="module")
def alone(sample_data, tmp_path_factory):
    return hvdtrain.train(samples.config(sample_data, tmp_path_factory.mktemp("alone"), **SECTIONS)).model.parent


@pytest.fixture
def config(sample_data, tmp_path):
    (tmp_path / "disk").mkdir()
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps(samples.config(sample_data, tmp_path / "disk/run", **SECTIONS)))
    return path


def test_a_host_without_the_run_folder_or_the_cache_gives_the_same_result_across_a_restart(hosts, config, alone):
    disk = config.parent / "disk"
    hosts.run("beta", f"mount -t tmpfs none {disk}")
    arguments = ["hvdtrain", config, f"data.cache={disk}/cache"]
    job = hosts.launch((1, 2), *arguments)
    harness.wait_until(lambda: harness.status(disk / "run").get("epoch"))
    (disk / "run/STOP").touch()
    job.finish()
    assert harness.status(disk / "run")["state"] == "stopped"
    assert "Resuming after step" in hosts.launch((1, 1), *arguments).finish().stdout
    harness.assert_same_run(disk / "run", alone, TOLERANCE)
    assert hosts.run("beta", f"ls {disk}").stdout.split() == ["cache"]


@pytest.mark.parametrize(
    ("loses_link", "loses_processes"),
    [(True, False), (True, True), (False, True)],
    ids=["the link goes down", "the host loses power", "its processes are killed"],
)
def test_a_broken_job_ends_within_a_minute_names_the_host_and_resumes(
    hosts, config, alone, loses_link, loses_processes
):
    run = config.parent / "disk/run"
    job = hosts.launch((2, 1), "hvdtrain", config)
    harness.wait_until(lambda: harness.status(run).get("epoch"))
    if loses_link:
        hosts.run("beta", "ip link set eth0 down")
    if loses_processes:
        hosts.kill("beta")
    broken = time.monotonic()

    job.finish(1)
    harness.wait_until(lambda: not hosts.processes("alpha") + hosts.processes("beta"))
    assert time.monotonic() - broken < 60
    assert "on alpha has lost its connection to beta." in job.stderr
    assert "<stderr>:Traceback" not in job.raw_stderr
    status = harness.status(run)
    assert status["state"] == "failed" and "beta" in status["reason"]

    hosts.run("beta", "ip link set eth0 up")
    hosts.launch((1, 1), "hvdtrain", config).finish()
    harness.assert_same_run(run, alone, TOLERANCE)
