"""The epochs of a run: steps, validation, the best model, checkpoints and the final tests."""

import json
import logging
import time
from collections.abc import Sequence
from typing import Any

from hvdtrain.config.loading import as_dict
from hvdtrain.config.schema import Config, ReadingConfig
from hvdtrain.config.values import seconds
from hvdtrain.data import plan
from hvdtrain.data.batches import BatchBuilder, built_ahead
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.store import FrameSet
from hvdtrain.errors import ExplainedError, Interruption
from hvdtrain.files import user_path, write_atomically
from hvdtrain.models.saving import SavedModel
from hvdtrain.ranks import RankHooks
from hvdtrain.reporting import timing
from hvdtrain.reporting.console import error_summary
from hvdtrain.reporting.loggers import Loggers
from hvdtrain.reporting.parity import ParitySample
from hvdtrain.reporting.progress import Progress
from hvdtrain.reporting.scoring import Scores
from hvdtrain.training.evaluation import edges_per_batch, predict
from hvdtrain.training.loss import prediction_errors
from hvdtrain.training.metrics import Metrics
from hvdtrain.training.resuming import run_identity
from hvdtrain.training.run_folder import RunFolder
from hvdtrain.training.state import TrainingState
from hvdtrain.training.step import Stepper
from hvdtrain.training.stopping import REASONS, StopRequests, first_reason

log = logging.getLogger(__name__)


