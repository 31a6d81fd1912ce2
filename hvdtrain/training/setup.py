"""What a run consists of once its data are read and its model is built."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from hvdtrain.config.loading import as_dict
from hvdtrain.config.schema import Config
from hvdtrain.data import replay
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.inherited_settings import inheritable
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.caveats import caveats_of_run
from hvdtrain.training.fine_tuning.freezing import freeze, keep_absent_elements
from hvdtrain.training.folder.layout import Budget, RunIdentity, StateSnapshot
from hvdtrain.training.network_checks import require_same_result_on_all_ranks
from hvdtrain.training.origin import origin_of_run
from hvdtrain.training.resume_checks import describe_data
from hvdtrain.training.state import TrainingState


@dataclass(frozen=True)
class History:
    """What was decided when a run began. Its checkpoints keep this, so that a resumed run decides nothing anew."""

    defaults: dict[str, Any]  # by dotted key, of all keys of the config
    started_from: dict[str, Any] | None = None  # the name and the origin of the model that is fine-tuned
    replay: dict[str, Any] | None = None  # the replayed frames with their labels, as arrays
    budget: Budget | None = None

    @property
    def is_fine_tuned(self) -> bool:
        return self.started_from is not None


@dataclass(frozen=True)
class Setup:
    """A run that is ready for its next step."""

    config: Config  # with all defaults filled in
    dataset: Dataset
    state: TrainingState
    history: History

    def identity(self) -> RunIdentity:
        """The part of a checkpoint that never changes, and by which its run is known."""
        return RunIdentity(
            config=as_dict(self.config),
            data=describe_data(self.config, self.dataset),
            defaults=self.history.defaults,
            fine_tuned=self.history.is_fine_tuned,
            started_from=self.history.started_from,
            replay=self.history.replay,
            budget=self.history.budget,
            seen_before=asdict(self.dataset.seen_before),
            kept_for_test=self.dataset.kept_for_test,
        )

    def model_without_weights(self) -> SavedModel:
        """All that the run's model file holds, but for the weights and their validation errors."""
        recipe, dataset = self.state.recipe, self.dataset
        caveats = caveats_of_run(recipe, dataset, self.config, self.history.is_fine_tuned)
        return SavedModel(
            recipe=replace(recipe, caveats=caveats),
            weights={},
            reading=inheritable(as_dict(self.config.data)),
            origin=origin_of_run(dataset, self.history.started_from),
            trained_on=dataset.seen_before.fingerprints_with(dataset.train),
        )


def set_up(
    config: Config,
    dataset: Dataset,
    recipe: Recipe,
    model: Potential,
    history: History,
    ranks: Ranks,
    snapshot: StateSnapshot | None = None,
) -> Setup:
    """Give the model its optimizer, on this rank's device. A resumed run gives the `snapshot` to go on from."""
    require_same_result_on_all_ranks(model.network, config)
    freeze(model, config.model.freeze)
    ranks.distribute(model.to(ranks.device))
    state = TrainingState(config, recipe, model, ranks)
    if snapshot is not None:
        state.restore(snapshot)
    keep_absent_elements(state, dataset.statistics.elements)
    replayed = replay.from_arrays(history.replay) if history.replay else None
    return Setup(config, replace(dataset, replay=replayed), state, history)
