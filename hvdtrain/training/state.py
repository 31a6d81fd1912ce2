"""Everything that changes while a run trains, which is what a checkpoint holds."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from hvdtrain.config.schema import Config
from hvdtrain.models.building import Recipe
from hvdtrain.models.potential import Potential
from hvdtrain.models.saving import load_weights
from hvdtrain.ranks import RankHooks
from hvdtrain.reporting import timing
from hvdtrain.training import optimizers
from hvdtrain.training.loss import Loss
from hvdtrain.training.metrics import Metrics
from hvdtrain.training.weights import FlatWeights, MovingAverage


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

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


class Stopwatch:
    """Seconds by activity. Each `lap` books the time since the one before."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.restart()

    def restart(self) -> None:
        self._last = time.perf_counter()

    def lap(self, activity: str) -> None:
        now = time.perf_counter()
        self.seconds[activity] += now - self._last  # type: ignore[assignment]
        self._last = now

    def by_rank(self, ranks: RankHooks) -> list[Any]:
        return ranks.gather(self.seconds, patient=False)


class TrainingState:
    def __init__(self, config: Config, recipe: Recipe, model: Potential) -> None:
        self.recipe, self.model = recipe, model
        self._losses = Loss(config.loss), Loss(config.second_loss)
        self.logger_id = uuid.uuid4().hex[:12]
        self.weights = FlatWeights(model)
        self.optimizer = optimizers.build_optimizer(config.optimizer, self.weights)
        self.ema = MovingAverage(self.weights, config.training.ema_decay or 0.0)
        self.schedule = optimizers.Schedule(config.schedule)
        self.position = Position()
        self.best_weights: dict[str, Tensor] | None = None  # on the writing process
        self.start_epoch()

    @property
    def loss(self) -> Loss:
        return self._losses[self.position.second_stage_step is not None]

    def start_epoch(self) -> None:
        self.metrics = Metrics(self.recipe.elements, self.loss)
        self.stopwatch = Stopwatch()

    @property
    def shared(self) -> tuple[Any, ...]:
        """What is the same on all ranks."""
        return self.model, self.optimizer, self.ema, self.schedule, self.position

    def copy_of_weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}

    @contextmanager
    def best_applied(self, ranks: RankHooks) -> Iterator[None]:
        """Inside this, the model on every rank is the one in the model file."""
        current = self.copy_of_weights()
        if self.best_weights is not None:
            self.model.load_state_dict(self.best_weights)
        ranks.broadcast_state(self.model)
        try:
            yield
        finally:
            self.model.load_state_dict(current)

    def snapshot(self, ranks: RankHooks) -> dict[str, Any]:
        """Every rank must call this, because running metrics are merged. Nothing in it depends on their count."""
        return {
            "recipe": asdict(self.recipe),
            "weights": self.model.state_dict(),
            "ema": self.ema.state_dict(),
            "optimizer": optimizers.named_state(self.optimizer, self.weights),
            "schedule": self.schedule.state_dict(),
            "position": self.position.state_dict(),
            "best_weights": self.best_weights,
            "logger_id": self.logger_id,
            "metrics": self.metrics.merged_state(ranks),
            "seconds": timing.mean_seconds(self.stopwatch.by_rank(ranks)),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """On the writing process. The others then get `shared` from it."""
        load_weights(self.model, saved["weights"], self.recipe)
        self.ema.load_state_dict(saved["ema"])
        optimizers.load_named_state(self.optimizer, self.weights, saved["optimizer"])
        self.schedule.load_state_dict(saved["schedule"])
        self.position.load_state_dict(saved["position"])
        self.best_weights = saved["best_weights"]
        self.logger_id = saved["logger_id"]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
