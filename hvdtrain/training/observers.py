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
    """What observers are told before the first step of a call."""

    config: Config
    folder: Path
    dataset: Dataset
    state: TrainingState
    kernels: list[str]  # by rank
    steps_per_epoch: int
    resumed: bool


class Observer:
    """Something that watches a run. Only one rank has observers, so they must not talk to the others."""

    def started(self, run: RunStart) -> None:
        """Called before the first step."""

    def measured_start(self, records: Sequence[dict[str, Any]]) -> None:
        """Called with the errors of the model that is about to be fine-tuned."""

    def stepped(self, position: Position) -> None:
        """Called after each step."""

    def recorded(self, records: Sequence[dict[str, Any]], best: bool) -> None:
        """Called with the new lines of metrics.jsonl. `best` says that validation has never been better."""

    def close(self) -> None:
        """Called when the run has finished, stopped or failed, perhaps before it started."""
