"""The config and the state that a run starts with: new, from a saved model, or from its checkpoint."""

import logging
from typing import Any

import torch

from hvdtrain.config.loading import default_values, with_defaults
from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe, find_architecture
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training import fine_tuning, resuming
from hvdtrain.training.exactness import require_exact
from hvdtrain.training.model_size import require_room
from hvdtrain.training.state import TrainingState

log = logging.getLogger(__name__)


class StartingPoint:
    def __init__(self, config: Config, checkpoint: dict[str, Any] | None) -> None:
        self._checkpoint, self._base = checkpoint, None
        architecture = find_architecture(config.model.name)
        # A run keeps the defaults that it began with, whatever a later release makes them.
        self._defaults = default_values() | dict(checkpoint["defaults"] if checkpoint else architecture.defaults)
        config = with_defaults(config, self._defaults)
        base = config.model.init_from
        self._fine_tuned = checkpoint["fine_tuned"] if checkpoint else base is not None
        self.elements: list[str] = []  # that the model knows before it sees the data
        if checkpoint:
            self.elements = checkpoint["recipe"]["elements"]
            if base is not None:
                log.info("model.init_from is not used: the run's own checkpoint wins.")
            if self._fine_tuned or base is not None:
                config = fine_tuning.inherit_architecture(config, Recipe(**checkpoint["recipe"]))
        elif base is not None:
            # Reading imports nothing, and inherit_architecture asks for the consent.
            self._base = SavedModel.read(base, trust_code=True)
            self.elements = self._base.recipe.elements
            config = fine_tuning.inherit_architecture(config, self._base.recipe)
        else:
            architecture.options(config.model.options)  # a mistake there shows before the data is read
        if checkpoint:
            resuming.require_same_config(checkpoint, config, self._defaults)
        self.config = config

    def identity(self, dataset: Dataset) -> dict[str, Any]:
        """What checkpoints keep beside the state, to know their run by."""
        return resuming.run_identity(self.config, dataset) | {
            "defaults": self._defaults,
            "fine_tuned": self._fine_tuned,
        }

    def state(self, dataset: Dataset, ranks: Ranks) -> TrainingState:
        recipe, model = self._model(dataset, ranks)
        require_exact(model.network, self.config)
        fine_tuning.freeze(model, self.config.model.freeze)
        state = TrainingState(self.config, recipe, model.to(ranks.device), ranks)
        ranks.distribute(state.model, state.optimizer, state.ema)
        if self._checkpoint:
            state.restore(self._checkpoint)
        fine_tuning.keep_absent_elements(state, dataset.statistics.elements)
        return state

    def _model(self, dataset: Dataset, ranks: Ranks) -> tuple[Recipe, Potential]:
        config, statistics = self.config, dataset.statistics
        if self._checkpoint:
            resuming.require_same_data(self._checkpoint, config, dataset)
            # The factory that is imported is always the one that the config names.
            recipe = Recipe(**self._checkpoint["recipe"] | {"name": config.model.name})
            return recipe, recipe.build(config.seed, blank=True)
        if self._base is not None:
            return fine_tuning.adapted_model(self._base, config, dataset, ranks)
        recipe = Recipe.from_config(config, statistics.elements, statistics.average_neighbours)
        require_room(recipe, ranks.device)
        model = recipe.build(config.seed)
        model.reference_energies.copy_(torch.tensor(statistics.reference_energies, dtype=torch.float64))
        model.scale.fill_(statistics.scale)
        return recipe, model
