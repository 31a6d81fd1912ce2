"""Turning training.budget into a number of epochs, by a rehearsal of the run that leaves no trace."""

import contextlib
import copy
import logging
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
from hvdtrain.data.store import FrameSet
from hvdtrain.runtime.errors import Interruption
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.runtime.text import counted
from hvdtrain.training.loop import Loop
from hvdtrain.training.observers import Observer
from hvdtrain.training.run_folder import RunFolder
from hvdtrain.training.run_writer import RunWriter
from hvdtrain.training.state import Position, TrainingState
from hvdtrain.training.stopping import StopRequests

log = logging.getLogger(__name__)

_REHEARSED_SHARE, _LONGEST_REHEARSAL = 0.02, 120.0  # of the budget, and in seconds
_FEWEST_STEPS = 6
_PLANNED_SHARE = 0.96  # the rest is for start-up, checkpoints and a machine that slows down
_PREDICTION_COST = 0.4  # of a frame, beside training on it


class _Clock(Observer):
    def __init__(self, duration: float) -> None:
        self._duration, self._steps, self._epochs = duration, list[float](), list[float]()

    def stepped(self, position: Position) -> None:
        self._steps.append(time.monotonic())

    def recorded(self, records: Sequence[dict[str, Any]], best: bool) -> None:
        self._epochs.append(time.monotonic())

    def has_seen_enough(self) -> bool:
        return len(self._steps) >= _FEWEST_STEPS and time.monotonic() - self._steps[0] >= self._duration

    def seconds_per_epoch(self, steps: int, validation_share: float) -> float:
        """The first epoch or, if few have ended, the first third of the steps only warms up."""
        if len(self._epochs) > 2:
            return (self._epochs[-1] - self._epochs[0]) / (len(self._epochs) - 1)
        timed = self._steps[len(self._steps) // 3 :]
        has_validation = any(timed[0] < end < timed[-1] for end in self._epochs)
        return (timed[-1] - timed[0]) / (len(timed) - 1) * steps * (1 if has_validation else 1 + validation_share)


def epochs_within_budget(
    config: Config, dataset: Dataset, state: TrainingState, ranks: Ranks, stops: StopRequests, identity: dict[str, Any]
) -> int:
    """The budget began when `stops` did. `state` ends as it was."""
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
        return int((_PLANNED_SHARE * budget - stops.elapsed) / each - share(dataset.test)), float(each)

    epochs, each = on_writer(ranks, plan_epochs)
    if epochs < 1:
        log.warning(
            "An epoch takes about %.3g s, and training.budget (%s) has no room for one after start-up. The run does "
            "one all the same; training.max_time would stop it sooner.",
            *(each, config.training.budget),
        )
        return 1
    replaced = ", in place of training.epochs" if "epochs" in config.training.model_fields_set else ""
    log.info("Budget: %s gives %s of about %.3g s%s.", config.training.budget, counted(epochs, "epoch"), each, replaced)
    return epochs
