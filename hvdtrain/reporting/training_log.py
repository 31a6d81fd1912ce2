"""What is printed while a run trains."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from hvdtrain.data.speed_up import SpeedUp
from hvdtrain.kernels.choosing import summarise_ranks
from hvdtrain.reporting.console import error_lines
from hvdtrain.reporting.data_summary import log_dataset
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.text import counted
from hvdtrain.training.observers import Observer, RunStart
from hvdtrain.training.state import Position

log = logging.getLogger(__name__)

_DOMINANT_SHARE = 0.35
_ADVICE = {
    "data": (
        "waiting for batches. Give each rank more CPU cores (--cpus-per-task), or put data.cache on a faster file "
        "system."
    ),
    "waiting": (
        "waiting for other ranks. Raise training.batch_size or use fewer ranks (`hvdtrain check --ranks N` shows the "
        "balance), and between nodes check cluster.interface."
    ),
}


class TrainingLog(Observer):
    """The observer that prints a run's data and model, a progress bar, and each epoch's errors."""

    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._advised = False

    def started(self, run: RunStart) -> None:
        self._run = run
        position = run.state.position
        weights = run.state.weights.flat
        log_dataset(run.dataset, run.config)
        log.info(
            "Model: %s with %s parameters in %s. Kernels: %s. Processes: %d on %s, threads each: %d.",
            run.state.recipe.name,
            f"{weights.numel():,}",
            run.config.dtype,
            summarise_ranks(run.kernels),
            len(run.kernels),
            weights.device.type,
            torch.get_num_threads(),
        )
        _log_useful_ranks(run)
        if run.resumed:
            log.info("Resuming after step %d, in epoch %d.", position.step, position.epoch + 1)

    def measured_start(self, records: Sequence[dict[str, Any]]) -> None:
        for record in records:
            frames = counted(record["frames"], f"{record['split']} frame")
            log.info("Starting model, RMSE on %s: %s", frames, error_lines(record))

    def stepped(self, position: Position) -> None:
        if self._progress is None:
            title = f"Epoch {position.epoch + 1}/{self._run.config.training.epochs}"
            self._progress = Progress(title, self._run.steps_per_epoch, len(self._run.kernels), position.batch - 1)
        self._progress.advance()

    def recorded(self, records: Sequence[dict[str, Any]], best: bool) -> None:
        self.close()
        first, last = records[0], records[-1]
        if first["split"] == "test":
            for record in records:
                log.info("Test RMSE on %s: %s", record["file"], error_lines(record, "no labels"))
            return
        if first["epoch"] > 1:  # the first epoch warms up
            self._advise_once(first["timing"])
        seconds = sum(record["seconds"] for record in records)
        mark = "  best" if best else ""
        errors = error_lines(last, suffix=f"  ({seconds:.1f} s){mark}")
        log.info("Epoch %d/%d  %s RMSE: %s", last["epoch"], self._run.config.training.epochs, last["split"], errors)

    def _advise_once(self, timing: dict[str, float]) -> None:
        if self._advised:
            return
        tip = advice(timing)
        if tip:
            log.warning("%s", tip)
            self._advised = True

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None


def _log_useful_ranks(run: RunStart) -> None:
    ranks = len(run.kernels)
    useful_ranks = SpeedUp(run.dataset.train, run.config).useful_ranks()
    estimate = f"With batches of {run.config.training.batch_size}, up to {counted(useful_ranks, 'rank')} would pay"
    if ranks > useful_ranks:
        log.warning("%s, and this run has %d. Use fewer, or start with a larger training.batch_size.", estimate, ranks)
    else:
        log.info("%s.", estimate)


def advice(timing: dict[str, float]) -> str | None:
    """Return what to do if much of an epoch went to waiting for batches or for other ranks, and otherwise None."""
    activity = max(_ADVICE, key=timing.__getitem__)
    if timing[activity] > _DOMINANT_SHARE:
        return f"{timing[activity]:.0%} of the time is spent {_ADVICE[activity]}"
    return None
