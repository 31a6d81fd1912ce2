"""Where the files of a run are, and reading them. The run may be going on."""

import json
from pathlib import Path
from typing import Any

from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.formats import Format, NewerVersionError
from hvdtrain.runtime.text import read_text

# The version is in status.json, and migrations are given that file's content.
RUN_FOLDER = Format("hvdtrain-run-folder")


class RunFolder:
    """The paths of a run's files. Its methods give the content of a file, which is empty if the file is missing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.status = path / "status.json"
        self.validation = path / "validation.json"
        self.coverage = path / "coverage.json"
        self.stop_file = path / "STOP"
        self.job = path / ".job"
        self.checkpoints = path / "checkpoints"

    def read_status(self) -> dict[str, Any]:
        status = _read_json(self.status)
        try:
            return RUN_FOLDER.upgrade(status, status.get("version", 1))
        except NewerVersionError as error:
            raise InputError(f"Cannot use the run folder {self.path}: {error}. Upgrade hvdtrain.") from None

    def require_status(self) -> dict[str, Any]:
        status = self.read_status()
        if not status:
            raise InputError(f"{self.path} is no run folder: it has no status.json. Give the `output` of a config.")
        return status

    def read_validation(self) -> dict[str, Any]:
        return _read_json(self.validation)

    def read_coverage(self) -> dict[str, Any]:
        return _read_json(self.coverage)

    def read_errors(self) -> dict[str, Any]:
        """The lines of metrics.jsonl for the last epoch's training, and for the saved model's validation and tests."""
        best_epoch = self.read_validation().get("epoch")
        errors: dict[str, Any] = {"train": None, "validation": None, "test": {}}
        for record in self.read_metrics():
            if record["split"] == "train":
                errors["train"] = record
            elif record["split"] == "test":
                errors["test"][record["file"]] = record
            elif record["epoch"] == best_epoch:
                errors["validation"] = record
        return errors

    def read_metrics(self) -> list[dict[str, Any]]:
        text = read_text(self.metrics) if self.metrics.exists() else ""
        try:
            return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]  # a live run may be in mid-line
        except ValueError as error:
            raise InputError(f"{self.metrics} has a line that is not JSON ({error}). Remove that line.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(read_text(path))
    except (OSError, ValueError):
        return {}
