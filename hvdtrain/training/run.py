"""A whole run, from its config to its run folder."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hvdtrain.config.schema import Config
from hvdtrain.config.values import seconds
from hvdtrain.distributed.engine import is_lost_rank
from hvdtrain.distributed.failures import describe
from hvdtrain.evaluation.memory import SMALLER_MODEL, is_out_of_memory
from hvdtrain.models.splitting import select_kernels_together
from hvdtrain.runtime.errors import ExplainedError, Interruption
from hvdtrain.runtime.files import user_path
from hvdtrain.runtime.imports import paused_collector
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.training.allocator import keep_freed_memory
from hvdtrain.training.budget import epochs_within_budget
from hvdtrain.training.coverage import measure_coverage
from hvdtrain.training.folder.files import RunFolder
from hvdtrain.training.folder.writer import RunWriter
from hvdtrain.training.loop import Loop
from hvdtrain.training.observers import Observer, RunStart
from hvdtrain.training.starting_point import StartingPoint
from hvdtrain.training.state import Position
from hvdtrain.training.stopping import StopRequests, catching_signals, slurm_time_left

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a run ended. The first four fields are those of status.json."""

    state: str
    epoch: int
    step: int
    reason: str
    model: Path
    errors: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)


class Run:
    def __init__(self, config: Config, ranks: Ranks, observers: Sequence[Observer] = ()) -> None:
        self.config, self._ranks, self._observers = config, ranks, observers
        self._writer = RunWriter(RunFolder(user_path(config.output)), ranks)
        self._position: Position | None = None  # once the run has begun to write

    def train(self) -> Outcome:
        """Train, or resume, until the run is finished or is asked to stop."""
        with catching_signals(), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._writer.release)
            for observer in self._observers:
                cleanup.callback(observer.close)
            keep_freed_memory()
            try:
                return self._train(self._stop_requests())
            except BaseException as error:
                raise self._failure(error) from error.__cause__

    def _train(self, stops: StopRequests) -> Outcome:
        ranks, writer = self._ranks, self._writer
        checkpoint = writer.newest_checkpoint()
        start = StartingPoint(self.config, checkpoint)
        self.config, kernels = start.config, []
        self._first = Position(**checkpoint["position"]) if checkpoint else Position()
        try:
            dataset, coverage = start.dataset(ranks, stops.interrupt_if_urgent), None
            if not (checkpoint and on_writer(ranks, lambda: bool(writer.folder.read_coverage()))):
                coverage = measure_coverage(dataset, start.config.model.cutoff, ranks, stops.urgent_reason)
            with paused_collector():  # the first optimizer imports torch's compiler
                state, dataset = start.state(dataset, coverage, ranks)
            if start.config.training.budget and not checkpoint:
                kernels = select_kernels_together(state.model, start.config, ranks)
                epochs = epochs_within_budget(start.config, dataset, state, ranks, stops, start.identity(dataset))
                start.set_epochs(epochs, dataset)
        except Interruption as stop:  # a finished run stays finished
            return self._end("finished" if self._first.finished else "stopped", self._first, str(stop))
        if coverage and checkpoint:  # it was lost, or an earlier release wrote none
            writer.write_coverage(asdict(coverage))
        self.config = config = start.config
        loop = Loop(config, dataset, state, ranks, stops, writer, start.identity(dataset), self._observers)
        position = state.position
        if position.finished and (reason := loop.reason_to_finish()):
            files = loop.untested_files()
            task = "Evaluating the new files of data.test." if files else "Nothing to do."
            log.info("The run in %s is already finished: %s. %s", writer.folder.path, reason, task)
            if files:
                select_kernels_together(state.model, config, ranks)
                with contextlib.suppress(Interruption):
                    loop.add_tests(files)
            writer.restore_results(loop.best_model(), state.validation)
            return self._end("finished", position, reason)

        position.finished = False
        kernels = kernels or select_kernels_together(state.model, config, ranks)
        writer.begin(resumed=bool(checkpoint))
        self._position = position
        try:
            writer.write_config(config)
            if coverage and not checkpoint:
                writer.write_coverage(asdict(coverage))
            writer.write_status("running", position.epoch, position.step)
            if checkpoint:
                writer.rewind(checkpoint)
                writer.write_model(loop.best_model())
            begun = RunStart(
                config, writer.folder.path, dataset, state, kernels, loop.steps_per_epoch, bool(checkpoint)
            )
            for observer in self._observers:
                observer.started(begun)
            loop.run()
        except Interruption as stop:
            return self._end("stopped", position, str(stop))
        return self._end("finished", position, str(loop.reason_to_finish()))

    def _stop_requests(self) -> StopRequests:
        max_time, left = self.config.training.max_time, on_writer(self._ranks, slurm_time_left)
        if left is not None:
            left -= min(seconds(self.config.cluster.time_margin), left / 2)
        return StopRequests(self._writer.stop_requested, seconds(max_time) if max_time else None, left)

    def _failure(self, error: BaseException) -> BaseException:
        if is_out_of_memory(error):
            error = ExplainedError(f"Out of memory on {self._ranks.device}. Use more of it, or {SMALLER_MODEL}.")
        if self._position is not None:
            with contextlib.suppress(ExplainedError):  # a full disk may be the very failure
                self._writer.write_failure(
                    self._position.epoch, self._position.step, describe(error), is_lost_rank(error)
                )
        return error

    def _end(self, state: str, position: Position, reason: str) -> Outcome:
        epoch, step = position.epoch, position.step
        self._writer.write_last_status(state, epoch, step, reason, progressed=step > self._first.step)
        if state == "stopped":
            log.info("Stopped after step %d (%s). The same command resumes.", step, reason)
        else:
            log.info("Finished: %s. The model is %s", reason, self._writer.model)
        errors = on_writer(self._ranks, self._writer.folder.read_errors)  # no rank returns before the files are whole
        return Outcome(state, epoch, step, reason, self._writer.model, errors)
