"""The files of a run. Only the writing process uses this."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import as_yaml
from hvdtrain.config.schema import Config
from hvdtrain.errors import InputError
from hvdtrain.files import PARTIAL_SUFFIX, FileLock, explained_write, flush_to_disk, write_atomically
from hvdtrain.models.saving import MODEL_FILE
from hvdtrain.training.checkpoints import Checkpoints

log = logging.getLogger(__name__)

RUN_FOLDER_VERSION = 1

_LOCK_WAIT = 6  # seconds; the ranks of a killed horovodrun live on for five


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / MODEL_FILE
        self.metrics = path / "metrics.jsonl"
        self.status = path / "status.json"
        self.validation = path / "validation.json"
        self.stop_file = path / "STOP"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._lock: FileLock | None = None

    def claim(self) -> None:
        """Create the folder if need be, and keep other jobs out of it."""
        if self._lock is not None:
            return
        lock = FileLock(self.path / ".lock")
        try:
            self.checkpoints.folder.mkdir(parents=True, exist_ok=True)
            locked = lock.acquire(_LOCK_WAIT)
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as output: {error.strerror}. Choose another.") from None
        if not locked:
            raise InputError(
                f"Another job is running in {self.path}. Choose another output, or stop that job by creating "
                f"{self.stop_file}."
            )
        self._lock = lock
        for folder in (self.path, self.checkpoints.folder):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def refuse_to_overwrite(self) -> None:
        """For a run that starts from nothing. Ours write a checkpoint before any of these files."""
        for path in (self.model, self.metrics):
            if path.exists():
                raise InputError(
                    f"{path} exists, but there is no checkpoint to resume from, so training would overwrite it. "
                    "Choose another output, or move it away."
                )

    def write_config(self, config: Config) -> None:
        path, text = self.path / "config.yaml", as_yaml(config).encode()
        header = b"# Written by hvdtrain: the config of this run, with defaults filled in.\n"
        if path.exists() and not (own := path.read_bytes()).startswith(header):
            write_atomically(self.path / "config.original.yaml", own)
            log.warning("%s was not written by hvdtrain. It is kept as config.original.yaml.", path)
        write_atomically(path, header + text)

    def write_status(self, state: str, epoch: int, step: int, reason: str | None = None, **more: int) -> None:
        status = {
            "state": state,
            "epoch": epoch,
            "step": step,
            "reason": reason,
            "version": RUN_FOLDER_VERSION,
        }
        write_atomically(self.status, json.dumps(status | more, indent=2).encode() + b"\n")

    def read_status(self) -> dict[str, Any]:
        try:
            return json.loads(self.status.read_text())
        except (OSError, ValueError):
            return {}

    def append_metrics(self, record: dict[str, Any]) -> None:
        with explained_write(self.metrics), self.metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def metrics_length(self) -> int:
        """In bytes."""
        return self.metrics.stat().st_size if self.metrics.exists() else 0

    def flush_metrics(self) -> None:
        if self.metrics.exists():
            with explained_write(self.metrics):
                flush_to_disk(self.metrics)

    def rewind_metrics(self, length: int) -> None:
        """Drop the lines written after the checkpoint, since they are about to be written again."""
        content = self.metrics.read_bytes() if self.metrics.exists() else b""
        if len(content) < length:
            log.warning("%s is shorter than when the checkpoint was saved. Some epochs are missing.", self.metrics)
        if content:
            with explained_write(self.metrics):
                os.truncate(self.metrics, content.rfind(b"\n", 0, length) + 1)
