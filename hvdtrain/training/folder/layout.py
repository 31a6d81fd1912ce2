"""What a checkpoint holds in the present version of its format. `migrations` brings older ones to this layout."""

from typing import Any, TypedDict

import numpy as np
from torch import Tensor


class Budget(TypedDict):
    """What training.budget was turned into."""

    duration: str
    epochs: int
    in_place_of: int | None  # the config's own training.epochs, if it set any


class SplitSummary(TypedDict):
    """Enough about the training or the validation frames to tell whether they have changed."""

    digest: str  # of the files' content
    frames: int
    labels: dict[str, float]  # sums that show whether a reader now gives other labels
    reading: list[list[Any]]  # the files' settings, each with the number of files in a row that have them
    first_file: str


class RunIdentity(TypedDict):
    """The part that is the same in all checkpoints of a run. `setup.History` explains most of it."""

    config: dict[str, Any]
    data: dict[str, SplitSummary]
    defaults: dict[str, Any]
    fine_tuned: bool
    started_from: dict[str, Any] | None
    replay: dict[str, Any] | None
    budget: Budget | None
    seen_before: dict[str, Any]  # the fields of `SeenFrames`
    kept_for_test: np.ndarray  # as in `Dataset`


class StateSnapshot(TypedDict):
    """The part that changes with every step. Nothing in it depends on the number of ranks."""

    recipe: dict[str, Any]
    weights: dict[str, Tensor]
    ema: dict[str, Any]
    optimizer: dict[str, Any]
    schedule: dict[str, float]
    position: dict[str, Any]  # the fields of `Position`
    best_weights: dict[str, Tensor] | None
    validation: str | None  # the text of validation.json
    logger_id: str
    metrics: dict[str, Any]  # the sums of the errors in the epoch under way
    seconds: dict[str, float]  # of that epoch, by activity


class Checkpoint(RunIdentity, StateSnapshot):
    """All that a run needs to resume."""

    metrics_length: int  # of metrics.jsonl when it was saved, in bytes
