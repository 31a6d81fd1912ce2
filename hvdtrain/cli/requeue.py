"""In a SLURM batch script: requeue the job if its run stopped for lack of time or was pre-empted."""

import argparse
import subprocess

from hvdtrain.cli import train
from hvdtrain.runtime.errors import ExplainedError, InputError
from hvdtrain.runtime.files import user_path
from hvdtrain.training.slurm import ask_squeue, slurm_job
from hvdtrain.training.stopping import OUT_OF_TIME

add_arguments = train.add_arguments

_MOST_IDLE_STOPS = 3


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.config.loading import load_config
    from hvdtrain.training.folder.files import RunFolder

    job = slurm_job()
    if not job:
        raise InputError("`hvdtrain requeue` belongs in a SLURM batch script, after the training command.")
    config = load_config(arguments.config, arguments.overrides)
    status = RunFolder(user_path(config.output)).read_status()
    reason = status.get("reason") if status.get("state") == "stopped" else None
    preempted = reason == "SIGTERM" and _is_preempted(job)
    if not preempted and reason not in OUT_OF_TIME:
        print(f"Not requeueing: the run is {status.get('state', 'not started')} ({status.get('reason')}).")
        return 0
    if not preempted and status.get("idle_stops", 0) >= _MOST_IDLE_STOPS:
        raise ExplainedError(
            f"Not requeueing: {status['idle_stops']} jobs in a row ran out of time before their first step. Ask for "
            "more time, or prepare the data beforehand with `hvdtrain check`."
        )
    print(f"Requeueing job {job} after step {status['step']}.", flush=True)
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ExplainedError(f"SLURM did not requeue job {job} ({error}). Submit the script again to resume.") from None
    return 0


def _is_preempted(job: str) -> bool:
    """Return whether the job is in the grace time of a pre-emption, which begins with SIGTERM.

    Before 24.05, SLURM takes a job that ends within that time for completed, and does not requeue it.
    """
    rows = ask_squeue(job, "State,PreemptTime")
    if not rows:
        print("squeue did not say whether this job was pre-empted. If it was, submit the script again to resume.")
    for row in rows:
        columns = row.split()
        # A job that is no longer running was cancelled, or SLURM has already requeued it.
        is_running = columns[0] in ("RUNNING", "SIGNALING")
        has_preempt_time = columns[-1] not in ("N/A", "None")
        if is_running and has_preempt_time:
            return True
    return False
