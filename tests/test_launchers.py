"""srun, mpirun and torchrun with the Gloo build, and the shipped batch script on a real SLURM."""

import contextlib
import json
import os
import pty
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.distributed import network
from hvdtrain.distributed.launchers import detect_launch
from hvdtrain.distributed.rendezvous import horovod_variables
from hvdtrain.runtime.files import cache_folder
from hvdtrain.training.slurm import slurm_time_left
from tests import harness, samples, slurm_cluster

SCRIPT = Path(__file__).parents[1] / "slurm/cpu-nodes.sbatch"


@pytest.fixture
def config(sample_data, tmp_path):
    def write(**sections):
        (tmp_path / "c.yaml").write_text(json.dumps(samples.config(sample_data, tmp_path / "run", **sections)))
        return tmp_path / "c.yaml"

    return write


@pytest.mark.full
def test_mpirun(config, tmp_path, unbroken):
    if not shutil.which("mpirun"):
        pytest.skip("needs Open MPI's mpirun")
    harness.Job(None, "mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2, "hvdtrain", config()).finish()
    harness.assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.full
def test_torchrun_past_a_stale_address_file_with_a_server_that_is_gone_once_ranks_have_met(config, tmp_path):
    port = harness.free_port()
    variables = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0", "MASTER_ADDR": "127.0.0.1"}
    launch = detect_launch(variables | {"MASTER_PORT": str(port), "RANK": "0", "WORLD_SIZE": "2"})
    address_file = cache_folder("rendezvous") / f"{launch.job}.json"
    address_file.parent.mkdir(exist_ok=True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address_file.write_text(json.dumps({"address": "127.0.0.1", "port": closed.getsockname()[1], "token": "old"}))
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m"]
        job = harness.Job(None, "torchrun", *options, "hvdtrain", config(training={"epochs": 100_000}))
        harness.wait_until(lambda: harness.status(tmp_path / "run").get("epoch") or job.process.poll() is not None)
    ranks = [process for process in job.processes() if "RANK" in process.info["environ"]]
    listening = [c.laddr for p in ranks for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    (tmp_path / "run/STOP").touch()
    assert "Processes: 2" in job.finish().stdout
    assert len(ranks) == 2 and listening == [] and not address_file.exists()


@pytest.mark.parametrize("launcher", ["horovodrun", "ranks of one node"])
@pytest.mark.full
def test_a_job_on_one_machine_listens_on_loopback_only(launcher, tmp_path):
    """Rank 1 holds back, so that the rendezvous server and rank 0's Gloo are caught while they listen."""
    program = [sys.executable, "-m", "tests.programs.held_back", tmp_path / "go"]
    if launcher == "horovodrun":
        jobs = [harness.Job(2, *program)]
    else:
        node = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "HVDTRAIN_JOB_ID": tmp_path.name}
        outward = [name for name in psutil.net_if_addrs() if name != "lo"]
        node["HVDTRAIN_INTERFACE"] = outward[0] if outward else "lo"
        jobs = [harness.Job(None, *program, env=node | {"RANK": rank}) for rank in "01"]

    def server_and_gloo():
        sockets = set()
        for job in jobs:
            for process in job.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    sockets |= {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        return sockets if len(sockets) >= 2 else None

    try:
        listening = harness.wait_until(server_and_gloo)
    finally:
        (tmp_path / "go").touch()
        for job in jobs:
            job.finish()
    assert {address.ip for address in listening} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("variables", "one_node"),
    [
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2"}, False),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, True),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "LOCAL_WORLD_SIZE": "1"}, False),
    ],
)
def test_a_launch_on_one_node_is_recognised(variables, one_node):
    assert detect_launch(variables).one_node == one_node


def test_ranks_are_numbered_within_and_across_unequal_nodes():
    places = [horovod_variables(["a", "b", "a", "c", "b", "a"], rank) for rank in range(6)]
    names = ("LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")
    for place, expected in zip(places, ["0303", "0213", "1302", "0123", "1212", "2301"], strict=True):
        assert "".join(place[f"HOROVOD_{name}"] for name in names) == expected


def test_the_server_listens_on_loopback_or_on_the_chosen_interface():
    assert network.listening_address(None, one_node=True) == network.listening_address("lo", False) == "127.0.0.1"
    with pytest.raises(InputError, match=r"cluster.interface is ib9.*Choose one of lo"):
        network.listening_address("ib9", one_node=False)


@pytest.mark.parametrize(
    ("status", "requeued"),
    [
        *(({"state": "stopped", "reason": reason}, True) for reason in ("SIGUSR1", "time limit", "max_time")),
        *(({"state": "stopped", "reason": reason}, False) for reason in ("STOP file", "SIGINT", "SIGTERM")),
        *(({"state": state, "reason": "SIGUSR1"}, False) for state in ("finished", "failed", "running")),
        ({"state": "stopped", "reason": "SIGUSR1", "idle_stops": 3}, False),
    ],
)
def test_only_a_run_that_ran_out_of_time_is_requeued(config, tmp_path, monkeypatch, status, requeued):
    harness.fake_command(tmp_path, monkeypatch, "scontrol", f'echo "$@" > {tmp_path}/called')
    harness.fake_command(tmp_path, monkeypatch, "squeue", "echo RUNNING N/A")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/status.json").write_text(json.dumps(status | {"step": 5}))
    assert main(["requeue", str(config())]) == int("idle_stops" in status)
    assert [path.read_text() for path in tmp_path.glob("called")] == (["requeue 7\n"] if requeued else [])


@pytest.mark.parametrize(
    ("state", "reason", "requeued"),
    [("SIGNALING", "SIGTERM", True), ("COMPLETING", "SIGTERM", False), ("RUNNING", "STOP file", False)],
)
def test_a_users_stop_wins_over_pre_emption(config, tmp_path, monkeypatch, state, reason, requeued):
    harness.fake_command(tmp_path, monkeypatch, "scontrol", f"touch {tmp_path}/called")
    harness.fake_command(tmp_path, monkeypatch, "squeue", f"echo {state} 2024-01-02T03:04:05")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    write_stopped_status(tmp_path, reason)
    assert main(["requeue", str(config())]) == 0 and (tmp_path / "called").exists() == requeued


def write_stopped_status(folder, reason):
    (folder / "run").mkdir()
    (folder / "run/status.json").write_text(json.dumps({"state": "stopped", "reason": reason, "step": 1}))


def test_the_time_left_is_the_shortest_of_a_jobs_own_components(tmp_path, monkeypatch):
    script = 'test "$3$SQUEUE_STATES" = --jobs=9 && echo 9:00 && echo UNLIMITED && echo 2:00'
    harness.fake_command(tmp_path, monkeypatch, "squeue", script)
    monkeypatch.setenv("SQUEUE_STATES", "PENDING")
    submitted_by_a_task = {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1"}
    assert slurm_time_left(submitted_by_a_task) == 120


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if not all(map(shutil.which, slurm_cluster.PROGRAMS)) or os.geteuid():
        pytest.skip("needs root, and SLURM's daemons and clients")
    with slurm_cluster.running_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def submit(slurm, config, *overrides):
    sizes = ["--ntasks-per-node=1", "--cpus-per-task=1", f"--output={config.parent}/log"]
    return slurm("sbatch", "--parsable", *sizes, SCRIPT, config, "cluster.interface=lo", *overrides)


def test_the_cpu_script_is_signalled_requeues_and_matches_the_unbroken_run(slurm, config, tmp_path):
    long = {"training": {"epochs": 40}, "optimizer": {"lr": 0.01}}
    job = submit(slurm, config(**long))
    harness.wait_until(lambda: harness.status(tmp_path / "run").get("state") == "running")
    slurm("scancel", "--signal=USR1", job)
    harness.wait_until(lambda: (state := slurm.job(job))["Restarts"] == "1" and state["JobState"] == "PENDING")
    assert harness.status(tmp_path / "run")["reason"] == "SIGUSR1"
    time.sleep(3)  # a start within the same second would meet the old, revoked credential
    slurm("scontrol", "update", f"jobid={job}", "starttime=now")
    harness.wait_until(lambda: slurm.job(job)["JobState"] in ("COMPLETED", "FAILED"), timeout=300)
    log = (tmp_path / "log").read_text()
    assert (slurm.job(job)["JobState"], slurm.job(job)["Restarts"]) == ("COMPLETED", "1"), log
    assert log.count("Processes: 2") == 2 and "Resuming after step" in log

    assert main([str(config(**long)), f"output={tmp_path}/unbroken"]) == 0
    harness.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_failed_job_is_not_requeued(slurm, config, tmp_path):
    write_stopped_status(tmp_path, "SIGUSR1")
    job = submit(slurm, config(), "data.train=missing.xyz")
    harness.wait_until(lambda: slurm.job(job)["JobState"] == "FAILED")
    assert slurm.job(job)["Restarts"] == "0"
    assert (tmp_path / "log").read_text().count("no file missing.xyz") == 1


def test_a_task_of_an_array_reads_its_own_time_and_requeues_only_itself(slurm, config, tmp_path):
    write_stopped_status(tmp_path, "SIGUSR1")
    (tmp_path / "array.sh").write_text(f"""#!/bin/sh
test "$SLURM_JOB_ID" = "$SLURM_ARRAY_JOB_ID" || exec sleep 200
until test -e go; do sleep 0.1; done
{sys.executable} -c 'from hvdtrain.training.slurm import *; print(slurm_time_left())' > left
hvdtrain requeue {config()}
""")
    array = slurm("sbatch", "--parsable", "--array=0-1", "--time=60", f"--chdir={tmp_path}", tmp_path / "array.sh")
    try:
        harness.wait_until(lambda: slurm("squeue", "-h", "-j", array, "-o", "%T").split() == ["RUNNING"] * 2)
        slurm("scontrol", "update", f"jobid={array}_0", "timelimit=10")
        (tmp_path / "go").touch()
        harness.wait_until(lambda: slurm.job(f"{array}_1")["Restarts"] == "1")
        other = slurm.job(f"{array}_0")
    finally:
        slurm("scancel", array)
    assert (other["JobState"], other["Restarts"]) == ("RUNNING", "0")
    assert 3400 < float((tmp_path / "left").read_text()) <= 3600


def test_a_job_that_is_pre_empted_with_a_grace_time_saves_and_requeues(slurm, config, tmp_path):
    job = submit(slurm, config(training={"epochs": 100_000}))
    try:
        harness.wait_until(lambda: harness.status(tmp_path / "run").get("state") == "running")
        slurm("sbatch", "--partition=urgent", "--ntasks=4", "--output=/dev/null", "--wrap=true")
        harness.wait_until(lambda: slurm.job(job)["JobState"] not in ("RUNNING", "SIGNALING", "COMPLETING"))
        state = slurm.job(job)
    finally:
        slurm("scancel", job)
    assert (state["JobState"], state["Restarts"]) == ("PENDING", "1"), (tmp_path / "log").read_text()
    assert harness.status(tmp_path / "run")["reason"] == "SIGTERM" and harness.last_checkpoint(tmp_path / "run")


def test_srun_from_an_interactive_shell_is_a_launch_but_the_shell_and_its_batch_jobs_are_none(slurm, tmp_path):
    (tmp_path / "size").write_text(f"""#!{sys.executable}
import sys
from hvdtrain.distributed.launchers import detect_launch
with open(sys.argv[1] + ".seen", "a") as seen:
    print(getattr(detect_launch(), "size", "alone"), file=seen)
""")
    (tmp_path / "size").chmod(0o755)
    typed = [
        "./size shell",
        "setsid --wait ./size detached </dev/null >/dev/null 2>&1",
        "srun --overlap ./size srun",
        "srun --overlap sh -c './size wrapped; true'",
        "srun --overlap --pty ./size pty",
        "sbatch --ntasks=1 --wrap './size batch; exec ./size exec'",
        "srun --overlap hvdtrain doctor --interface=lo > doctor",
        "true",
    ]
    # The step's second task has no terminal, and ends at once as an interactive bash would.
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0), open(terminal) as screen:  # noqa: PTH123
        streams = {"stdin": screen, "stdout": screen, "stderr": screen}
        command = ["srun", "--ntasks=2", "--pty", "bash", "--norc", "-c", f"test -t 0 || exit 0; {'; '.join(typed)}"]
        subprocess.run(command, cwd=tmp_path, env=slurm.environment, timeout=200, check=True, **streams)
    harness.wait_until(lambda: (tmp_path / "exec.seen").exists() and (tmp_path / "exec.seen").read_text())
    seen = {path.stem: path.read_text().split() for path in tmp_path.glob("*.seen")}
    alone, launched = ("shell", "detached", "batch", "exec"), ("srun", "wrapped", "pty")
    assert seen == {name: ["alone"] for name in alone} | {name: ["2", "2"] for name in launched}
    assert "right sum on all 2 ranks" in (tmp_path / "doctor").read_text()


def test_doctor_has_a_row_for_each_rank_under_srun(slurm):
    output = slurm("srun", "--nodes=2", "--ntasks=3", "hvdtrain", "doctor", "--interface=lo")
    assert re.findall(rf"(?m)^(\d) +{re.escape(socket.gethostname())} +(?:cpu|cuda)", output) == ["0", "1", "2"]


@pytest.mark.full
def test_the_chosen_interface_is_used_although_the_host_name_has_no_address():
    if os.geteuid() or harness.Job(None, "unshare", "--uts", "true").finish(None).process.returncode:
        pytest.skip("needs root, to change the host name in a namespace")
    script = "hostname nowhere.invalid && exec hvdtrain doctor --interface lo"
    ranks = [{"RANK": rank, "WORLD_SIZE": "2", "HVDTRAIN_JOB_ID": "nameless"} for rank in "01"]
    jobs = [harness.Job(None, "unshare", "--uts", "sh", "-c", script, env=env) for env in ranks]
    assert "right sum on all 2 ranks" in "".join(job.finish().stdout for job in jobs)
