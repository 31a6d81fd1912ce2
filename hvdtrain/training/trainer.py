"""Trainer: a whole run, from its config to its run folder."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hvdtrain.config.loading import ConfigSource, load_config
from hvdtrain.config.values import seconds
from hvdtrain.data.dataset import Dataset, load_dataset
from hvdtrain.distributed.failures import describe
from hvdtrain.errors import ExplainedError, InputError, Interruption
from hvdtrain.files import user_path
from hvdtrain.models.building import select_kernels
from hvdtrain.ranks import RankHooks
from hvdtrain.reporting.console import start_logging
from hvdtrain.reporting.data_summary import log_dataset
from hvdtrain.reporting.loggers import Loggers
from hvdtrain.training.allocator import keep_freed_memory
from hvdtrain.training.loop import Loop
from hvdtrain.training.run_folder import RunFolder
from hvdtrain.training.setup import Origin
from hvdtrain.training.state import Position, TrainingState, is_out_of_memory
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


class Trainer(RankHooks):
    """Trains on one process. With HorovodMixin before it, on many, with the same result."""

    def __init__(self, config: ConfigSource) -> None:
        start_logging()
        self.config = config = load_config(config)
        self.device = self.join_ranks(config.device, seconds(config.cluster.timeout), config.cluster.interface)
        self._folder = RunFolder(user_path(config.output))

    def train(self) -> Outcome:
        """Train, or resume, until the run is finished or is asked to stop."""
        with catching_signals(), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._folder.release)
            keep_freed_memory()
            stops = self._stop_requests()
            saved = self._newest_checkpoint()
            origin = Origin(self.config, saved, self)
            self.config = origin.config
            self._earlier_status = self._folder.read_status()
            self._first_step = saved["position"]["step"] if saved else 0
            try:
                dataset = load_dataset(self.config, self, stops.interrupt_if_urgent)
            except Interruption as stop:
                return self._end_before_start(saved, str(stop))
            state = origin.state(dataset, self.device)
            if not saved and self._newest_checkpoint(create=True):
                raise InputError(
                    f"Another job has just run in {self._folder.path}. Run the command again to resume it."
                )
            loop, position = Loop(self.config, dataset, state, self, stops), state.position

            if position.finished and (reason := loop.reason_to_finish()):
                log.info("The run in %s is already finished: %s. Nothing to do.", self._folder.path, reason)
                if self.is_writer and not self._folder.model.exists():
                    loop.write_model()
                return self._end("finished", position.epoch, position.step, reason)
            try:
                self._begin(loop, state, dataset, saved)
                loggers = None
                if self.is_writer:
                    loggers = Loggers(self.config, self._folder.path, state.logger_id, position.step)
                    cleanup.callback(loggers.close)
                loop.run(loggers)
            except Interruption as stop:
                return self._end("stopped", position.epoch, position.step, str(stop))
            except BaseException as error:
                raise self._failure(error, position.epoch, position.step) from error.__cause__
            return self._end("finished", position.epoch, position.step, str(loop.reason_to_finish()))

    def _stop_requests(self) -> StopRequests:
        if not self.is_writer:  # the flags carry what the writer sees to the others
            return StopRequests(None, None, None)
        max_time, left = self.config.training.max_time, slurm_time_left()
        if left is not None:
            left -= min(seconds(self.config.cluster.time_margin), left / 2)
        return StopRequests(self._folder.stop_file, seconds(max_time) if max_time else None, left)

    def _newest_checkpoint(self, create: bool = False) -> dict[str, Any] | None:
        """A new folder is only created once the data has been read, so a wrong config leaves nothing behind."""
        if not self.is_writer or not (create or self._folder.path.exists()):
            return None
        self._folder.claim()
        if not (saved := self._folder.checkpoints.load_newest()):
            self._folder.refuse_to_overwrite()
        return saved

    def _begin(self, loop: Loop, state: TrainingState, dataset: Dataset, saved: dict[str, Any] | None) -> None:
        position = state.position
        position.finished = False
        if self.is_writer:
            log_dataset(dataset, self.config)
        kernels = self.gather(select_kernels(state.model, self.config.model.kernels))
        log.info(
            "Model: %s with %s parameters in %s. Kernels: %s. Processes: %d on %s, threads each: %d.",
            state.recipe.name,
            f"{state.weights.flat.numel():,}",
            self.config.dtype,
            " and ".join(dict.fromkeys(kernels)),
            len(kernels),
            self.device.type,
            torch.get_num_threads(),
        )
        if self.is_writer:
            self._folder.write_config(self.config)
            self._folder.write_status("running", position.epoch, position.step)
            if saved:
                log.info("Resuming after step %d, in epoch %d.", position.step, position.epoch + 1)
                self._folder.rewind_metrics(saved["metrics_length"])
                loop.write_model()
        loop.save()

    def _failure(self, error: BaseException, epoch: int, step: int) -> BaseException:
        if is_out_of_memory(error):
            limit = self.config.training.max_edges
            error = ExplainedError(
                f"Out of memory on {self.device} after step {step}. {'Lower' if limit else 'Set'} "
                f"training.max_edges (now {limit or 'null'}), which does not change the result, and run the "
                "same command to resume."
            )
        if self.is_writer:
            with contextlib.suppress(ExplainedError):  # a full disk may be the very failure
                self._folder.write_status("failed", epoch, step, describe(error))
        return error

    def _end_before_start(self, saved: dict[str, Any] | None, reason: str) -> Outcome:
        """A finished run stays finished."""
        position = self.gather(saved["position"] if saved else Position().state_dict())[0]
        state = "finished" if position["finished"] else "stopped"
        return self._end(state, position["epoch"], position["step"], reason)

    def _end(self, state: str, epoch: int, step: int, reason: str) -> Outcome:
        folder = self._folder
        if self.is_writer:
            folder.claim()
            if state == "stopped":  # `hvdtrain requeue` gives up on jobs that never reach a step
                idle_stops = 0 if step > self._first_step else self._earlier_status.get("idle_stops", 0) + 1
                folder.write_status(state, epoch, step, reason, idle_stops=idle_stops)
            elif folder.read_status().get("state") != state:
                folder.write_status(state, epoch, step, reason)
            if reason == "STOP file":
                folder.stop_file.unlink(missing_ok=True)
        if state == "stopped":
            log.info("Stopped after step %d (%s). The same command resumes.", step, reason)
        else:
            log.info("Finished: %s. The model is %s", reason, folder.model)
        self.gather(None)  # no rank returns before the files are whole
        return Outcome(state, epoch, step, reason, folder.model)
