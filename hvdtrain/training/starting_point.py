"""The config and the state that a run starts with: new, from a saved model, or from its checkpoint."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from hvdtrain.config.loading import default_values, with_defaults, with_values
from hvdtrain.config.presets import preset_defaults
from hvdtrain.config.schema import Config
from hvdtrain.data import replay
from hvdtrain.data.dataset import Dataset, load_dataset
from hvdtrain.data.seen_frames import SeenFrames
from hvdtrain.data.store.cache import DataCache
from hvdtrain.models.importers import read_model
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe, find_architecture
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import user_path
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training import defaults, fine_tuning, resuming
from hvdtrain.training.agreement import require_same_defaults
from hvdtrain.training.coverage import Coverage
from hvdtrain.training.model_size import require_room
from hvdtrain.training.network_checks import require_exact
from hvdtrain.training.state import TrainingState

log = logging.getLogger(__name__)


class StartingPoint:
    def __init__(self, config: Config, checkpoint: dict[str, Any] | None) -> None:
        self._checkpoint = checkpoint
        self._base: SavedModel | None = None
        architecture, base = find_architecture(config.model.name), config.model.init_from
        # A run keeps the defaults that it began with, whatever a later release makes them.
        self._defaults = default_values() | dict(checkpoint["defaults"] if checkpoint else architecture.defaults)
        self._fine_tuned = checkpoint["fine_tuned"] if checkpoint else base is not None
        self._started_from = checkpoint["started_from"] if checkpoint else None
        self._replay = checkpoint["replay"] if checkpoint else None
        self._budget = checkpoint["budget"] if checkpoint else None
        self._seen = SeenFrames(**checkpoint["seen_before"]) if checkpoint else SeenFrames()
        if not checkpoint:
            self._defaults |= _preset_defaults(config)
        if base is not None and not checkpoint:
            self._begin_fine_tuning(config, base)
        config = with_defaults(config, self._defaults)
        recipe = Recipe(**checkpoint["recipe"]) if checkpoint else self._base.recipe if self._base else None
        self._elements = recipe.elements if recipe else []  # that the model knows before it sees the data
        if checkpoint and base is not None:
            log.info("model.init_from is not used: the run's own checkpoint wins.")
        if recipe is None:
            _refuse_keys_of_fine_tuning(config)
            architecture.options(config.model.options)  # a mistake there shows before the data is read
        elif self._fine_tuned or base is not None:
            config = fine_tuning.inherit_architecture(config, recipe)
        if checkpoint:
            resuming.require_same_config(checkpoint, config, self._defaults)
            config = _keep_to_budget(config, self._budget)
        self.config = config

    def set_epochs(self, epochs: int, dataset: Dataset) -> None:
        """Give a new run the epochs that training.budget has room for."""
        training = self.config.training
        given = training.epochs if "epochs" in training.model_fields_set else None
        self._budget = {"duration": training.budget, "epochs": epochs, "in_place_of": given}
        self.config = with_values(self.config, {"training.epochs": epochs})
        self._take_defaults(defaults.for_the_length(self.config, dataset.train))

    def _begin_fine_tuning(self, config: Config, location: str) -> None:
        # Reading imports nothing, and inherit_architecture asks for the consent.
        self._base = base = read_model(location, trust_code=True)
        self._started_from = {"file": user_path(location).name, "origin": base.origin}
        self._defaults |= defaults.for_reading(base)
        old_files = [] if len(base.trained_on) else base.origin.get("training_files", [])
        self._seen = SeenFrames(base.trained_on, [file["sha256"] for file in old_files if "sha256" in file])

    def _take_defaults(self, chosen: dict[str, Any]) -> None:
        self._defaults |= chosen
        self.config = with_defaults(self.config, chosen)

    def _choose_defaults(self, dataset: Dataset) -> None:
        chosen = defaults.chosen_defaults(self.config, dataset, self._base)
        if not self.config.training.budget:
            chosen |= defaults.for_the_length(with_defaults(self.config, chosen), dataset.train)
        self._take_defaults(chosen)
        if chosen:
            purpose = "fine-tuning on these frames" if self._base else "these frames"
            log.info("Defaults for %s: %s.", purpose, ", ".join(f"{k}: {json.dumps(v)}" for k, v in chosen.items()))

    def dataset(self, ranks: Ranks, heartbeat: Callable[[], None] = lambda: None) -> Dataset:
        """It settles a new run's defaults. The frames that such a run will replay have no labels yet."""
        config = self.config
        dataset = load_dataset(config, ranks, heartbeat, self._elements, self._seen)
        if not self._checkpoint:
            self._choose_defaults(dataset)
            require_same_defaults(self.config, ranks)
        if self._base is None:
            return dataset
        fine_tuning.head_sources(self._base.recipe, config, list(dataset.statistics.heads))  # for its refusals
        if not config.replay.files:
            return dataset
        pool = DataCache(config.data, config.model.cutoff, ranks, heartbeat).open(config.replay.files)
        chosen = replay.choose(pool, self._elements, dataset.statistics.elements, config.replay.frames, config.seed)
        return replace(dataset, replay=chosen)

    def identity(self, dataset: Dataset) -> dict[str, Any]:
        """What checkpoints keep beside the state, to know their run by."""
        return resuming.run_identity(self.config, dataset) | {
            "defaults": self._defaults,
            "fine_tuned": self._fine_tuned,
            "started_from": self._started_from,
            "replay": self._replay,
            "budget": self._budget,
            "seen_before": asdict(self._seen),
        }

    def state(self, dataset: Dataset, coverage: Coverage | None, ranks: Ranks) -> tuple[TrainingState, Dataset]:
        """Also the dataset, with the labelled frames to replay. Only a new run needs `coverage`."""
        recipe, model = self._model(dataset, coverage, ranks)
        require_exact(model.network, self.config)
        fine_tuning.freeze(model, self.config.model.freeze)
        if dataset.replay:
            self._replay = fine_tuning.labelled_replay(dataset.replay, recipe, model, self.config, ranks)
        ranks.distribute(model.to(ranks.device))
        state = TrainingState(self.config, recipe, model, ranks)
        if self._checkpoint:
            state.restore(self._checkpoint)
        fine_tuning.keep_absent_elements(state, dataset.statistics.elements)
        return state, replace(dataset, replay=replay.from_arrays(self._replay) if self._replay else None)

    def _model(self, dataset: Dataset, coverage: Coverage | None, ranks: Ranks) -> tuple[Recipe, Potential]:
        config, statistics = self.config, dataset.statistics
        if self._checkpoint:
            resuming.require_same_data(self._checkpoint, config, dataset)
            # The factory that is imported is always the one that the config names.
            recipe = Recipe(**self._checkpoint["recipe"] | {"name": config.model.name})
            return recipe, recipe.build(config.seed, for_loading=True)
        assert coverage is not None
        if self._base is not None:
            return fine_tuning.adapted_model(self._base, config, dataset, coverage, ranks)
        recipe = Recipe.from_config(config, statistics.elements, statistics.average_neighbours, list(statistics.heads))
        require_room(recipe, ranks.device)
        model = recipe.build(config.seed)
        coverage.widen_core(model)
        for place, (head, own) in enumerate(statistics.heads.items()):
            model.reference_energies[place] = torch.tensor(statistics.reference_energies(head), dtype=torch.float64)
            model.scale[place] = own.scale
        return recipe, model


def _preset_defaults(config: Config) -> dict[str, Any]:
    model = config.model
    values = preset_defaults(model.name, None if model.init_from else model.preset)
    # `balanced` passes, so that the config of a finished run can be used to train its model further.
    if "model.preset" in values and model.preset not in (None, "balanced"):
        reason = "Fine-tuning keeps the architecture" if model.init_from else f"{model.name} has no presets"
        raise InputError(f"model.preset is {model.preset}. {reason}, so remove model.preset.")
    return values


def _keep_to_budget(config: Config, budget: dict[str, Any] | None) -> Config:
    """The epochs that the budget gave stand, until the user changes training.epochs."""
    training = config.training
    if training.budget not in (None, budget and budget["duration"]):
        log.warning("training.budget counts only when a run begins. To change this run's length, set training.epochs.")
    if budget and (training.epochs == budget["in_place_of"] or "epochs" not in training.model_fields_set):
        return with_values(config, {"training.epochs": budget["epochs"]})
    return config


def _refuse_keys_of_fine_tuning(config: Config) -> None:
    for key, value in {"replay.files": config.replay.files, "model.init_head": config.model.init_head}.items():
        if value:
            raise InputError(f"{key} is for fine-tuning. Set model.init_from too, or remove it.")
