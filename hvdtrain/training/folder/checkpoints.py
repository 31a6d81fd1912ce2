"""The checkpoints of a run: written atomically, verified when read, and the newest few kept."""

import logging
import re
from pathlib import Path
from typing import Any

from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import write_atomically
from hvdtrain.runtime.formats import NewerVersionError
from hvdtrain.training.folder.migrations import CHECKPOINT

log = logging.getLogger(__name__)

_NAME = re.compile(r"step-(\d+)\.safetensors")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """Newest first."""
        steps = {path: _NAME.fullmatch(path.name) for path in self.folder.glob("step-*")}
        return [path for _, path in sorted(((int(m[1]), path) for path, m in steps.items() if m), reverse=True)]

    def save(self, step: int, state: dict[str, Any], keep: int) -> None:
        write_atomically(self.folder / f"step-{step:09d}.safetensors", tensor_files.encode(state, CHECKPOINT))
        for old in self.paths()[keep:]:
            old.unlink(missing_ok=True)

    def load_newest(self) -> dict[str, Any] | None:
        """The newest whole checkpoint, or None if there are no checkpoints at all."""
        damaged = {}
        for path in self.paths():
            try:
                state = tensor_files.decode(path.read_bytes(), CHECKPOINT)
            except tensor_files.DamagedError as error:
                damaged[path] = error
                continue
            except NewerVersionError as error:
                raise InputError(f"Cannot resume from {path}: {error}. Upgrade hvdtrain.") from None
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
            for bad, problem in damaged.items():
                log.warning("The checkpoint %s is damaged: %s. Using the one before, %s.", bad, problem, path.name)
                bad.rename(bad.with_suffix(".damaged"))  # or it would push whole ones out of the newest few
            return state
        if damaged:
            path, problem = next(iter(damaged.items()))
            raise InputError(
                f"No checkpoint in {self.folder} is whole; of {path.name}, {problem}. Restore one from a "
                "backup, or choose a new output."
            )
        return None
