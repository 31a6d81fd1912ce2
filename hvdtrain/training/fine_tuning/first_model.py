"""Starting from a saved model: its architecture, and its weights for new elements and heads."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ase.data import atomic_numbers

from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.heads import REPLAY_HEAD, chosen_head
from hvdtrain.data.states import NO_SPIN, State, places_in
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.predicting import predict_together
from hvdtrain.models.caveats import Caveat, caveat
from hvdtrain.models.extending import extended
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.repulsive_core import Known
from hvdtrain.models.saving import SavedModel
from hvdtrain.models.splitting import select_kernels_together
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import DEFAULT_HEAD
from hvdtrain.training.coverage import Coverage, coverage_of
from hvdtrain.training.fine_tuning.inherited_caveats import caveats_of_fine_tuning
from hvdtrain.training.fine_tuning.reference_shifts import shift_reference_energies, shift_state_energies

log = logging.getLogger(__name__)


def refuse_keys_of_fine_tuning(config: Config) -> None:
    """Refuse the keys that would have no effect on a model that is trained from scratch."""
    for key, value in {"replay.files": config.replay.files, "model.init_head": config.model.init_head}.items():
        if value:
            raise InputError(f"{key} is for fine-tuning. Set model.init_from too, or remove it.")


def inherit_architecture(config: Config, recipe: Recipe) -> Config:
    """The config with the model keys of `recipe`. Those that the config sets itself must agree."""
    model = config.model
    if recipe.architecture.runs_users_code and model.name != recipe.name:
        raise InputError(
            f"The model to continue from is built by {recipe.name}, and importing that runs code. If you trust it, set "
            f"model.name: {recipe.name}."
        )
    inherited = recipe.config_keys()
    for key, value in inherited.items():
        if key in model.model_fields_set and not _agrees(key, getattr(model, key), value):
            raise InputError(
                f"model.{key} is {getattr(model, key)}, but the model to continue from has {value}. Fine-tuning keeps "
                f"the architecture, so remove model.{key}."
            )
    return config.model_copy(update={"model": model.model_copy(update=inherited)})


def _agrees(key: str, in_config: Any, in_model: Any) -> bool:
    if key == "options":  # the config may name only some of them
        return in_config.items() <= in_model.items()
    return in_config == in_model


def head_sources(base: Recipe, config: Config, data_heads: Sequence[str]) -> dict[str, str]:
    """For each head of the new model, the head of `base` that it starts from."""
    model_name, init_head = str(config.model.init_from), config.model.init_head
    if init_head is not None:
        chosen_head(base.heads, init_head, model_name, "model.init_head")  # for its refusal
    sources = {}
    for head in data_heads:
        # `default` is no name that the user chose, so it yields to model.init_head.
        continues_itself = head in base.heads and head != DEFAULT_HEAD
        sources[head] = head if continues_itself else chosen_head(base.heads, init_head, model_name, "model.init_head")
    if not config.replay.files:
        return sources

    if REPLAY_HEAD in data_heads:
        raise InputError(
            f"data.train has frames of the head {REPLAY_HEAD}, and replay needs that name. Give them another in "
            "data.per_file."
        )
    replayed = config.replay.head
    candidates = {REPLAY_HEAD} if REPLAY_HEAD in base.heads else set(sources.values())
    if replayed is None and len(candidates) == 1:
        (replayed,) = candidates
    return sources | {REPLAY_HEAD: chosen_head(base.heads, replayed, model_name, "replay.head")}


def adapted_model(
    base: SavedModel, config: Config, dataset: Dataset, coverage: Coverage, ranks: Ranks
) -> tuple[Recipe, Potential]:
    """The saved model with the data's elements, heads and zero of energy, on this rank's device."""
    old, model_name = base.recipe, str(config.model.init_from)
    sources = head_sources(old, config, list(dataset.statistics.heads))
    new_elements = [symbol for symbol in dataset.statistics.elements if symbol not in old.elements]
    _log_changes(model_name, new_elements, old.heads, sources)

    elements = old.elements
    if new_elements:
        elements = sorted([*old.elements, *new_elements], key=atomic_numbers.__getitem__)
    recipe = replace(old, dtype=config.dtype, elements=elements, heads=list(sources), core=config.model.repulsive_core)
    recipe = recipe.with_states(_states(old, sources, dataset, model_name))
    model = extended(base, recipe, [old.heads.index(source) for source in sources.values()], config.seed, model_name)
    core_caveats = _fit_core(model, base, dataset, coverage, ranks) if recipe.core else []
    select_kernels_together(model.to(ranks.device), config, ranks)
    build = recipe.batch_builder(ranks, config.training.split_above)

    def energies_of(frames: FrameSet) -> np.ndarray:
        return predict_together(model, frames, ["energy"], build, ranks, config.training.max_edges)["energy"]

    shift_state_energies(model, recipe, dataset, energies_of)
    shift_reference_energies(model, old.elements, dataset, energies_of)
    caveats = caveats_of_fine_tuning(base, model, sources, dataset, config) + core_caveats
    return replace(recipe, core_may_be_narrow=False, caveats=caveats), model


def _states(base: Recipe, sources: dict[str, str], dataset: Dataset, model_name: str) -> dict[str, list[State]]:
    """Each head's states, which are those of its frames. One without frames would go wrong unseen."""
    states = dataset.statistics.states
    if not states and base.takes_states:
        raise InputError(f"{model_name} takes each frame's charge and spin. Remove data.use_charge_and_spin: false.")
    if states and dataset.replay:
        known = base.states.get(sources[REPLAY_HEAD], [[0.0, NO_SPIN]])
        states[REPLAY_HEAD] = [known[place] for place in np.unique(places_in(known, dataset.replay))]
    return states


def _log_changes(model_name: str, new_elements: list[str], old_heads: list[str], sources: dict[str, str]) -> None:
    log.info("Fine-tuning %s. New elements: %s.", model_name, " ".join(new_elements) or "none")
    if list(sources) != old_heads:
        log.info("Heads: %s.", ", ".join(f"{head} starts from its {source}" for head, source in sources.items()))
    # The layers below a head change, so one that is not trained would go wrong unseen.
    dropped = [head for head in old_heads if head not in sources.values()]
    if dropped:
        log.info("Its heads without frames are left out: %s.", ", ".join(dropped))


def _fit_core(model: Potential, base: SavedModel, dataset: Dataset, coverage: Coverage, ranks: Ranks) -> list[Caveat]:
    """Fit the core to all that the model will have been trained on, and return the core's caveats."""
    old = base.recipe
    if old.core and not old.core_may_be_narrow:
        earlier = Known(old.elements, base.weights["core.limits"], base.weights["core.floors"])
        caveats = [item for item in old.caveats if item["kind"] == "distant_core"]
    else:
        earlier = Known.anything(old.elements)
        caveats = [caveat("distant_core", elements=old.elements)]
    replayed = coverage_of(dataset.replay, old.cutoff, ranks) if dataset.replay else None
    coverage.fit_core(model, replayed, earlier)
    return caveats
