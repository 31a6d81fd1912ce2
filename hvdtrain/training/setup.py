"""The state that a run starts with: new, from a saved model, or from its checkpoint."""

import logging
from typing import Any

import torch

from hvdtrain.config.schema import Config
from hvdtrain.data.batches import BatchBuilder
from hvdtrain.data.dataset import Dataset
from hvdtrain.models.building import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.ranks import RankHooks
from hvdtrain.training import fine_tuning, resuming
from hvdtrain.training.exactness import require_exact
from hvdtrain.training.state import TrainingState

log = logging.getLogger(__name__)


class Origin:
    """Where the weights come from. Every rank must create this; only the writer has a `checkpoint`."""

    def __init__(self, config: Config, checkpoint: dict[str, Any] | None, ranks: RankHooks) -> None:
        self._checkpoint, self._ranks = checkpoint, ranks
        self._resumed = ranks.gather(checkpoint and {key: checkpoint[key] for key in ("recipe", "seconds")})[0]
        self._base = None
        if config.model.init_from is not None and self._resumed:
            log.info("model.init_from is not used: the run's own checkpoint wins.")
            config = fine_tuning.inherit_architecture(config, Recipe(**self._resumed["recipe"]))
        elif config.model.init_from is not None:
            # Reading imports nothing, and inherit_architecture asks for the consent.
            self._base = SavedModel.read(config.model.init_from, trust_code=True)
            config = fine_tuning.inherit_architecture(config, self._base.recipe)
        if checkpoint:
            resuming.require_same_config(checkpoint, config)
        self.config = config

    def state(self, dataset: Dataset, device: torch.device) -> TrainingState:
        config, statistics = self.config, dataset.statistics
        if self._checkpoint:
            resuming.require_same_data(self._checkpoint, config, dataset)
        recipe = Recipe.from_config(config.model, config.dtype, statistics.elements, statistics.average_neighbours)
        if self._resumed:  # the factory that is imported is always the one that the config names
            recipe = Recipe(**self._resumed["recipe"] | {"name": recipe.name})
        elif self._base is not None:
            recipe = fine_tuning.adapted_recipe(self._base, config, statistics.elements)
        model = recipe.build(config.seed)
        require_exact(model.network, config)
        if self._base is not None:
            fine_tuning.load_base(model, self._base)
            build = BatchBuilder(recipe.elements, recipe.cutoff, recipe.torch_dtype, device)
            fine_tuning.refit_reference_energies(
                model.to(device), dataset, build, self._ranks, config.training.max_edges
            )
        elif not self._resumed:
            model.reference_energies.copy_(torch.tensor(statistics.reference_energies, dtype=torch.float64))
            model.scale.fill_(statistics.scale)
        fine_tuning.freeze(model, config.model.freeze)

        state = TrainingState(config, recipe, model.to(device))
        if self._checkpoint:
            state.restore(self._checkpoint)
        self._ranks.distribute(*state.shared)
        state.start_epoch()  # now that every rank knows the stage, and so the loss
        if self._checkpoint:
            state.metrics.restore(self._checkpoint["metrics"])
        if self._resumed:
            state.stopwatch.seconds.update(self._resumed["seconds"])
        return state
