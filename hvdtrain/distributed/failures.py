"""Ending a job of several ranks so that the cause is said first, and once."""

import atexit
import contextlib
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from hvdtrain.distributed import engine
from hvdtrain.distributed.engine import RankLostError
from hvdtrain.distributed.launchers import is_first_rank
from hvdtrain.runtime.errors import ExplainedError, show

_WAIT_FOR_OTHERS = 5.0
_ONLY_AN_ECHO = "Horovod has been shut down"


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """An explained error on one rank is raised on all, if they are at a point where they can hear of it."""
    try:
        yield
    except ExplainedError as error:
        ranks = engine.Engine.current
        if ranks is None or error.known_to_all_ranks or engine.is_lost_rank(error):
            raise
        raise ranks.share_failure(error, _WAIT_FOR_OTHERS) from None


def end_rank(error: BaseException) -> NoReturn:
    """Report `error` and exit at once: Horovod's clean-up would wait for ranks that may never answer."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher is already ending the job
    ranks = engine.Engine.current
    if ranks is not None and engine.is_lost_rank(error):
        time.sleep(1)  # the rank that failed speaks first
        show(describe(error))
    elif not isinstance(error, ExplainedError):
        print(f"hvdtrain: rank {ranks.rank if ranks else '?'} failed:", file=sys.stderr)
        traceback.print_exception(error)
    elif ranks is not None:
        _show_once(ranks, error)
    else:
        if not is_first_rank():
            # Rank 0 most likely has the same error, and the launcher then ends this rank while it waits.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(2 * _WAIT_FOR_OTHERS)
        show(str(error))
    exit_at_once(getattr(error, "exit_status", 1))


def exit_at_once(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def describe(error: BaseException) -> str:
    """One line on a failure, for the log and for status.json."""
    if isinstance(error, ExplainedError):
        return str(error)
    if engine.is_lost_rank(error):
        said = " ".join(str(error).split()).rstrip(".")
        if re.search(r"\b(nccl|cuda|libcuda|cuCtx|GetGpuEvent)", said, re.IGNORECASE):
            return (
                f"An exchange between GPUs failed: {said}. If another rank gave a cause, that is above. The same "
                "command resumes, and with NCCL_DEBUG=WARN set, NCCL gives its reasons."
            )
        return (
            "Another rank has failed, was killed, or has not answered within cluster.timeout. If it gave a "
            "cause, that is above. Run the same command to resume."
        ) + ("" if said.startswith(_ONLY_AN_ECHO) else f" Horovod said: {said}.")
    return f"{type(error).__name__}: {error}"


def _show_once(ranks: engine.Engine, error: ExplainedError) -> None:
    if not error.known_to_all_ranks:
        show(f"rank {ranks.rank}: {error}")
        return
    if ranks.rank == 0:
        show(str(error))
    # The first exit makes the launcher kill the rest, so nobody leaves before the message is out.
    with contextlib.suppress(Exception):
        ranks.gather(None, _WAIT_FOR_OTHERS)


@contextmanager
def abandoning_lost_ranks() -> Iterator[None]:
    """If a rank is lost inside this, the process skips Horovod's exit handler, which would wait for NCCL for ever."""
    try:
        yield
    except RankLostError:
        atexit.register(exit_at_once, 1)
        raise
