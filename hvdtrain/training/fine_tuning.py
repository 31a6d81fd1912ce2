"""Starting from a saved model: its architecture, its weights for the new elements, and new reference energies."""

import fnmatch
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from ase.data import atomic_numbers
from torch import Tensor

from hvdtrain.config.schema import Config
from hvdtrain.data import plan
from hvdtrain.data.batches import BatchBuilder
from hvdtrain.data.dataset import FITTED, Dataset
from hvdtrain.evaluation.predicting import edges_per_batch, predict
from hvdtrain.models.extending import extended
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import ENERGY
from hvdtrain.training.state import TrainingState

log = logging.getLogger(__name__)

_FRAMES_FOR_REFIT = 1000
_ANOTHER_ZERO_OF_ENERGY = 1.0  # eV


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


def adapted_model(base: SavedModel, config: Config, dataset: Dataset, ranks: Ranks) -> tuple[Recipe, Potential]:
    recipe = _adapted_recipe(base, config, dataset.statistics.elements)
    model = extended(base, recipe, range(len(recipe.heads)), config.seed, str(config.model.init_from))
    before, build = model.reference_energies[0].clone(), recipe.batch_builder(ranks.device)
    _refit_reference_energies(
        model.to(ranks.device), base.recipe.elements, dataset, build, ranks, config.training.max_edges
    )
    _log_reference_energies(model, before, base.recipe.elements, dataset.statistics.elements)
    return recipe, model


def _adapted_recipe(base: SavedModel, config: Config, elements: list[str]) -> Recipe:
    recipe = replace(base.recipe, dtype=config.dtype)
    new = [symbol for symbol in elements if symbol not in recipe.elements]
    log.info("Fine-tuning %s. New elements: %s.", config.model.init_from, " ".join(new) or "none")
    return replace(recipe, elements=sorted([*recipe.elements, *new], key=atomic_numbers.__getitem__)) if new else recipe


def _refit_reference_energies(
    model: Potential, known: Sequence[str], dataset: Dataset, build: BatchBuilder, ranks: Ranks, max_edges: int | None
) -> None:
    """Fit those that are not given to what the network leaves unexplained, changing the `known` ones least."""
    statistics, device = dataset.statistics, model.scale.device
    frames, free = dataset.train.having(ENERGY), []
    for symbol, energy, source in zip(
        statistics.elements, statistics.reference_energies, statistics.reference_sources, strict=True
    ):
        if source != FITTED:
            model.reference_energies[0, model.elements.index(symbol)] = energy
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
    unexplained = (frames.column("energy") - predicted) / atoms
    shifts = _smallest_shifts(counts / atoms[:, None], unexplained, np.isin(free, known))
    model.reference_energies[0, [model.elements.index(symbol) for symbol in free]] += torch.from_numpy(shifts).to(
        device
    )


def _smallest_shifts(fractions: np.ndarray, unexplained: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Of the least-squares solutions, the one that moves the `known` columns least."""

    def inverse(matrix: np.ndarray) -> np.ndarray:
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        kept = values > 1e-6 * np.linalg.norm(fractions)
        return right[kept].T / values[kept] @ left.T[kept]

    old, new, shifts = fractions[:, known], fractions[:, ~known], np.zeros(len(known))
    to_new = inverse(new)
    shifts[known] = inverse(old - new @ (to_new @ old)) @ (unexplained - new @ (to_new @ unexplained))
    shifts[~known] = to_new @ (unexplained - old @ shifts[known])
    return shifts


def _log_reference_energies(model: Potential, before: Tensor, known: Sequence[str], present: Sequence[str]) -> None:
    after = dict(zip(model.elements, model.reference_energies[0].tolist(), strict=True))
    moved = max((abs(after[s] - old) for s, old in zip(model.elements, before.tolist(), strict=True) if s in known))
    values = ", ".join(f"{symbol} {after[symbol]:.4f}" for symbol in present)
    log.info("Reference energies in eV, within %.3f eV of the first model's: %s.", moved, values)
    if moved > _ANOTHER_ZERO_OF_ENERGY and (absent := [symbol for symbol in known if symbol not in present]):
        log.warning(
            "The new data have another zero of energy, and lack %s. Those keep the first model's, so their energies "
            "cannot be compared with the others'.",
            " ".join(absent),
        )


def keep_absent_elements(state: TrainingState, present: Sequence[str]) -> None:
    """No gradient reaches the weights of an element that the data lack, but weight decay and SOAP would move them."""
    rows = [n for n, symbol in enumerate(state.recipe.elements) if symbol not in present]
    if not rows:
        return
    index, axes = torch.tensor(rows, device=state.model.scale.device), state.model.axes("elements") or {}
    tables = [(table.data, axes[name]) for name, table in state.model.named_parameters() if name in axes]
    kept = [table.index_select(axis, index) for table, axis in tables]

    def restore(*_: object) -> None:
        for (table, axis), values in zip(tables, kept, strict=True):
            table.index_copy_(axis, index, values)

    state.optimizer.register_step_post_hook(restore)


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
