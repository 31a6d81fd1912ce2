"""Asking SLURM about the job that this process is part of."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Mapping

log = logging.getLogger(__name__)


def slurm_job(environment: Mapping[str, str] = os.environ) -> str | None:
    """The name by which squeue and scontrol mean this job and no other, or None outside a job."""
    job = environment.get("SLURM_JOB_ID") or None
    # One task of an array has the number of the whole array. The array's variables are trusted for no other job,
    # since a job that a task submits inherits them.
    task = environment.get("SLURM_ARRAY_TASK_ID")
    if task and job == environment.get("SLURM_ARRAY_JOB_ID"):
        return f"{job}_{task}"
    return job


def ask_squeue(job: str, columns: str) -> list[str]:
    """squeue's row for each component of a job, or no row if squeue fails."""
    command = ["squeue", "--noheader", f"--Format={columns}", f"--jobs={job}"]
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True, env=unfiltered)
    except (OSError, subprocess.SubprocessError):
        return []
    return [row.strip() for row in answer.stdout.splitlines() if row.strip()]


def slurm_time_left(environment: Mapping[str, str] = os.environ) -> float | None:
    """Seconds until the SLURM job's time limit, or None outside a job or without a limit."""
    job = slurm_job(environment)
    if job is None:
        return None
    # squeue is asked first because the variable misses an extension, and is absent before SLURM 23.02.
    rows = ask_squeue(job, "TimeLeft")
    limits = [seconds for seconds in map(_seconds, rows) if seconds is not None]
    if limits:
        return min(limits)
    if rows and set(rows) <= {"UNLIMITED", "NOT_SET"}:
        return None
    if environment.get("SLURM_JOB_END_TIME", "").isdecimal():
        return int(environment["SLURM_JOB_END_TIME"]) - time.time()
    log.warning("squeue did not give this job's time limit. Set training.max_time, or sbatch --signal=USR1@120.")
    return None


def _seconds(duration: str) -> int | None:
    """The length of a duration as squeue prints it, or None for a word such as UNLIMITED."""
    parts = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)
    if parts is None:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
