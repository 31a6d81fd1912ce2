"""Turning training.budget into a number of epochs, by a rehearsal of the run that leaves no trace."""

import contextlib
import copy
import logging
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import with_values
from hvdtrain.config.schema import Config
from hvdtrain.config.values import seconds
from hvdtrain.data import plan
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.errors import Interruption
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.runtime.text import counted
from hvdtrain.training.folder.files import RunFolder
from hvdtrain.training.folder.writer import RunWriter
from hvdtrain.training.loop import Loop
from hvdtrain.training.observers import Observer
from hvdtrain.training.optim.soap import STEPS_PER_REFRESH
from hvdtrain.training.state import Position, TrainingState
from hvdtrain.training.stopping import StopRequests

log = logging.getLogger(__name__)

_REHEARSED_SHARE = 0.04  # of the budget
_LONGEST_REHEARSAL = 120.0  # seconds
_FEWEST_STEPS = 6
_PLANNED_SHARE = 0.94  # the rest is for the rehearsal and for checkpoints
_PREDICTION_COST = 0.4  # of a frame, beside training on it


class _Clock(Observer):
    """Times the steps and the ends of epochs. It goes by medians, since compiling and a busy machine make outliers."""

    def __init__(self, duration: float) -> None:
        self._duration = duration
        self._last: float | None = None
        self._steps: list[float] = []  # seconds
        self._epoch_ends: list[float] = []

    def stepped(self, position: Position) -> None:
        self._lap(self._steps)

    def recorded(self, records: Sequence[dict[str, Any]], best: bool) -> None:
        self._lap(self._epoch_ends)

    def has_seen_enough(self) -> bool:
        if len(self._steps) < _FEWEST_STEPS:
            return False
        return len(self._steps) * self._seconds_per_step() + sum(self._epoch_ends[1:]) >= self._duration

    def seconds_per_epoch(self, steps: int, validation_share: float) -> float:
        training = steps * self._seconds_per_step()
        if len(self._epoch_ends) > 1:  # the first one compiles the kernels for validation
            return training + statistics.median_low(self._epoch_ends[1:])
        return training * (1 + validation_share)

    def _seconds_per_step(self) -> float:
        """Steps differ by their frames, and every tenth has more to do, so they are timed in runs of ten."""
        length = min(STEPS_PER_REFRESH, len(self._steps) // 3)
        starts = range(0, len(self._steps) - length + 1, length)
        return statistics.median_low(sum(self._steps[start : start + length]) for start in starts) / length

    def _lap(self, durations: list[float]) -> None:
        now = time.monotonic()
        if self._last is not None:
            durations.append(now - self._last)
        self._last = now


def epochs_within_budget(
    config: Config, dataset: Dataset, state: TrainingState, ranks: Ranks, stops: StopRequests, identity: dict[str, Any]
) -> int:
    """The number of epochs that fill the budget, which start-up does not use. `state` ends as it was."""
    budget, before = seconds(str(config.training.budget)), copy.deepcopy(state.snapshot(ranks))
    clock = _Clock(min(_REHEARSED_SHARE * budget, _LONGEST_REHEARSAL))
    endless = {"training.epochs": 10**9, "training.patience": None, "training.checkpoint_every": 10**9}
    rehearsal = with_values(config, endless | {"second_stage.start": None})
    own_stops = StopRequests(lambda: clock.has_seen_enough() or bool(stops.urgent_reason()), None, None)
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(Interruption):
        writer = RunWriter(RunFolder(Path(scratch)), ranks)
        Loop(rehearsal, dataset, state, ranks, own_stops, writer, identity, [clock]).train_epochs()
    state.restore(before)
    if reason := next(filter(None, ranks.gather(stops.urgent_reason())), None):
        raise Interruption(reason)

    def share(frames: FrameSet) -> float:
        return _PREDICTION_COST * plan.costs(frames).sum() / plan.costs(dataset.train).sum()

    def plan_epochs() -> tuple[int, float]:
        steps = plan.steps_per_epoch(dataset.train, config.training.batch_size)
        each = clock.seconds_per_epoch(steps, share(dataset.validation))
        return int(_PLANNED_SHARE * budget / each - share(dataset.test)), float(each)

    epochs, each = on_writer(ranks, plan_epochs)
    if epochs < 1:
        log.warning(
            "An epoch takes about %.3g s, and training.budget (%s) has no room for one. The run does "
            "one all the same; training.max_time would stop it sooner.",
            *(each, config.training.budget),
        )
        return 1
    replaced = ", in place of training.epochs" if "epochs" in config.training.model_fields_set else ""
    log.info("Budget: %s gives %s of about %.3g s%s.", config.training.budget, counted(epochs, "epoch"), each, replaced)
    return epochs
