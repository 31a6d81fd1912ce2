"""The reasons for which a run saves and stops early. Imports no torch, so signals are caught from the start."""

import math
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hvdtrain.distributed.launchers import detect_launch
from hvdtrain.runtime.errors import Interruption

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
    """A context inside which SIGTERM, SIGUSR1 and Ctrl-C ask for a stop instead of ending the process."""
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
    """A context that keeps horovodrun from freezing this rank while it saves.

    horovodrun sends SIGTERM to the children of a rank's shell, waits 5 s for them, and freezes the shell.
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
    """The requests to stop that this process has seen. Ranks exchange `flags`, so that all stop at the same step."""

    def __init__(self, stop_file_exists: Callable[[], bool], max_time: float | None, job_time: float | None) -> None:
        """`max_time` and `job_time` are the seconds from now after which to stop."""
        self._stop_file_exists = stop_file_exists
        self._last_look = -math.inf
        self._seen: set[str] = set()
        self._deadlines = {"max_time": max_time, "time limit": job_time}
        self._started = time.monotonic()

    def flags(self) -> list[bool]:
        """For each of REASONS, whether it holds."""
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
        interrupt_if_any([self.urgent_reason()])


def first_reason(flags: Sequence[float]) -> str | None:
    """The first of REASONS whose flag is set."""
    for reason, flag in zip(REASONS, flags, strict=True):
        if flag:
            return reason
    return None


def interrupt_if_any(reasons: Sequence[str | None]) -> None:
    """Raise an Interruption if any of the ranks' reasons to stop is one."""
    reason = first_reason([name in reasons for name in REASONS])
    if reason:
        raise Interruption(reason)
