"""Starting from a saved model: its architecture, and its weights for new elements and heads."""

import fnmatch
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ase.data import atomic_numbers

from hvdtrain.config.schema import Config
from hvdtrain.data import replay
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.heads import REPLAY_HEAD, chosen_head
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
from hvdtrain.targets import DEFAULT_HEAD, TARGETS
from hvdtrain.training.caveats import caveats_of_fine_tuning
from hvdtrain.training.coverage import Coverage, coverage_of
from hvdtrain.training.reference_shifts import shift_reference_energies
from hvdtrain.training.state import TrainingState

log = logging.getLogger(__name__)


def inherit_architecture(config: Config, recipe: Recipe) -> Config:
    """The config with the model keys of `recipe`. Those that the config sets itself must agree."""
    model, inherited = config.model, recipe.config_keys()
    if recipe.architecture.runs_users_code and model.name != recipe.name:
        raise InputError(
            f"The model to continue from is built by {recipe.name}, and importing that runs code. If you trust it, set "
            f"model.name: {recipe.name}."
        )
    for key, value in inherited.items():
        own = getattr(model, key)
        if key in model.model_fields_set and own != value and not (key == "options" and own.items() <= value.items()):
            raise InputError(
                f"model.{key} is {own}, but the model to continue from has {value}. Fine-tuning keeps the "
                f"architecture, so remove model.{key}."
            )
    return config.model_copy(update={"model": model.model_copy(update=inherited)})


def head_sources(base: Recipe, config: Config, heads: Sequence[str]) -> dict[str, str]:
    """For each head of the new model, the head of `base` that it starts from. `heads` are the data's."""
    name, wanted = str(config.model.init_from), config.model.init_head
    if wanted is not None:
        chosen_head(base.heads, wanted, name, "model.init_head")
    # `default` is no name that the user chose, so it yields to one that is.
    named = [head for head in base.heads if head != DEFAULT_HEAD]
    sources = {h: h if h in named else chosen_head(base.heads, wanted, name, "model.init_head") for h in heads}
    if not config.replay.files:
        return sources
    if REPLAY_HEAD in heads:
        raise InputError(
            f"data.train has frames of the head {REPLAY_HEAD}, and replay needs that name. Give them another in "
            "data.per_file."
        )
    starts = [REPLAY_HEAD] if REPLAY_HEAD in base.heads else list(set(sources.values()))
    replayed = config.replay.head or (starts[0] if len(starts) == 1 else None)
    return sources | {REPLAY_HEAD: chosen_head(base.heads, replayed, name, "replay.head")}


def adapted_model(
    base: SavedModel, config: Config, dataset: Dataset, coverage: Coverage, ranks: Ranks
) -> tuple[Recipe, Potential]:
    old, name, statistics = base.recipe, str(config.model.init_from), dataset.statistics
    sources = head_sources(old, config, list(statistics.heads))
    new = [symbol for symbol in statistics.elements if symbol not in old.elements]
    log.info("Fine-tuning %s. New elements: %s.", name, " ".join(new) or "none")
    if list(sources) != old.heads:
        log.info("Heads: %s.", ", ".join(f"{head} starts from its {source}" for head, source in sources.items()))
    # The layers below a head change, so one that is not trained would go wrong unseen.
    if dropped := [head for head in old.heads if head not in sources.values()]:
        log.info("Its heads without frames are left out: %s.", ", ".join(dropped))
    elements = sorted([*old.elements, *new], key=atomic_numbers.__getitem__) if new else old.elements
    recipe = replace(old, dtype=config.dtype, elements=elements, heads=list(sources), core=config.model.repulsive_core)
    model = extended(base, recipe, [old.heads.index(source) for source in sources.values()], config.seed, name)
    core_caveats = _fit_core(model, base, dataset, coverage, ranks) if recipe.core else []
    select_kernels_together(model.to(ranks.device), config, ranks)
    build = recipe.batch_builder(ranks, config.training.split_above)

    def energies_of(frames: FrameSet) -> np.ndarray:
        return predict_together(model, frames, ["energy"], build, ranks, config.training.max_edges)["energy"]

    shift_reference_energies(model, old.elements, dataset, energies_of)
    caveats = caveats_of_fine_tuning(base, model, sources, dataset, config) + core_caveats
    return replace(recipe, core_may_be_narrow=False, caveats=caveats), model


def _fit_core(model: Potential, base: SavedModel, dataset: Dataset, coverage: Coverage, ranks: Ranks) -> list[Caveat]:
    """Fit the core to all that the model will have been trained on. Returns the core's caveats."""
    old = base.recipe
    if old.core and not old.core_may_be_narrow:
        earlier = Known(old.elements, base.weights["core.limits"], base.weights["core.floors"])
        caveats = [item for item in old.caveats if item["kind"] == "distant_core"]
    else:
        earlier = Known.anything(old.elements)
        caveats = [caveat("distant_core", elements=old.elements)]
    replayed = coverage_of(dataset.replay, old.cutoff, ranks) if dataset.replay else None
    coverage.widen_core(model, replayed, earlier)
    return caveats


def labelled_replay(frames: FrameSet, recipe: Recipe, model: Potential, config: Config, ranks: Ranks) -> dict[str, Any]:
    """Before the first step, when the head `replay` is still the starting model.

    The core was fitted to these frames too, so it is idle on them and the labels are the network's.
    """
    names = [t.name for t in TARGETS if config.loss.weights[t.name] or config.second_loss.weights[t.name]]
    names = [t.name for t in TARGETS if t.name in names and (t.from_energy or t.name in recipe.outputs)]
    log.info("Labelling the frames to replay.")
    build = recipe.batch_builder(ranks, config.training.split_above)
    labels = predict_together(model, frames, names, build, ranks, config.training.max_edges)
    for target in (target for target in TARGETS if target.name in labels):
        if len(bad := frames.rows.repeat(frames.sizes(target))[~np.isfinite(labels[target.name]).ravel()]):
            raise InputError(
                f"{frames.store.locate(bad[0])}: the model to continue from gives NaN or infinity as its "
                f"{target.name}. Remove the frame from replay.files."
            )
    return replay.as_arrays(frames, labels)


def keep_absent_elements(state: TrainingState, present: Sequence[str]) -> None:
    """The data say nothing of an element that they lack, but weight decay, SOAP and replay would move its weights."""
    rows = [n for n, symbol in enumerate(state.recipe.elements) if symbol not in present]
    if not rows:
        return
    index, axes = torch.tensor(rows, device=state.model.scale.device), state.model.axes("elements") or {}
    tables = [(table.data, axes[name]) for name, table in state.model.named_parameters() if name in axes]
    kept = [table.index_select(axis, index) for table, axis in tables]

    def restore() -> None:
        for (table, axis), values in zip(tables, kept, strict=True):
            table.index_copy_(axis, index, values)

    state.update.after_each_step(restore)


def freeze(model: Potential, patterns: Sequence[str]) -> None:
    parameters = dict(model.network.named_parameters())
    for pattern in patterns:
        matches = [name for name in parameters if any(fnmatch.fnmatchcase(name, p) for p in (pattern, f"{pattern}.*"))]
        if not matches:
            groups = dict.fromkeys(".".join(name.split(".")[:2]) for name in parameters)
            raise InputError(
                f"model.freeze has {pattern}, which matches no parameter. Choose from {', '.join(groups)}."
            )
        for name in matches:
            parameters[name].requires_grad_(False)
