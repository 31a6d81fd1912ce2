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
from hvdtrain.runtime.allocator import keep_freed_memory
from hvdtrain.runtime.errors import ExplainedError, Interruption
from hvdtrain.runtime.files import user_path
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.runtime.text import counted
from hvdtrain.training.budget import fitted_to_budget
from hvdtrain.training.coverage import Coverage, measure_coverage
from hvdtrain.training.folder.files import RunFolder
from hvdtrain.training.folder.layout import Checkpoint
from hvdtrain.training.folder.writer import RunWriter
from hvdtrain.training.loop import Loop
from hvdtrain.training.new_run import plan_new_run, set_up_new_run
from hvdtrain.training.observers import Observer, RunStart
from hvdtrain.training.resumed_run import set_up_resumed_run
from hvdtrain.training.setup import Setup
from hvdtrain.training.slurm import slurm_time_left
from hvdtrain.training.state import Position
from hvdtrain.training.stopping import StopRequests, catching_signals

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
    """One call of the trainer. By what its folder holds, it begins a run, resumes one, or finds one finished."""

    def __init__(self, config: Config, ranks: Ranks, observers: Sequence[Observer] = ()) -> None:
        self.config = config  # it gains the run's defaults once they are known
        self._ranks = ranks
        self._observers = observers
        self._writer = RunWriter(RunFolder(user_path(config.output)), ranks)
        self._first_position = Position()  # where this call found the run
        self._position: Position | None = None  # where the run is, once this call has begun to write

    def train(self) -> Outcome:
        """Train until the run is finished or is asked to stop."""
        with catching_signals(), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._writer.release)
            for observer in self._observers:
                cleanup.callback(observer.close)
            keep_freed_memory()
            try:
                return self._train_until_stopped()
            except BaseException as error:
                raise self._recorded_failure(error) from error.__cause__

    def _train_until_stopped(self) -> Outcome:
        stops = self._stop_requests()
        checkpoint = self._writer.newest_checkpoint()
        try:
            if checkpoint is None:
                return self._begin(stops)
            self._first_position = Position(**checkpoint["position"])
            return self._resume(checkpoint, stops)
        except Interruption as stop:
            position = self._position or self._first_position
            return self._end("finished" if position.finished else "stopped", position, str(stop))

    def _begin(self, stops: StopRequests) -> Outcome:
        ranks = self._ranks
        plan = plan_new_run(self.config, ranks, stops.interrupt_if_urgent)
        coverage = measure_coverage(plan.dataset, plan.config.model.cutoff, ranks, stops.urgent_reason)
        setup = set_up_new_run(plan, coverage, ranks)
        kernels = select_kernels_together(setup.state.model, setup.config, ranks)
        if setup.config.training.budget:
            setup = fitted_to_budget(setup, ranks, stops)
        self.config = setup.config

        loop = Loop(setup, ranks, stops, self._writer, self._observers)
        self._open_folder(setup, resumed=False)
        self._write_coverage(coverage)
        return self._run(loop, setup, kernels, resumed=False)

    def _resume(self, checkpoint: Checkpoint, stops: StopRequests) -> Outcome:
        ranks, writer = self._ranks, self._writer
        setup = set_up_resumed_run(self.config, checkpoint, ranks, stops.interrupt_if_urgent)
        self.config = setup.config
        has_coverage = on_writer(ranks, lambda: bool(writer.folder.read_coverage()))
        if not has_coverage:  # it was lost, or an earlier release wrote none
            self._write_coverage(measure_coverage(setup.dataset, self.config.model.cutoff, ranks, stops.urgent_reason))

        loop = Loop(setup, ranks, stops, writer, self._observers)
        reason_to_finish = loop.reason_to_finish()
        if setup.state.position.finished and reason_to_finish:
            return self._complete_finished(loop, setup, reason_to_finish)

        setup.state.position.finished = False  # its config may have been given more epochs
        kernels = select_kernels_together(setup.state.model, setup.config, ranks)
        self._open_folder(setup, resumed=True)
        writer.rewind(checkpoint)
        writer.write_model(loop.best_model())
        return self._run(loop, setup, kernels, resumed=True)

    def _complete_finished(self, loop: Loop, setup: Setup, reason: str) -> Outcome:
        """Evaluate the test files that a finished run has not seen, and restore any result that was damaged."""
        files = loop.untested_files()
        task = "Evaluating the new files of data.test." if files else "Nothing to do."
        log.info("The run in %s is already finished: %s. %s", self._writer.folder.path, reason, task)
        if setup.dataset.taken_out["test"]:
            frames = counted(setup.dataset.taken_out["test"], "test frame")
            log.warning("Left out, since the run began with them in data.train: %s.", frames)
        if files:
            select_kernels_together(setup.state.model, setup.config, self._ranks)
            with contextlib.suppress(Interruption):
                loop.add_tests(files)
        self._writer.restore_results(loop.best_model(), setup.state.validation)
        return self._end("finished", setup.state.position, reason)

    def _open_folder(self, setup: Setup, resumed: bool) -> None:
        position = setup.state.position
        self._writer.begin(resumed)
        self._position = position
        self._writer.write_config(setup.config)
        self._writer.write_status("running", position.epoch, position.step)

    def _write_coverage(self, coverage: Coverage) -> None:
        self._writer.write_coverage(asdict(coverage))

    def _run(self, loop: Loop, setup: Setup, kernels: list[str], resumed: bool) -> Outcome:
        folder = self._writer.folder.path
        start = RunStart(setup.config, folder, setup.dataset, setup.state, kernels, loop.steps_per_epoch, resumed)
        for observer in self._observers:
            observer.started(start)
        loop.run()
        return self._end("finished", setup.state.position, str(loop.reason_to_finish()))

    def _stop_requests(self) -> StopRequests:
        max_time = self.config.training.max_time
        job_seconds = on_writer(self._ranks, slurm_time_left)
        if job_seconds is not None:
            job_seconds -= min(seconds(self.config.cluster.time_margin), job_seconds / 2)
        return StopRequests(self._writer.stop_requested, seconds(max_time) if max_time else None, job_seconds)

    def _recorded_failure(self, error: BaseException) -> BaseException:
        """The error to raise, after noting it in status.json if the run had begun to write."""
        if is_out_of_memory(error):
            error = ExplainedError(f"Out of memory on {self._ranks.device}. Use more of it, or {SMALLER_MODEL}.")
        position = self._position
        if position is not None:
            with contextlib.suppress(ExplainedError):  # a full disk may be the very failure
                self._writer.write_failure(position.epoch, position.step, describe(error), is_lost_rank(error))
        return error

    def _end(self, state: str, position: Position, reason: str) -> Outcome:
        progressed = position.step > self._first_position.step
        self._writer.write_last_status(state, position.epoch, position.step, reason, progressed)
        if state == "stopped":
            log.info("Stopped after step %d (%s). The same command resumes.", position.step, reason)
        else:
            log.info("Finished: %s. The model is %s", reason, self._writer.model)
        errors = on_writer(self._ranks, self._writer.folder.read_errors)  # no rank returns before the files are whole
        return Outcome(state, position.epoch, position.step, reason, self._writer.model, errors)
