"""Everything that changes while a run trains."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from torch import Tensor

from hvdtrain.config.schema import Config
from hvdtrain.evaluation.loss import Loss
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training import timing
from hvdtrain.training.folder.layout import StateSnapshot
from hvdtrain.training.optim.schedule import Schedule
from hvdtrain.training.optim.update import Update


@dataclass
class Position:
    """How far a run has come."""

    epoch: int = 0  # completed epochs, validation included
    batch: int = 0  # completed steps of the epoch under way
    step: int = 0  # completed steps in all
    best_loss: float | None = None
    stale_epochs: int = 0  # since the loss was at its best
    skipped_in_a_row: int = 0  # steps whose gradient was not finite
    second_stage_step: int | None = None  # at which the second stage began
    finished: bool = False

    def is_best(self, loss: float | None) -> bool:
        """Whether an epoch's loss, which is None if it was not finite, is lower than any before."""
        return loss is not None and (self.best_loss is None or loss < self.best_loss)

    def end_epoch(self, loss: float | None) -> None:
        self.epoch += 1
        self.batch = 0
        if self.is_best(loss):
            self.best_loss = loss
            self.stale_epochs = 0
        else:
            self.stale_epochs += 1

    def start_second_stage(self) -> None:
        self.second_stage_step = self.step
        self.best_loss = None
        self.stale_epochs = 0


class TrainingState:
    """A run's model, its update, its position and the errors of the epoch under way."""

    def __init__(self, config: Config, recipe: Recipe, model: Potential, ranks: Ranks) -> None:
        self.recipe = recipe
        self.model = model
        self.logger_id = uuid.uuid4().hex[:12]  # by which W&B continues a resumed run
        self.update = Update(model.named_parameters(), config, ranks)
        self.weights = self.update.weights
        self.schedule = Schedule(config.schedule)
        self.position = Position()
        self.best_weights: dict[str, Tensor] | None = None
        self.validation: str | None = None  # the text of validation.json, which describes the best weights
        self._first_loss = Loss(config.loss)
        self._second_loss = Loss(config.second_loss)
        self.start_epoch()

    @property
    def loss(self) -> Loss:
        """The loss of the present stage."""
        return self._first_loss if self.position.second_stage_step is None else self._second_loss

    def start_epoch(self) -> None:
        self.metrics = Metrics(self.recipe, self.loss)
        self.stopwatch = timing.Stopwatch()

    def copy_of_weights(self) -> dict[str, Tensor]:
        """The model's present weights and buffers, on the host."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}

    @contextmanager
    def best_applied(self, ranks: Ranks) -> Iterator[None]:
        """A context inside which the model on every rank is the one in the model file."""
        current = self.copy_of_weights()
        if self.best_weights is not None:
            self.model.load_state_dict(self.best_weights)
        ranks.broadcast_state(self.model)
        try:
            yield
        finally:
            self.model.load_state_dict(current)

    def snapshot(self, ranks: Ranks) -> StateSnapshot:
        """A copy of this state, for a checkpoint. Every rank must ask for it, because their shares of it are merged."""
        update = self.update.state_dict()
        return StateSnapshot(
            recipe=asdict(self.recipe),
            weights=self.copy_of_weights(),
            ema=update["ema"],
            optimizer=update["optimizer"],
            schedule=self.schedule.state_dict(),
            position=asdict(self.position),
            best_weights=self.best_weights,
            validation=self.validation,
            logger_id=self.logger_id,
            metrics=self.metrics.merged(ranks),
            seconds=timing.mean_seconds(self.stopwatch.by_rank(ranks)),
        )

    def restore(self, saved: StateSnapshot) -> None:
        """Go back to a snapshot."""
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
