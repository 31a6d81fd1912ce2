"""How a run is watched. What is shown of it lives in `reporting`, which training knows nothing of."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.training.state import Position, TrainingState


@dataclass(frozen=True)
class RunStart:
    config: Config
    folder: Path
    dataset: Dataset
    state: TrainingState
    kernels: list[str]  # by rank
    steps_per_epoch: int
    resumed: bool


class Observer:
    """Only one process need have observers, so they must not talk to other ranks."""

    def started(self, run: RunStart) -> None:
        """The first step comes next."""

    def measured_start(self, records: Sequence[dict[str, Any]]) -> None:
        """These are the errors of the model that is about to be fine-tuned."""

    def stepped(self, position: Position) -> None:
        """A step is done."""

    def recorded(self, records: Sequence[dict[str, Any]], best: bool) -> None:
        """These lines of metrics.jsonl end an epoch, or the run. `best` says that validation has never been better."""

    def close(self) -> None:
        """The run has finished, stopped or failed, perhaps before it started."""
