"""In a SLURM batch script: requeue the job if its run stopped for lack of time."""

import argparse
import os
import subprocess

from hvdtrain.cli import train
from hvdtrain.runtime.errors import ExplainedError, InputError
from hvdtrain.runtime.files import user_path
from hvdtrain.training.stopping import OUT_OF_TIME

add_arguments = train.add_arguments

_MOST_IDLE_STOPS = 3


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.config.loading import load_config
    from hvdtrain.training.run_folder import RunFolder

    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise InputError("`hvdtrain requeue` belongs in a SLURM batch script, after the training command.")
    status = RunFolder(user_path(load_config(arguments.config, arguments.overrides).output)).read_status()
    if status.get("state") != "stopped" or status.get("reason") not in OUT_OF_TIME:
        print(f"Not requeueing: the run is {status.get('state', 'not started')} ({status.get('reason')}).")
        return 0
    if status.get("idle_stops", 0) >= _MOST_IDLE_STOPS:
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
