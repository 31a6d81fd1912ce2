"""Ending a job of several ranks so that the cause is said first, and once."""

import atexit
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from hvdtrain.distributed.engine import LOST_RANK, Engine, RankLostError, gpu_failure_message, is_lost_rank
from hvdtrain.distributed.launchers import is_first_rank
from hvdtrain.runtime.errors import ExplainedError, show

_WAIT_FOR_OTHERS = 5.0  # seconds
_GENERIC_HOROVOD_ERROR = "Horovod has been shut down"
_GPU_ERROR = re.compile(r"\b(nccl|cuda|libcuda|cuCtx|GetGpuEvent)", re.IGNORECASE)


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise one rank's explained error on all ranks, if the others reach a gather in time to hear of it."""
    try:
        yield
    except ExplainedError as error:
        engine = Engine.current
        if engine is None or error.known_to_all_ranks or is_lost_rank(error):
            raise
        raise engine.share_failure(error, _WAIT_FOR_OTHERS) from None


def end_rank(error: BaseException) -> NoReturn:
    """Report `error` and exit at once: Horovod's clean-up would wait for ranks that may never answer."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher is already ending the job
    engine = Engine.current
    if is_lost_rank(error):
        time.sleep(1)  # the rank that failed speaks first
        show(describe(error))
    elif not isinstance(error, ExplainedError):
        print(f"hvdtrain: rank {engine.rank if engine else '?'} failed:", file=sys.stderr)
        traceback.print_exception(error)
    elif engine is not None:
        _show_once(engine, error)
    else:
        _show_before_meeting(error)
    exit_at_once(getattr(error, "exit_status", 1))


def exit_at_once(status: int) -> NoReturn:
    """End the process without running its exit handlers."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def describe(error: BaseException) -> str:
    """Return one line on a failure, for the log and for status.json."""
    if isinstance(error, ExplainedError):
        return str(error)
    if not is_lost_rank(error):
        return f"{type(error).__name__}: {error}"
    reason = " ".join(str(error).split()).rstrip(".")
    if _GPU_ERROR.search(reason):
        return gpu_failure_message(reason)
    if reason.startswith(_GENERIC_HOROVOD_ERROR):
        return LOST_RANK
    return f"{LOST_RANK} Horovod said: {reason}."


def _show_once(engine: Engine, error: ExplainedError) -> None:
    """Show an error on rank 0 if all ranks have it, and otherwise on the rank that has it."""
    if not error.known_to_all_ranks:
        show(f"rank {engine.rank}: {error}")
        return
    if engine.rank == 0:
        show(str(error))
    # The first exit makes the launcher kill the rest, so nobody leaves before the message is out.
    with suppress(Exception):
        engine.gather(None, _WAIT_FOR_OTHERS)


def _show_before_meeting(error: ExplainedError) -> None:
    """Show an error of a rank that cannot ask whether the others have it too."""
    if not is_first_rank():
        # Rank 0 most likely has the same error, and the launcher then ends this rank while it waits.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(2 * _WAIT_FOR_OTHERS)
    show(str(error))


@contextmanager
def abandoning_lost_ranks() -> Iterator[None]:
    """Skip Horovod's exit handler if a rank is lost inside this block. It would wait for NCCL for ever."""
    try:
        yield
    except RankLostError:
        atexit.register(exit_at_once, 1)
        raise
