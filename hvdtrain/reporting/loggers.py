"""TensorBoard and Weights & Biases. Each runs in a process of its own, so none can stall or crash training."""

import contextlib
import json
import logging
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import as_dict
from hvdtrain.distributed.launchers import without_launch
from hvdtrain.training.observers import Observer, RunStart

log = logging.getLogger(__name__)

SECONDS_TO_FINISH = 30


class Loggers(Observer):
    """The observer that passes a run's records on to the loggers that its config asks for."""

    def __init__(self) -> None:
        self._loggers: list[_Logger] = []

    def started(self, run: RunStart) -> None:
        start = {
            "folder": str(run.folder),
            "id": run.state.logger_id,
            "step": run.state.position.step,  # what was logged after this step is about to be logged again
            "config": as_dict(run.config),
        }
        self._loggers = [_Logger(name, run.folder, start) for name, wanted in run.config.logging if wanted]

    def recorded(self, records: Sequence[dict[str, Any]], best: bool) -> None:
        for logger in self._loggers:
            logger.messages.put(records)

    def close(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for logger in self._loggers:
            logger.messages.put(None)
        for logger in self._loggers:
            logger.finish(deadline)


class _Logger:
    """One logger's process, and the thread that feeds it `messages` until one is None."""

    def __init__(self, name: str, folder: Path, start: dict[str, Any]) -> None:
        self._name = name
        self._log_file = folder / f"{name}.log"
        self.messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.messages.put(start)
        self._process: subprocess.Popen | None = None
        self._thread = threading.Thread(target=self._feed, daemon=True)
        self._thread.start()

    def _feed(self) -> None:
        command = [sys.executable, "-m", "hvdtrain.reporting.logger_process", self._name]
        with contextlib.suppress(OSError), self._log_file.open("a") as output:
            # In its own session, so that Ctrl-C leaves it time to write the last epoch.
            self._process = process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=without_launch(),
                start_new_session=True,
            )
            with process:
                assert process.stdin is not None
                for message in iter(self.messages.get, None):
                    process.stdin.write(json.dumps(message).encode() + b"\n")
                    process.stdin.flush()
        if self._process is None or self._process.returncode:
            log.warning("The %s logger failed, and training goes on without it. See %s.", self._name, self._log_file)

    def finish(self, deadline: float) -> None:
        """Wait until the logger has written everything, and kill it at the deadline."""
        self._thread.join(max(0, deadline - time.monotonic()))
        if self._thread.is_alive() and self._process is not None:
            self._process.kill()
            self._thread.join(5)
