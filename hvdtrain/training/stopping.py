"""The reasons for which a run saves and stops early. Imports no torch, so signals are caught from the start."""

import logging
import math
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from hvdtrain.distributed.launchers import detect_launch
from hvdtrain.runtime.errors import Interruption

log = logging.getLogger(__name__)

# The values of `reason` in status.json. A user's own stop comes first, so that it wins over a requeue.
OUT_OF_TIME = ("max_time", "SIGUSR1", "time limit")
REASONS = ("STOP file", "SIGINT", "SIGTERM", *OUT_OF_TIME)

_SECONDS_BETWEEN_LOOKS = 0.25  # for the STOP file, which may be on a network file system
_received: set[str] = set()


def _note_signal(number: int, _frame: object) -> None:
    name = signal.Signals(number).name
    if name == "SIGINT" and name in _received:  # a second Ctrl-C means now
        raise KeyboardInterrupt
    _received.add(name)


@contextmanager
def catching_signals() -> Iterator[None]:
    """Inside this, SIGTERM, SIGUSR1 and Ctrl-C ask for a stop instead of ending the process."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _note_signal:
        yield
        return
    previous = {
        number: signal.signal(number, _note_signal) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    }
    try:
        with _grace_under_horovodrun():
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


@contextmanager
def _grace_under_horovodrun() -> Iterator[None]:
    """horovodrun sends SIGTERM to the children of a rank's shell, waits 5 s for them, and freezes the shell.

    Where /bin/sh is bash, the shell has become the rank, which would be frozen at once. So the rank keeps a
    child that passes the signal on and outlives it until the rank is done.
    """
    launch = detect_launch()
    if launch is None or launch.launcher != "horovodrun":
        yield
        return
    relay = "trap 'kill -TERM \"$PPID\"' TERM; exec 3<&0; cat <&3 & until wait; do :; done"
    with subprocess.Popen(["/bin/sh", "-c", relay], stdin=subprocess.PIPE):
        yield


class StopRequests:
    """What this process has seen. Ranks exchange `flags`, so that all stop at the same step."""

    def __init__(
        self, stop_file_exists: Callable[[], bool | None], max_time: float | None, job_time: float | None
    ) -> None:
        """`max_time` and `job_time` are the seconds from now after which to stop."""
        self._stop_file_exists, self._last_look, self._seen = stop_file_exists, -math.inf, set[str]()
        self._deadlines = {"max_time": max_time, "time limit": job_time}
        self._started = time.monotonic()

    def flags(self) -> list[bool]:
        now = time.monotonic()
        if now - self._last_look > _SECONDS_BETWEEN_LOOKS:
            self._last_look = now
            if self._stop_file_exists():
                self._seen.add("STOP file")
        for reason, seconds in self._deadlines.items():
            if seconds is not None and now - self._started >= seconds:
                self._seen.add(reason)
        return [reason in self._seen or reason in _received for reason in REASONS]

    def urgent_reason(self) -> str | None:
        """A reason to drop unfinished work. max_time is none, or a short one would never get anything done."""
        return first_reason([flag and name != "max_time" for name, flag in zip(REASONS, self.flags(), strict=True)])

    def interrupt_if_urgent(self) -> None:
        if reason := self.urgent_reason():
            raise Interruption(reason)


def first_reason(flags: Sequence[float]) -> str | None:
    return next((reason for reason, flag in zip(REASONS, flags, strict=True) if flag), None)


def slurm_job(environment: Mapping[str, str] = os.environ) -> str | None:
    """The name by which squeue and scontrol mean this job and no other, or None outside a job."""
    job = environment.get("SLURM_JOB_ID") or None
    # One task of an array has the number of the whole array. The array's variables are trusted for no other job,
    # since a job that a task submits inherits them.
    if job == environment.get("SLURM_ARRAY_JOB_ID") and (task := environment.get("SLURM_ARRAY_TASK_ID")):
        return f"{job}_{task}"
    return job


def ask_squeue(job: str, columns: str) -> list[str]:
    """A row for each component of the job. There are none if squeue fails."""
    command = ["squeue", "--noheader", f"--Format={columns}", f"--jobs={job}"]
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True, env=unfiltered)
    except (OSError, subprocess.SubprocessError):
        return []
    return [row.strip() for row in answer.stdout.splitlines() if row.strip()]


def slurm_time_left(environment: Mapping[str, str] = os.environ) -> float | None:
    """Seconds until the SLURM job's time limit, or None outside a job or without a limit."""
    if not (job := slurm_job(environment)):
        return None
    # squeue is asked first because the variable misses an extension, and is absent before SLURM 23.02.
    rows = ask_squeue(job, "TimeLeft")
    if limits := [seconds for seconds in map(_seconds, rows) if seconds is not None]:
        return min(limits)
    if rows and set(rows) <= {"UNLIMITED", "NOT_SET"}:
        return None
    if environment.get("SLURM_JOB_END_TIME", "").isdecimal():
        return int(environment["SLURM_JOB_END_TIME"]) - time.time()
    log.warning("squeue did not give this job's time limit. Set training.max_time, or sbatch --signal=USR1@120.")
    return None


def _seconds(duration: str) -> int | None:
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in parts.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
