"""Taking up a run from its checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import replace

from hvdtrain.config.loading import default_values, with_defaults, with_values
from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import load_dataset
from hvdtrain.data.seen_frames import SeenFrames
from hvdtrain.models.recipe import Recipe, find_architecture
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.fine_tuning.first_model import inherit_architecture
from hvdtrain.training.folder.layout import Budget, Checkpoint
from hvdtrain.training.resume_checks import require_same_config, require_same_data
from hvdtrain.training.setup import History, Setup, set_up

log = logging.getLogger(__name__)


def set_up_resumed_run(config: Config, checkpoint: Checkpoint, ranks: Ranks, heartbeat: Callable[[], None]) -> Setup:
    """The run as the checkpoint left it. A config or data that describe another run are refused."""
    find_architecture(config.model.name)  # for its refusal of a misspelt name
    history = History(
        defaults=default_values() | checkpoint["defaults"],  # a key that is newer than the run has today's default
        started_from=checkpoint["started_from"],
        replay=checkpoint["replay"],
        budget=checkpoint["budget"],
    )
    recipe = Recipe(**checkpoint["recipe"])
    config = with_defaults(config, history.defaults)
    if config.model.init_from is not None:
        log.info("model.init_from is not used: the run's own checkpoint wins.")
    if history.is_fine_tuned or config.model.init_from is not None:
        config = inherit_architecture(config, recipe)
    require_same_config(checkpoint, config, history.defaults)
    config = _with_epochs_of(history.budget, config)

    seen_before = SeenFrames(**checkpoint["seen_before"])
    dataset = load_dataset(config, ranks, heartbeat, recipe.elements, seen_before, checkpoint["kept_for_test"])
    require_same_data(checkpoint, config, dataset)
    # The factory that is imported is always the one that the config names, and never one that a file names.
    recipe = replace(recipe, name=config.model.name)
    model = recipe.build(config.seed, for_loading=True)
    return set_up(config, dataset, recipe, model, history, ranks, checkpoint)


def _with_epochs_of(budget: Budget | None, config: Config) -> Config:
    """The config with the epochs that the run's budget gave. They stand until the user changes training.epochs."""
    training = config.training
    first_duration = budget["duration"] if budget else None
    if training.budget not in (None, first_duration):
        log.warning("training.budget counts only when a run begins. To change this run's length, set training.epochs.")
    if budget is None:
        return config
    if "epochs" in training.model_fields_set and training.epochs != budget["in_place_of"]:
        return config
    return with_values(config, {"training.epochs": budget["epochs"]})
