"""Turning training.budget into a number of epochs, by timing a few steps and then undoing them."""

import logging
import statistics
import time
from dataclasses import replace

from hvdtrain.config.loading import with_defaults, with_values
from hvdtrain.config.values import seconds
from hvdtrain.data import plan
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.runtime.text import counted
from hvdtrain.training import defaults
from hvdtrain.training.folder.layout import Budget
from hvdtrain.training.scoring import Scorer
from hvdtrain.training.setup import Setup
from hvdtrain.training.step import Stepper
from hvdtrain.training.stopping import StopRequests, interrupt_if_any

log = logging.getLogger(__name__)

_TIMED_SHARE = 0.04  # of the budget
_LONGEST_TIMING = 120.0  # seconds
_FEWEST_STEPS = 6
_STEPS_PER_RUN = 10
_PLANNED_SHARE = 0.94  # the rest is for the timing and for checkpoints
_FRAMES_TO_TIME_VALIDATION = 100
_SECONDS_FOR_FILES = 0.03  # with which an epoch ends


def fitted_to_budget(setup: Setup, ranks: Ranks, stops: StopRequests) -> Setup:
    """A new run with as many epochs as fill its budget. Start-up does not count."""
    training = setup.config.training
    duration = str(training.budget)
    before = setup.state.snapshot(ranks)
    per_epoch, for_tests = _timed(setup, ranks, stops, min(_TIMED_SHARE * seconds(duration), _LONGEST_TIMING))
    setup.state.restore(before)

    sets_epochs = "epochs" in training.model_fields_set
    epochs = int((_PLANNED_SHARE * seconds(duration) - for_tests) / per_epoch)
    if epochs < 1:
        log.warning(
            "An epoch takes about %.3g s, and training.budget (%s) has no room for one. The run does one all the "
            "same; training.max_time would stop it sooner.",
            per_epoch,
            duration,
        )
        epochs = 1
    else:
        replaced = ", in place of training.epochs" if sets_epochs else ""
        log.info("Budget: %s gives %s of about %.3g s%s.", duration, counted(epochs, "epoch"), per_epoch, replaced)

    config = with_values(setup.config, {"training.epochs": epochs})
    of_length = defaults.for_the_length(config, setup.dataset.train)
    config = with_defaults(config, of_length)
    setup.state.schedule.config = config.schedule
    budget = Budget(duration=duration, epochs=epochs, in_place_of=training.epochs if sets_epochs else None)
    history = replace(setup.history, defaults=setup.history.defaults | of_length, budget=budget)
    return replace(setup, config=config, history=history)


def _timed(setup: Setup, ranks: Ranks, stops: StopRequests, duration: float) -> tuple[float, float]:
    """The seconds that an epoch takes and those that the final tests take, by the writer's clock."""
    dataset = setup.dataset
    per_step = typical_step(_step_times(setup, ranks, stops, duration))
    steps = plan.steps_per_epoch(dataset.train, setup.config.training.batch_size)

    sample = dataset.train.sample(_FRAMES_TO_TIME_VALIDATION)
    scorer = Scorer(setup, ranks, stops)
    sample_seconds = min(scorer.record(sample, "train", epoch=0)["seconds"] for _ in range(2))  # the first compiles

    def seconds_to_predict(frames: FrameSet) -> float:
        return float(sample_seconds * plan.costs(frames).sum() / plan.costs(sample).sum())

    per_epoch = steps * per_step + seconds_to_predict(dataset.validation) + _SECONDS_FOR_FILES
    return on_writer(ranks, lambda: (per_epoch, seconds_to_predict(dataset.test)))


def _step_times(setup: Setup, ranks: Ranks, stops: StopRequests, duration: float) -> list[float]:
    """Train for about `duration` seconds, not counting any slow moment, and give each step's seconds."""
    times: list[float] = []

    def flags() -> list[bool]:
        is_enough = len(times) >= _FEWEST_STEPS and len(times) * typical_step(times) >= duration
        return [is_enough or stops.urgent_reason() is not None]

    stepper = Stepper(setup, ranks, total_steps=10**9)
    while True:
        started = time.monotonic()
        for step in stepper.rest_of_epoch(flags):
            times.append(time.monotonic() - started)
            if any(step.flags):
                interrupt_if_any(ranks.gather(stops.urgent_reason()))
                return times
            started = time.monotonic()
        setup.state.position.end_epoch(loss=None)


def typical_step(times: list[float]) -> float:
    """The usual seconds of a step, without the outliers that compiling and a busy machine make.

    Steps differ by their frames, and some refresh the optimizer, so the median is taken over runs of ten.
    """
    length = min(_STEPS_PER_RUN, len(times) // 3)
    starts = range(0, len(times) - length + 1, length)
    return statistics.median_low(sum(times[start : start + length]) for start in starts) / length
