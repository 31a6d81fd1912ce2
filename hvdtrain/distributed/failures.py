"""Ending a job of several ranks so that the cause is said first, and once."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

from hvdtrain.distributed import engine
from hvdtrain.distributed.launchers import is_first_rank
from hvdtrain.runtime.errors import ExplainedError, show

_WAIT_FOR_OTHERS = 5.0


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
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(getattr(error, "exit_status", 1))


def describe(error: BaseException) -> str:
    """One line on a failure, for the log and for status.json."""
    if isinstance(error, ExplainedError):
        return str(error)
    if engine.is_lost_rank(error):
        return (
            "Another rank has failed, was killed, or has not answered within cluster.timeout. If it gave a "
            "cause, that is above. Run the same command to resume."
        )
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
