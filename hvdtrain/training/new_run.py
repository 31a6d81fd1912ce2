"""Beginning a run: choosing its defaults, and building its model from scratch or from a model to fine-tune."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from hvdtrain.config.loading import default_values, with_defaults
from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset, load_dataset
from hvdtrain.data.seen_frames import SeenFrames
from hvdtrain.models.importers import read_model
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe, add_state_energies, find_architecture
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.files import user_path
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training import defaults
from hvdtrain.training.agreement import require_same_defaults
from hvdtrain.training.coverage import Coverage
from hvdtrain.training.fine_tuning import first_model, replay_frames
from hvdtrain.training.model_size import require_room
from hvdtrain.training.setup import History, Setup, set_up

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """All that can be known of a new run before its model is built. `hvdtrain check` goes this far."""

    config: Config  # with all defaults filled in
    dataset: Dataset  # its frames to replay have no labels yet
    defaults: dict[str, Any]
    base: SavedModel | None  # the model to fine-tune


def plan_new_run(config: Config, ranks: Ranks, heartbeat: Callable[[], None] = lambda: None) -> Plan:
    """Read the data and the model to fine-tune, if any, and choose the defaults that depend on them."""
    architecture = find_architecture(config.model.name)
    run_defaults = default_values() | dict(architecture.defaults) | defaults.of_the_preset(config)
    if config.model.init_from is None:
        base = None
        config = with_defaults(config, run_defaults)
        first_model.refuse_keys_of_fine_tuning(config)
        architecture.options(config.model.options)  # so that a mistake there shows before the data is read
        dataset = load_dataset(config, ranks, heartbeat)
    else:
        base = read_model(config.model.init_from, trust_code=True)  # it imports nothing before the consent below
        run_defaults |= defaults.for_reading(base)
        config = first_model.inherit_architecture(with_defaults(config, run_defaults), base.recipe)
        dataset = load_dataset(config, ranks, heartbeat, base.recipe.elements, _seen_by(base))

    from_data = defaults.for_the_data(config, dataset, base)
    if from_data:
        purpose = "fine-tuning on these frames" if base else "these frames"
        listing = ", ".join(f"{key}: {json.dumps(value)}" for key, value in from_data.items())
        log.info("Defaults for %s: %s.", purpose, listing)
    config = with_defaults(config, from_data)
    require_same_defaults(config, ranks)

    if base is not None:
        first_model.head_sources(base.recipe, config, list(dataset.statistics.heads))  # for its refusals
        if config.replay.files:
            replayed = replay_frames.chosen(config, base.recipe, dataset, ranks, heartbeat)
            dataset = replace(dataset, replay=replayed)
    return Plan(config, dataset, run_defaults | from_data, base)


def set_up_new_run(plan: Plan, coverage: Coverage, ranks: Ranks) -> Setup:
    """Build the run's model, and label the frames that it will replay."""
    config, dataset = plan.config, plan.dataset
    if plan.base is None:
        recipe, model = _from_scratch(config, dataset, coverage, ranks)
        return set_up(config, dataset, recipe, model, History(plan.defaults), ranks)
    recipe, model = first_model.adapted_model(plan.base, config, dataset, coverage, ranks)
    started_from = {"file": user_path(str(config.model.init_from)).name, "origin": plan.base.origin}
    replayed = replay_frames.labelled(dataset.replay, recipe, model, config, ranks) if dataset.replay else None
    return set_up(config, dataset, recipe, model, History(plan.defaults, started_from, replayed), ranks)


def _from_scratch(config: Config, dataset: Dataset, coverage: Coverage, ranks: Ranks) -> tuple[Recipe, Potential]:
    statistics = dataset.statistics
    recipe = Recipe.from_config(
        config, statistics.elements, statistics.average_neighbours, list(statistics.heads), statistics.bond_length
    )
    recipe = recipe.with_states(statistics.states)
    if recipe.takes_states and recipe.architecture.runs_users_code:
        log.warning("The frames differ in charge or spin, so %s must read graph.charge and graph.spin.", recipe.name)
    require_room(recipe, ranks.device)
    model = recipe.build(config.seed)
    coverage.fit_core(model)
    for place, head in enumerate(statistics.heads):
        model.reference_energies[place] = torch.tensor(statistics.reference_energies(head), dtype=torch.float64)
        model.scale[place] = statistics.heads[head].scale
        add_state_energies(model, recipe, head, statistics.heads[head].state_energies)
    return recipe, model


def _seen_by(model: SavedModel) -> SeenFrames:
    """The frames that a model was trained on. One from before the fingerprints knows only its files."""
    if len(model.trained_on):
        return SeenFrames(model.trained_on)
    files = model.origin.get("training_files", [])
    return SeenFrames(old_files=[file["sha256"] for file in files if "sha256" in file])
