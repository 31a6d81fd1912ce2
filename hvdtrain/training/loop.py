"""The epochs of a run: steps, validation, the best model, checkpoints and the final tests."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import as_dict
from hvdtrain.config.schema import Config
from hvdtrain.config.values import seconds
from hvdtrain.data import plan
from hvdtrain.data.batches import Batch, built_ahead
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.inherited_settings import inheritable
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.loss import prediction_errors
from hvdtrain.evaluation.memory import explained_memory
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.evaluation.parity import ParitySample
from hvdtrain.evaluation.predicting import edges_per_batch, predict
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import ExplainedError, Interruption
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.training import timing
from hvdtrain.training.caveats import caveats_of_run
from hvdtrain.training.folder.writer import RunWriter
from hvdtrain.training.lookahead import Lookahead
from hvdtrain.training.observers import Observer
from hvdtrain.training.origin import origin_of_run, validation_errors
from hvdtrain.training.state import TrainingState
from hvdtrain.training.step import Stepper
from hvdtrain.training.stopping import REASONS, StopRequests, first_reason

log = logging.getLogger(__name__)

_FRAMES_FOR_STARTING_ERRORS = 200


class Loop:
    """Every decision here rests on values that are the same on all ranks, so all ranks decide alike."""

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        state: TrainingState,
        ranks: Ranks,
        stops: StopRequests,
        writer: RunWriter,
        identity: dict[str, Any],
        observers: Sequence[Observer],
    ) -> None:
        self._config, self._dataset, self._state, self._identity = config, dataset, state, identity
        self._ranks, self._stops, self._writer, self._observers = ranks, stops, writer, observers
        self._build = state.recipe.batch_builder(ranks, config.training.split_above)
        self.steps_per_epoch = plan.steps_per_epoch(dataset.train, config.training.batch_size)
        self._stepper = Stepper(config, state, self._build, ranks, self.steps_per_epoch * config.training.epochs)
        self._origin = origin_of_run(dataset, identity["started_from"])
        self._caveats = caveats_of_run(state.recipe, dataset, config, identity["fine_tuned"])
        self._trained_on = dataset.seen_before.fingerprints_with(dataset.train)
        self._last_save = time.monotonic()

    def reason_to_finish(self) -> str | None:
        training, position = self._config.training, self._state.position
        if position.batch:
            return None
        if training.patience is not None and position.stale_epochs >= training.patience:
            return f"no better loss in {position.stale_epochs} epochs"
        return f"all {position.epoch} epochs are done" if position.epoch >= training.epochs else None

    def run(self) -> None:
        """Train to the end. A request to stop is raised as an Interruption, after a checkpoint."""
        self._save()
        try:
            if self._identity["fine_tuned"] and not self._state.position.step:
                self._measure_start()
            self.train_epochs()
            tests = self._test(list(self._dataset.test.by_file()))
        except Interruption:
            self._save()
            raise
        self._state.position.finished = True
        self._save(tests)
        for observer in self._observers if tests else ():
            observer.recorded(tests, best=False)

    def train_epochs(self) -> None:
        while not self.reason_to_finish():
            self._train_epoch()
            self._end_epoch()

    def untested_files(self) -> list[tuple[Path, FrameSet]]:
        """Those of data.test that a finished run has no record of."""
        folder = self._writer.folder
        tested = on_writer(self._ranks, lambda: [[r.get("file"), r["frames"]] for r in folder.read_metrics()])
        return [
            (path, frames) for path, frames in self._dataset.test.by_file() if [str(path), len(frames)] not in tested
        ]

    def add_tests(self, files: Sequence[tuple[Path, FrameSet]]) -> None:
        self._writer.append_metrics(records := self._test(files))
        for observer in self._observers:
            observer.recorded(records, best=False)

    def best_model(self) -> SavedModel | None:
        if self._state.best_weights is None:
            return None
        reading = inheritable(as_dict(self._config.data))
        origin = self._origin | {"validation": validation_errors(self._state.validation)}
        recipe = replace(self._state.recipe, caveats=self._caveats)
        return SavedModel(recipe, self._state.best_weights, reading, origin, self._trained_on)

    def _measure_start(self) -> None:
        state, dataset = self._state, self._dataset
        splits = {"train": dataset.train.sample(_FRAMES_FOR_STARTING_ERRORS), "validation": dataset.validation}
        records = [
            self._evaluate(own, split, 0, Metrics(state.recipe, state.loss)) for split, own in splits.items() if own
        ]
        for observer in self._observers:
            observer.measured_start(records)

    def _save(self, closing_records: Sequence[dict[str, Any]] = ()) -> None:
        checkpoint = self._state.snapshot(self._ranks) | self._identity
        self._writer.save_checkpoint(checkpoint, self._config.training.keep_checkpoints, closing_records)
        self._last_save = time.monotonic()

    def _train_epoch(self) -> None:
        config, position = self._config, self._state.position
        batches = plan.global_batches(
            self._dataset.train, config.training.batch_size, config.seed, position.epoch, skip=position.batch
        )
        self._state.model.train()
        self._state.stopwatch.restart()
        shares = Lookahead(self._shares(batches))
        for share in shares:
            with explained_memory([batch.frames for batch in share], self._ranks.device):
                (save_now, *stop_flags), skipped = self._stepper.step(share, self._flags, shares.fetch)
            for observer in self._observers:
                observer.stepped(position)
            if reason := first_reason(stop_flags):
                raise Interruption(reason)
            if save_now and not skipped:  # or failing steps would push out the last good checkpoints
                self._save()
                self._state.stopwatch.lap("update")

    def _shares(self, batches: Iterable[FrameSet]) -> Iterator[list[Batch]]:
        """On a CPU, a thread that builds batches only takes the model's core, so that is left for the waits."""
        config, replay = self._config, self._dataset.replay

        def prepare(numbered: tuple[int, FrameSet]) -> list[Batch]:
            step, frames = numbered
            replayed = plan.replayed(replay, config.replay.batch_size, config.seed, step) if replay else None
            return self._stepper.prepare(frames, replayed)

        steps = enumerate(batches, start=self._state.position.step)
        if self._ranks.device.type == "cpu":
            return map(prepare, steps)
        return built_ahead(prepare, steps, self._build.threads)

    def _flags(self) -> list[bool]:
        every = self._config.training.checkpoint_every
        if isinstance(every, int):
            due = (self._state.position.step + 1) % every == 0
        else:
            due = time.monotonic() - self._last_save >= seconds(every)
        return [due, *self._stops.flags()]

    def _end_epoch(self) -> None:
        state, position = self._state, self._state.position
        epoch, validation = position.epoch + 1, self._dataset.validation
        records = [self._training_record(epoch)]
        with state.update.averaged():
            if validated := len(validation) > 0:
                metrics, sample = Metrics(state.recipe, state.loss, validation.store), ParitySample(validation)
                records.append(self._evaluate(validation, "validation", epoch, metrics, sample))
            loss = records[-1]["loss"]
            better = loss is not None and (position.best_loss is None or loss < position.best_loss)
            if better or not validated:
                state.best_weights = state.copy_of_weights()
        if better and validated:
            details = metrics.breakdown(self._ranks) | {"epoch": epoch, "parity": sample.points(self._ranks)}
            state.validation = json.dumps(details)
            self._writer.write_validation(state.validation)
        if better or not validated:
            self._writer.write_model(self.best_model())
        self._writer.append_metrics(records)
        self._writer.write_status("running", epoch, position.step)
        for observer in self._observers:
            observer.recorded(records, best=better and validated)

        position.epoch, position.batch = epoch, 0
        position.best_loss = loss if better else position.best_loss
        position.stale_epochs = 0 if better else position.stale_epochs + 1
        state.schedule.after_epoch(position.stale_epochs)
        if self._second_stage_is_due():
            log.info("The second stage starts. Its loss is another one, so the best model is chosen anew.")
            position.second_stage_step, position.best_loss, position.stale_epochs = position.step, None, 0
            state.schedule.restart()
        state.start_epoch()

    def _second_stage_is_due(self) -> bool:
        start, epochs, position = self._config.second_stage.start, self._config.training.epochs, self._state.position
        if start is None or position.second_stage_step is not None or position.epoch >= epochs:
            return False
        return position.epoch >= (start if isinstance(start, int) else int(start * epochs)) or bool(
            self.reason_to_finish()
        )

    def _training_record(self, epoch: int) -> dict[str, Any]:
        state = self._state
        head = {"epoch": epoch, "step": state.position.step, "split": "train"}
        spent = state.stopwatch.by_rank(self._ranks)
        rate = self._stepper.learning_rate(state.position.step - 1)
        errors = state.metrics.record(self._ranks)
        shares = timing.timing_record(spent, errors["frames"])
        return head | {"seconds": sum(timing.mean_seconds(spent).values()), "lr": rate} | errors | {"timing": shares}

    def _evaluate(
        self, frames: FrameSet, split: str, epoch: int, metrics: Metrics, sample: ParitySample | None = None
    ) -> dict[str, Any]:
        state, started = self._state, time.perf_counter()
        large, frames = self._build.set_aside_split(frames)
        limit = edges_per_batch(self._ranks.device, self._config.training.max_edges)
        own = plan.micro_batches(frames[self._ranks.share(plan.costs(frames))], limit)
        for parts in (*([frame] for frame in large), own):
            for batch, prediction in predict(state.model, parts, self._build):
                errors = prediction_errors(prediction, batch).cpu().numpy()
                metrics.add(errors, batch)
                if sample is not None:
                    sample.add(errors, batch)
                if self._stops.urgent_reason():  # a long validation must not use up the grace period
                    break
            reasons = self._ranks.gather(self._stops.urgent_reason(), time_limit=True)
            if reason := first_reason([name in reasons for name in REASONS]):
                raise Interruption(reason)
        head = {"epoch": epoch, "step": state.position.step, "split": split}
        return head | {"seconds": time.perf_counter() - started} | metrics.record(self._ranks)

    def _test(self, files: Sequence[tuple[Path, FrameSet]]) -> list[dict[str, Any]]:
        state = self._state
        if state.position.best_loss is None:
            raise ExplainedError(
                "The loss was never finite, so there is no usable model. Look at the frames with `hvdtrain check`."
            )
        records = []
        with state.best_applied(self._ranks):
            for path, frames in files:
                metrics = Metrics(state.recipe, state.loss)
                records.append(self._evaluate(frames, "test", state.position.epoch, metrics) | {"file": str(path)})
        return records
