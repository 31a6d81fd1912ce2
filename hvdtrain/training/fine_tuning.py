"""Starting from a saved model: its architecture, its weights for the new elements, and new reference energies."""

import fnmatch
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from ase.data import atomic_numbers

from hvdtrain.config.schema import Config
from hvdtrain.data import plan
from hvdtrain.data.batches import BatchBuilder
from hvdtrain.data.dataset import FITTED, Dataset
from hvdtrain.evaluation.predicting import edges_per_batch, predict
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import ENERGY

log = logging.getLogger(__name__)

_FRAMES_FOR_REFIT = 1000
_NEW_ELEMENT_SPREAD = 0.1  # of a fresh embedding, around the mean of the known ones


def inherit_architecture(config: Config, recipe: Recipe) -> Config:
    """The config with the model keys of `recipe`. Those that the config sets itself must agree."""
    model, inherited = config.model, recipe.config_keys()
    if recipe.architecture.runs_users_code and model.name != recipe.name:
        raise InputError(
            f"{model.init_from} is built by {recipe.name}, and importing that runs code. If you trust it, set "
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


def adapted_model(base: SavedModel, config: Config, dataset: Dataset, ranks: Ranks) -> tuple[Recipe, Potential]:
    recipe = _adapted_recipe(base, config, dataset.statistics.elements)
    model = recipe.build(config.seed, blank=True)
    _load_base(model, base)
    build = recipe.batch_builder(ranks.device)
    _refit_reference_energies(model.to(ranks.device), dataset, build, ranks, config.training.max_edges)
    return recipe, model


def _adapted_recipe(base: SavedModel, config: Config, elements: list[str]) -> Recipe:
    recipe = replace(base.recipe, dtype=config.dtype)
    new = [symbol for symbol in elements if symbol not in recipe.elements]
    if recipe.architecture.embedding is not None:
        dropped = [symbol for symbol in recipe.elements if symbol not in elements]
        log.info(
            "Fine-tuning %s. New elements: %s. Dropped: %s.",
            config.model.init_from,
            *(" ".join(s) or "none" for s in (new, dropped)),
        )
        return replace(recipe, elements=elements)
    if new:
        raise InputError(
            f"{config.model.init_from} does not have {', '.join(new)}, and {recipe.name} cannot take new elements. "
            "Remove those frames, or train from scratch."
        )
    log.info("Fine-tuning %s.", config.model.init_from)
    return recipe


def _load_base(model: Potential, base: SavedModel) -> None:
    weights = dict(base.weights)
    if model.elements != base.recipe.elements:
        table = f"network.{base.recipe.architecture.embedding}"
        fresh, old = model.state_dict(), weights[table]
        embedding = old.mean(0) + _NEW_ELEMENT_SPREAD * fresh[table]
        for row, symbol in enumerate(model.elements):
            if symbol in base.recipe.elements:
                place = base.recipe.elements.index(symbol)
                embedding[row], fresh["reference_energies"][row] = old[place], weights["reference_energies"][place]
        weights |= {name: fresh[name] for name in fresh if name.startswith(("reference_energies", "repulsion."))}
        weights[table] = embedding
    base.recipe.load_weights(model, weights)


def _refit_reference_energies(
    model: Potential, dataset: Dataset, build: BatchBuilder, ranks: Ranks, max_edges: int | None
) -> None:
    """Fit those that are not given to what the network leaves unexplained, so that its knowledge is kept."""
    statistics, device = dataset.statistics, model.scale.device
    frames, free = dataset.train.having(ENERGY), []
    for symbol, energy, source in zip(
        statistics.elements, statistics.reference_energies, statistics.reference_sources, strict=True
    ):
        if source != FITTED or len(frames):  # with no energy to fit, the base's value stays
            model.reference_energies[model.elements.index(symbol)] = energy
        free += [symbol] if source == FITTED else []
    if not free or not len(frames):
        return
    rare = np.isin(frames.rows, list(frames.first_frames_by_element().values()))
    frames = frames[rare | (np.arange(len(frames)) % -(-len(frames) // _FRAMES_FOR_REFIT) == 0)]

    parts = plan.micro_batches(frames[ranks.share(plan.costs(frames))], edges_per_batch(device, max_edges))
    own = [
        pair
        for batch, p in predict(model, parts, build)
        for pair in zip(batch.frames.rows.tolist(), p["energy"].tolist(), strict=True)
    ]
    predicted = np.array([energy for _, energy in sorted(pair for part in ranks.gather(own) for pair in part)])
    atoms = frames.column("atoms")
    counts = np.vstack([counts[:, [atomic_numbers[symbol] for symbol in free]] for _, counts in frames.compositions()])
    shifts = np.linalg.lstsq(counts / atoms[:, None], (frames.column("energy") - predicted) / atoms, rcond=1e-6)[0]
    model.reference_energies[[model.elements.index(symbol) for symbol in free]] += torch.from_numpy(shifts).to(device)
    log.info("Reference energies are refitted around the network, by up to %.3f eV.", np.abs(shifts).max())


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
