"""The epochs of a run: steps, validation, the best model, checkpoints and the final tests."""

import json
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.config.values import seconds
from hvdtrain.data import plan
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.evaluation.parity import ParitySample
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import ExplainedError, Interruption
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.training import timing
from hvdtrain.training.folder.writer import RunWriter
from hvdtrain.training.observers import Observer
from hvdtrain.training.origin import validation_errors
from hvdtrain.training.scoring import Scorer
from hvdtrain.training.setup import Setup
from hvdtrain.training.step import Stepper
from hvdtrain.training.stopping import StopRequests, first_reason

log = logging.getLogger(__name__)

Record = dict[str, Any]  # a line of metrics.jsonl

_FRAMES_FOR_STARTING_ERRORS = 200


class Loop:
    """Takes a run through its remaining epochs. Every rank has one, and all make the same decisions."""

    def __init__(
        self, setup: Setup, ranks: Ranks, stops: StopRequests, writer: RunWriter, observers: Sequence[Observer]
    ) -> None:
        self._config, self._dataset, self._state = setup.config, setup.dataset, setup.state
        self._is_fine_tuned = setup.history.is_fine_tuned
        self._identity = setup.identity()
        self._model_without_weights = setup.model_without_weights()
        self._ranks = ranks
        self._stops = stops
        self._writer = writer
        self._observers = observers
        self.steps_per_epoch = plan.steps_per_epoch(setup.dataset.train, setup.config.training.batch_size)
        self._stepper = Stepper(setup, ranks, total_steps=self.steps_per_epoch * setup.config.training.epochs)
        self._scorer = Scorer(setup, ranks, stops)
        self._last_save = time.monotonic()

    def reason_to_finish(self) -> str | None:
        """Why there is no further epoch, or None if there is one."""
        training, position = self._config.training, self._state.position
        if position.batch:  # an epoch under way is always completed
            return None
        if training.patience is not None and position.stale_epochs >= training.patience:
            return f"no better loss in {position.stale_epochs} epochs"
        if position.epoch >= training.epochs:
            return f"all {position.epoch} epochs are done"
        return None

    def run(self) -> None:
        """Train to the end. A request to stop is raised as an Interruption, after a checkpoint."""
        self._save()
        try:
            if self._is_fine_tuned and not self._state.position.step:
                self._measure_start()
            while not self.reason_to_finish():
                self._train_epoch()
                self._end_epoch()
            tests = self._test(list(self._dataset.test.by_file()))
        except Interruption:
            self._save()
            raise
        self._state.position.finished = True
        self._save(tests)
        if tests:
            self._announce(tests, best=False)

    def untested_files(self) -> list[tuple[Path, FrameSet]]:
        """The files of data.test that a finished run has no record of, with their frames."""

        def read_tested() -> list[list[Any]]:
            return [[record.get("file"), record["frames"]] for record in self._writer.folder.read_metrics()]

        tested = on_writer(self._ranks, read_tested)
        files = self._dataset.test.by_file()
        return [(path, frames) for path, frames in files if [str(path), len(frames)] not in tested]

    def add_tests(self, files: Sequence[tuple[Path, FrameSet]]) -> None:
        """Evaluate the saved model on more test files, and log the errors."""
        records = self._test(files)
        self._writer.append_metrics(records)
        self._announce(records, best=False)

    def best_model(self) -> SavedModel | None:
        """The content of the run's model file, or None before the first epoch has ended."""
        if self._state.best_weights is None:
            return None
        origin = self._model_without_weights.origin | {"validation": validation_errors(self._state.validation)}
        return replace(self._model_without_weights, weights=self._state.best_weights, origin=origin)

    def _measure_start(self) -> None:
        """Show the errors of the model that is about to be fine-tuned."""
        records = [self._scorer.record(self._dataset.train.sample(_FRAMES_FOR_STARTING_ERRORS), "train", epoch=0)]
        if len(self._dataset.validation):
            records.append(self._scorer.record(self._dataset.validation, "validation", epoch=0))
        for observer in self._observers:
            observer.measured_start(records)

    def _save(self, closing_records: Sequence[Record] = (), in_background: bool = False) -> None:
        snapshot = self._state.snapshot(self._ranks)
        keep = self._config.training.keep_checkpoints
        write = partial(self._writer.save_checkpoint, snapshot, self._identity, keep, closing_records)
        if in_background:
            self._writer.in_background(write)
        else:
            write()
        self._last_save = time.monotonic()

    def _train_epoch(self) -> None:
        position = self._state.position
        for step in self._stepper.rest_of_epoch(self._flags):
            for observer in self._observers:
                observer.stepped(position)
            checkpoint_is_due, *stop_flags = step.flags
            reason_to_stop = first_reason(stop_flags)
            if reason_to_stop:
                raise Interruption(reason_to_stop)
            if checkpoint_is_due and not step.skipped:  # or failing steps would push out the last good checkpoints
                self._save(in_background=True)
                self._state.stopwatch.lap("update")

    def _flags(self) -> list[bool]:
        """What this rank tells the others with its gradient: whether a checkpoint is due, and its reasons to stop."""
        every = self._config.training.checkpoint_every
        if isinstance(every, int):
            checkpoint_is_due = (self._state.position.step + 1) % every == 0
        else:
            checkpoint_is_due = time.monotonic() - self._last_save >= seconds(every)
        return [checkpoint_is_due, *self._stops.flags()]

    def _end_epoch(self) -> None:
        """Validate the averaged weights, save them if they are the best so far, and log the epoch."""
        state = self._state
        epoch = state.position.epoch + 1
        records = [self._training_record(epoch)]
        is_validated = len(self._dataset.validation) > 0
        with state.update.averaged():
            if is_validated:
                records.append(self._validate(epoch))
            else:
                state.best_weights = state.copy_of_weights()
        loss = records[-1]["loss"]
        is_best = is_validated and state.position.is_best(loss)
        model = self.best_model() if is_best or not is_validated else None
        self._writer.in_background(partial(self._write_epoch, records, model, state.validation))
        self._announce(records, best=is_best)

        state.position.end_epoch(loss)
        state.schedule.after_epoch(state.position.stale_epochs)
        if self._second_stage_is_due():
            log.info("The second stage starts. Its loss is another one, so the best model is chosen anew.")
            state.position.start_second_stage()
            state.schedule.restart()
        state.start_epoch()

    def _validate(self, epoch: int) -> Record:
        """The validation record of the model's present weights, which are kept if they are the best so far."""
        state, frames = self._state, self._dataset.validation
        metrics = Metrics(state.recipe, state.loss, frames.store)
        sample = ParitySample(frames)
        record = self._scorer.record(frames, "validation", epoch, metrics, sample)
        if state.position.is_best(record["loss"]):
            state.best_weights = state.copy_of_weights()
            details = metrics.breakdown(self._ranks) | {"epoch": epoch, "parity": sample.points(self._ranks)}
            state.validation = json.dumps(details)
        return record

    def _write_epoch(self, records: Sequence[Record], model: SavedModel | None, validation: str | None) -> None:
        """Log an epoch, and write its model if it has given a new one."""
        if model is not None and validation is not None:
            self._writer.write_validation(validation)
        self._writer.write_model(model)
        self._writer.append_metrics(records)
        self._writer.write_status("running", records[0]["epoch"], records[0]["step"])

    def _second_stage_is_due(self) -> bool:
        start, epochs = self._config.second_stage.start, self._config.training.epochs
        position = self._state.position
        if start is None or position.second_stage_step is not None or position.epoch >= epochs:
            return False
        first_epoch = start if isinstance(start, int) else int(start * epochs)
        return position.epoch >= first_epoch or self.reason_to_finish() is not None

    def _training_record(self, epoch: int) -> Record:
        state = self._state
        seconds_by_rank = state.stopwatch.by_rank(self._ranks)
        errors = state.metrics.record(self._ranks)
        return {
            "epoch": epoch,
            "step": state.position.step,
            "split": "train",
            "seconds": sum(timing.mean_seconds(seconds_by_rank).values()),
            "lr": self._stepper.learning_rate(state.position.step - 1),
            **errors,
            "timing": timing.timing_record(seconds_by_rank, errors["frames"]),
        }

    def _test(self, files: Sequence[tuple[Path, FrameSet]]) -> list[Record]:
        """The records of the saved model's errors on these files."""
        state = self._state
        if state.position.best_loss is None:
            raise ExplainedError(
                "The loss was never finite, so there is no usable model. Look at the frames with `hvdtrain check`."
            )
        records = []
        with state.best_applied(self._ranks):
            for path, frames in files:
                records.append(self._scorer.record(frames, "test", state.position.epoch) | {"file": str(path)})
        return records

    def _announce(self, records: Sequence[Record], best: bool) -> None:
        for observer in self._observers:
            observer.recorded(records, best=best)
