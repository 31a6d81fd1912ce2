"""Failures that are shown as one message, without a traceback."""

import sys

from hvdtrain.runtime.text import visible


class ExplainedError(Exception):
    """A failure whose message holds the cause and the cure."""

    exit_status = 1
    known_to_all_ranks = False  # set once every rank raises it, so that only one of them shows it


class InputError(ExplainedError):
    """A wrong config, data file, model file or launch."""

    exit_status = 2


class FrameError(Exception):
    """What is wrong with one frame, and the cure. The caller adds the names of the file and the frame."""


class Interruption(Exception):
    """Work was abandoned because the run was asked to stop. The message is the reason."""


def show(message: str) -> None:
    """Print a failure's message on stderr, with any control characters made visible."""
    print(f"hvdtrain: error: {visible(message)}", file=sys.stderr, flush=True)
