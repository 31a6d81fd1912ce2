"""Everything that changes while a run trains, which is what a checkpoint holds."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from hvdtrain.config.schema import Config
from hvdtrain.evaluation.loss import Loss
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training import timing
from hvdtrain.training.optim.schedule import Schedule
from hvdtrain.training.optim.update import Update
from hvdtrain.training.optim.weights import FlatWeights


@dataclass
class Position:
    epoch: int = 0  # completed, validation included
    batch: int = 0  # completed in the epoch under way
    step: int = 0
    best_loss: float | None = None
    stale_epochs: int = 0
    skipped_in_a_row: int = 0
    second_stage_step: int | None = None
    finished: bool = False


class TrainingState:
    def __init__(self, config: Config, recipe: Recipe, model: Potential, ranks: Ranks) -> None:
        self.recipe, self.model = recipe, model
        self._losses = Loss(config.loss), Loss(config.second_loss)
        self.logger_id = uuid.uuid4().hex[:12]
        self.weights = FlatWeights(model.named_parameters())
        self.update = Update(self.weights, config, ranks)
        self.schedule = Schedule(config.schedule)
        self.position = Position()
        self.best_weights: dict[str, Tensor] | None = None
        self.validation: str | None = None  # validation.json, which describes the best weights
        self.start_epoch()

    @property
    def loss(self) -> Loss:
        return self._losses[self.position.second_stage_step is not None]

    def start_epoch(self) -> None:
        self.metrics = Metrics(self.recipe, self.loss)
        self.stopwatch = timing.Stopwatch()

    def copy_of_weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}

    @contextmanager
    def best_applied(self, ranks: Ranks) -> Iterator[None]:
        """Inside this, the model on every rank is the one in the model file."""
        current = self.copy_of_weights()
        if self.best_weights is not None:
            self.model.load_state_dict(self.best_weights)
        ranks.broadcast_state(self.model)
        try:
            yield
        finally:
            self.model.load_state_dict(current)

    def snapshot(self, ranks: Ranks) -> dict[str, Any]:
        """Every rank must call this, because running metrics are merged. Nothing in it depends on their count."""
        return {
            "recipe": asdict(self.recipe),
            "weights": self.model.state_dict(),
            **self.update.state_dict(),
            "schedule": self.schedule.state_dict(),
            "position": asdict(self.position),
            "best_weights": self.best_weights,
            "validation": self.validation,
            "logger_id": self.logger_id,
            "metrics": self.metrics.merged(ranks),
            "seconds": timing.mean_seconds(self.stopwatch.by_rank(ranks)),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.recipe.load_weights(self.model, saved["weights"])
        self.update.load_state_dict(saved)
        self.schedule.load_state_dict(saved["schedule"])
        self.position = Position(**saved["position"])
        self.best_weights = saved["best_weights"]
        self.validation = saved["validation"]
        self.logger_id = saved["logger_id"]
        self.start_epoch()  # now that the stage, and so the loss, is known
        self.metrics.resume(saved["metrics"])
        self.stopwatch.seconds.update(saved["seconds"])
