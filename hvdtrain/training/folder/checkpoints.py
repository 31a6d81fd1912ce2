"""The checkpoints of a run: written atomically, verified when read, and the newest few kept."""

import logging
import re
from pathlib import Path

from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import write_atomically
from hvdtrain.runtime.formats import NewerVersionError
from hvdtrain.training.folder.layout import Checkpoint
from hvdtrain.training.folder.migrations import CHECKPOINT

log = logging.getLogger(__name__)

_NAME = re.compile(r"step-(\d+)\.safetensors")


class Checkpoints:
    """The folder of a run's checkpoints."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self) -> list[Path]:
        """The checkpoints' files, the newest first."""
        by_step = {}
        for path in self.folder.glob("step-*"):
            if match := _NAME.fullmatch(path.name):
                by_step[int(match[1])] = path
        return [by_step[step] for step in sorted(by_step, reverse=True)]

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Write a checkpoint, and remove all but the newest `keep`."""
        name = f"step-{checkpoint['position']['step']:09d}.safetensors"
        write_atomically(self.folder / name, tensor_files.encode(checkpoint, CHECKPOINT))
        for old in self.paths()[keep:]:
            old.unlink(missing_ok=True)

    def load_newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there are no checkpoints at all."""
        damaged = {}
        for path in self.paths():
            try:
                checkpoint = tensor_files.decode(path.read_bytes(), CHECKPOINT)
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
            return checkpoint
        if damaged:
            path, problem = next(iter(damaged.items()))
            raise InputError(
                f"No checkpoint in {self.folder} is whole; of {path.name}, {problem}. Restore one from a "
                "backup, or choose a new output."
            )
        return None
