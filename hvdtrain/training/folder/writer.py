"""Every write to a run folder. All ranks make the calls, and the writer alone acts on them."""

import functools
import json
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from hvdtrain.config.loading import as_yaml
from hvdtrain.config.schema import Config
from hvdtrain.models.saving import MODEL, MODEL_FILE, SavedModel
from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.errors import ExplainedError, InputError
from hvdtrain.runtime.files import PARTIAL_SUFFIX, FileLock, explained_write, flush_to_disk, write_atomically
from hvdtrain.runtime.formats import NewerVersionError
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.training.folder.background import Background
from hvdtrain.training.folder.checkpoints import Checkpoints
from hvdtrain.training.folder.files import RUN_FOLDER, RunFolder
from hvdtrain.training.folder.layout import Checkpoint, RunIdentity, StateSnapshot

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_LOCK_WAIT = 6  # seconds; the ranks of a killed horovodrun live on for five


def _writer_only(method: Callable[Concatenate["RunWriter", P], T]) -> Callable[Concatenate["RunWriter", P], T | None]:
    """Make a method do nothing on the other ranks, and fail on the writer if the folder is no longer this job's.

    It comes after any writes in the background, so the files always change in the order of the calls.
    """

    @functools.wraps(method)
    def guarded(self: "RunWriter", /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        if not self._ranks.is_writer:
            return None
        self._background.finish()
        self._require_ownership()
        return method(self, *args, **kwargs)

    return guarded


class RunWriter:
    """Writes a run's folder, and keeps other jobs out of it."""

    def __init__(self, folder: RunFolder, ranks: Ranks) -> None:
        self.folder = folder
        self.model = folder.path / MODEL_FILE
        self._ranks = ranks
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._lock: FileLock | None = None
        self._earlier_status: dict[str, Any] = {}
        self._job: str | None = None
        self._background = Background()

    def newest_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to resume from, on every rank. No folder is created, so a wrong config leaves nothing."""
        return self._ranks.broadcast(self._claim_if_present())

    def begin(self, resumed: bool) -> None:
        """Make the folder this job's. This comes after the data has been read, and before the first write."""
        self._job = on_writer(self._ranks, lambda: self._begin(resumed))

    def release(self) -> None:
        """Let other jobs have the folder."""
        if self._ranks.is_writer and self._owns_folder():
            self.folder.job.unlink()
        self._job = None
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def stop_requested(self) -> bool:
        """Whether the STOP file is there. A run asks this often, so it hears here of a write that has failed."""
        if not self._ranks.is_writer:
            return False
        self._background.raise_failure()
        self._require_ownership()
        return self.folder.stop_file.exists()

    @_writer_only
    def in_background(self, writes: Callable[[], None]) -> None:
        """Make some calls of this writer while the training goes on. Nothing that they write may change meanwhile."""
        self._background.start(writes)

    @_writer_only
    def write_config(self, config: Config) -> None:
        """Record the config. A file of that name that the user wrote is kept beside it."""
        path = self.folder.config
        header = b"# Written by hvdtrain: the config of this run, with defaults filled in.\n"
        if path.exists() and not path.read_bytes().startswith(header):
            write_atomically(path.with_name("config.original.yaml"), path.read_bytes())
            log.warning("%s was not written by hvdtrain. It is kept as config.original.yaml.", path)
        write_atomically(path, header + as_yaml(config).encode())

    @_writer_only
    def write_status(self, state: str, epoch: int, step: int, reason: str | None = None, **more: int) -> None:
        self._write_status(state, epoch, step, reason, **more)

    def write_failure(self, epoch: int, step: int, reason: str, lost_rank: bool) -> None:
        """Record a failure in status.json. A rank that is lost may be the writer, so the next one then stands in."""
        with suppress(ExplainedError):  # the first failure is the one to record
            self._background.finish()
        stands_in = lost_rank and self._ranks.rank == 1 and self.folder.read_status().get("state") == "running"
        if (self._ranks.is_writer or stands_in) and self._owns_folder():
            self._write_status("failed", epoch, step, reason)

    @_writer_only
    def write_last_status(self, state: str, epoch: int, step: int, reason: str, progressed: bool) -> None:
        """Record how this call of the trainer ended, and whether it took a step."""
        self._claim()
        if state == "stopped":  # `hvdtrain requeue` gives up on jobs that never reach a step
            idle_stops = 0 if progressed else self._earlier_status.get("idle_stops", 0) + 1
            self.write_status(state, epoch, step, reason, idle_stops=idle_stops)
        elif self.folder.read_status().get("state") != state:
            self.write_status(state, epoch, step, reason)
        if reason == "STOP file":
            self.folder.stop_file.unlink(missing_ok=True)

    @_writer_only
    def write_model(self, model: SavedModel | None) -> None:
        if model is not None:
            model.write(self.model)

    @_writer_only
    def restore_results(self, model: SavedModel | None, validation: str | None) -> None:
        """Write those of a finished run's results again that are missing or damaged."""
        if model is not None and not _is_whole_model(self.model):
            log.warning("%s is missing or damaged, so it is restored from the checkpoint.", self.model)
            model.write(self.model)
        if validation is not None and not self.folder.read_validation():
            self.write_validation(validation)

    @_writer_only
    def write_validation(self, details: str) -> None:
        write_atomically(self.folder.validation, details.encode())

    @_writer_only
    def write_coverage(self, coverage: dict[str, Any]) -> None:
        write_atomically(self.folder.coverage, json.dumps(coverage).encode())

    @_writer_only
    def append_metrics(self, records: Sequence[dict[str, Any]]) -> None:
        with explained_write(self.folder.metrics), self.folder.metrics.open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    @_writer_only
    def save_checkpoint(
        self, snapshot: StateSnapshot, identity: RunIdentity, keep: int, closing_records: Sequence[dict[str, Any]]
    ) -> None:
        """Write a checkpoint. `closing_records` are logged beyond its end, so a run that is extended drops them."""
        metrics = self.folder.metrics
        length = metrics.stat().st_size if metrics.exists() else 0
        if closing_records:
            self.append_metrics(closing_records)
        if metrics.exists():
            with explained_write(metrics):
                flush_to_disk(metrics)  # so that no checkpoint is ahead of them after a power cut
        self._checkpoints.save(Checkpoint(**snapshot, **identity, metrics_length=length), keep)

    @_writer_only
    def rewind(self, checkpoint: Checkpoint) -> None:
        """Drop what was written after the checkpoint, since it is about to be written again."""
        metrics, length = self.folder.metrics, checkpoint["metrics_length"]
        content = metrics.read_bytes() if metrics.exists() else b""
        if len(content) < length:
            log.warning("%s is shorter than when the checkpoint was saved. Some epochs are missing.", metrics)
        if content:
            with explained_write(metrics):
                os.truncate(metrics, content.rfind(b"\n", 0, length) + 1)
        if checkpoint["validation"] is not None:
            self.write_validation(checkpoint["validation"])
        elif self.folder.read_validation().get("epoch", 0) > checkpoint["position"]["epoch"]:
            self.folder.validation.unlink()

    def _write_status(self, state: str, epoch: int, step: int, reason: str | None, **more: int) -> None:
        status = {"state": state, "epoch": epoch, "step": step, "reason": reason, "version": RUN_FOLDER.version}
        write_atomically(self.folder.status, json.dumps(status | more, indent=2).encode() + b"\n")

    def _begin(self, resumed: bool) -> str:
        self.release()  # reading the data can take hours, in which the folder may have been replaced
        if resumed:
            self._claim()
        elif self._claim_and_load():
            raise InputError(f"Another job has just run in {self.folder.path}. Run the command again to resume it.")
        job = uuid.uuid4().hex
        write_atomically(self.folder.job, job.encode())
        return job

    def _owns_folder(self) -> bool:
        """Whether the folder still names this job. A lock does not outlast its folder, and some disks have none."""
        try:
            return self._job is not None and self.folder.job.read_bytes() == self._job.encode()
        except FileNotFoundError:
            return False
        except OSError:  # a file system that stumbles is no new owner, and a write will say what is wrong
            return self._job is not None

    def _require_ownership(self) -> None:
        if self._job is not None and not self._owns_folder():
            raise ExplainedError(
                f"{self.folder.path} was deleted, moved or taken by another job while this one ran, so this one ends "
                "without writing there. To stop a run, create the file STOP in its folder."
            )

    @_writer_only
    def _claim_if_present(self) -> Checkpoint | None:
        return self._claim_and_load() if self.folder.path.exists() else None

    def _claim_and_load(self) -> Checkpoint | None:
        self._claim()
        self._earlier_status = self.folder.read_status()
        checkpoint = self._checkpoints.load_newest()
        if checkpoint is not None:
            return checkpoint
        for path in (self.model, self.folder.metrics):
            if path.exists():  # it is not ours, since ours come after a checkpoint
                raise InputError(
                    f"{path} exists, but there is no checkpoint to resume from, so training would overwrite it. "
                    "Choose another output, or move it away."
                )
        return None

    def _claim(self) -> None:
        """Create the folder if need be, and keep other jobs out of it."""
        if self._lock is not None:
            return
        folder, lock = self.folder, FileLock(self.folder.path / ".lock")
        try:
            folder.checkpoints.mkdir(parents=True, exist_ok=True)
            locked = lock.acquire(_LOCK_WAIT)
        except OSError as error:
            raise InputError(f"Cannot use {folder.path} as output: {error.strerror}. Choose another.") from None
        if not locked:
            raise InputError(
                f"Another job is running in {folder.path}. Choose another output, or stop that job by creating "
                f"{folder.stop_file}."
            )
        self._lock = lock
        for place in (folder.path, folder.checkpoints):
            for leftover in place.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()


def _is_whole_model(path: Path) -> bool:
    try:
        tensor_files.decode(path.read_bytes(), MODEL)
    except (FileNotFoundError, tensor_files.DamagedError):
        return False
    except NewerVersionError:
        pass  # its checksum was right
    return True