class Loop:
    """Every decision here rests on values that are the same on all ranks, so all ranks decide alike."""

    def __init__(
        self, config: Config, dataset: Dataset, state: TrainingState, ranks: RankHooks, stops: StopRequests
    ) -> None:
        self._config, self._dataset, self._state = config, dataset, state
        self._ranks, self._stops = ranks, stops
        self._folder = RunFolder(user_path(config.output))
        recipe = state.recipe
        self._build = BatchBuilder(recipe.elements, recipe.cutoff, recipe.torch_dtype, state.weights.flat.device)
        self._steps_per_epoch = plan.steps_per_epoch(dataset.train, config.training.batch_size)
        self._stepper = Stepper(config, state, self._build, ranks, self._steps_per_epoch * config.training.epochs)
        self._last_save = time.monotonic()
        self._advised = False
        self._loggers: Loggers | None = None

    def reason_to_finish(self) -> str | None:
        training, position = self._config.training, self._state.position
        if position.batch:
            return None
        if training.patience is not None and position.stale_epochs >= training.patience:
            return f"no better loss in {position.stale_epochs} epochs"
        return f"all {position.epoch} epochs are done" if position.epoch >= training.epochs else None

    def run(self, loggers: Loggers | None) -> None:
        """Train to the end. A request to stop is raised as an Interruption, after a checkpoint."""
        self._loggers = loggers
        try:
            while not self.reason_to_finish():
                self._train_epoch()
                self._end_epoch()
            tests = self._test()
        except Interruption:
            self.save()
            raise
        self._state.position.finished = True
        self.save(tests)

    def save(self, closing_records: tuple[dict[str, Any], ...] = ()) -> None:
        """Write a checkpoint. `closing_records` are logged too, but a run that goes on drops them."""
        snapshot = self._state.snapshot(self._ranks)
        if self._ranks.is_writer:
            snapshot |= run_identity(self._config, self._dataset)
            snapshot["metrics_length"] = self._folder.metrics_length()
            self._write(closing_records)
            self._folder.flush_metrics()  # so that no checkpoint is ahead of them after a power cut
            self._folder.checkpoints.save(self._state.position.step, snapshot, self._config.training.keep_checkpoints)
        self._last_save = time.monotonic()

    def write_model(self) -> None:
        if self._state.best_weights is not None:
            data = as_dict(self._config.data)
            reading = {name: data[name] for name in (*ReadingConfig.model_fields, "per_file")}
            SavedModel(self._state.recipe, self._state.best_weights, reading).write(self._folder.model)

    def _train_epoch(self) -> None:
        config, position = self._config, self._state.position
        batches = plan.global_batches(
            self._dataset.train, config.training.batch_size, config.seed, position.epoch, skip=position.batch
        )
        self._state.model.train()
        self._state.stopwatch.restart()
        title = f"Epoch {position.epoch + 1}/{config.training.epochs}"
        with Progress(title, self._steps_per_epoch, self._ranks.is_writer, position.batch) as progress:
            for share in built_ahead(self._stepper.prepare, batches, self._build.threads):
                (save_now, *stop_flags), skipped = self._stepper.step(share, self._flags)
                progress.advance()
                if reason := first_reason(stop_flags):
                    raise Interruption(reason)
                if save_now and not skipped:  # or failing steps would push out the last good checkpoints
                    self.save()
                    self._state.stopwatch.lap("update")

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
        with state.ema.applied():
            if validated := len(validation) > 0:
                scores, sample = Scores(validation.store, state.recipe.elements), ParitySample(validation)
                records.append(self._evaluate(validation, "validation", epoch, [scores, sample]))
            loss = records[-1]["loss"]
            better = loss is not None and (position.best_loss is None or loss < position.best_loss)
            if self._ranks.is_writer and (better or not validated):
                state.best_weights = state.copy_of_weights()
                self.write_model()
        if better and validated:
            details = scores.summary(self._ranks) | {"epoch": epoch, "parity": sample.points(self._ranks)}
            if self._ranks.is_writer:
                write_atomically(self._folder.validation, json.dumps(details).encode())
        self._write(records)
        if self._ranks.is_writer:
            self._folder.write_status("running", epoch, position.step)
        log.info(
            "Epoch %d/%d  %s RMSE: %s  (%.1f s)%s",
            epoch,
            self._config.training.epochs,
            records[-1]["split"],
            error_summary(records[-1]) or "not finite",
            sum(record["seconds"] for record in records),
            "  best" if better and validated else "",
        )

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

    def _write(self, records: Sequence[dict[str, Any]]) -> None:
        if self._ranks.is_writer:
            for record in records:
                self._folder.append_metrics(record)
        if self._loggers is not None:
            self._loggers.write(records)

    def _training_record(self, epoch: int) -> dict[str, Any]:
        state = self._state
        head = {"epoch": epoch, "step": state.position.step, "split": "train"}
        spent = state.stopwatch.by_rank(self._ranks)
        rate = self._stepper.learning_rate(state.position.step - 1)
        errors = state.metrics.summary(self._ranks)
        shares = timing.timing_record(spent, errors["frames"])
        if epoch > 1 and not self._advised and (advice := timing.advice(shares)):  # the first epoch warms up
            log.warning("%s", advice)
            self._advised = True
        return head | {"seconds": sum(timing.mean_seconds(spent).values()), "lr": rate} | errors | {"timing": shares}

    def _evaluate(
        self, frames: FrameSet, split: str, epoch: int, more: Sequence[Scores | ParitySample] = ()
    ) -> dict[str, Any]:
        state, started = self._state, time.perf_counter()
        metrics = Metrics(state.recipe.elements, state.loss)
        reason = None
        limit = edges_per_batch(state.weights.flat.device, self._config.training.max_edges)
        parts = plan.micro_batches(frames[self._ranks.share(plan.costs(frames))], limit)
        for batch, prediction in predict(state.model, parts, self._build):
            errors = prediction_errors(prediction, batch).cpu().numpy()
            for collector in (metrics, *more):
                collector.add(errors, batch)
            if reason := self._stops.urgent_reason():  # a long validation must not use up the grace period
                break
        reasons = self._ranks.gather(reason, patient=False)
        if reason := first_reason([name in reasons for name in REASONS]):
            raise Interruption(reason)
        head = {"epoch": epoch, "step": state.position.step, "split": split}
        return head | {"seconds": time.perf_counter() - started} | metrics.summary(self._ranks)

    def _test(self) -> tuple[dict[str, Any], ...]:
        state = self._state
        if state.position.best_loss is None:
            raise ExplainedError(
                "The loss was never finite, so there is no usable model. Look at the frames with `hvdtrain check`."
            )
        records = []
        with state.best_applied(self._ranks):
            for path, frames in self._dataset.test.by_file():
                records.append(self._evaluate(frames, "test", state.position.epoch) | {"file": str(path)})
                log.info("Test RMSE on %s: %s", path, error_summary(records[-1]) or "no labels")
        return tuple(records)
