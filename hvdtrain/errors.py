"""Failures that are shown as one message, without a traceback."""


class ExplainedError(Exception):
    """A failure whose message holds the cause and the cure."""

    exit_status = 1


class InputError(ExplainedError):
    """A wrong config, data file, model file or launch."""

    exit_status = 2
