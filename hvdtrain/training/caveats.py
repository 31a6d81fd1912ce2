"""Finding a model's caveats in its training frames."""

from collections.abc import Iterator

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.reading.sources import is_marked_predicted
from hvdtrain.data.states import ignored_differences
from hvdtrain.data.statistics import FITTED, HeadStatistics
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.caveats import Caveat, Kind, caveat
from hvdtrain.models.recipe import Recipe
from hvdtrain.targets import ENERGY, FORCES, Target

_MIXED: dict[str, Kind] = {"charge": "mixed_charge", "spin": "mixed_spin"}


def caveats_of_run(recipe: Recipe, dataset: Dataset, config: Config, fine_tuned: bool) -> list[Caveat]:
    """All caveats of a run's model. Those that depend on an earlier model are in `recipe` already."""
    caveats = list(recipe.caveats)
    for head, frames in dataset.train.by_head().items():
        if not fine_tuned:
            caveats += _of_new_head(head, frames, dataset, config)
        caveats += _of_labels(head, frames, config)
        has_free_atoms = set(dataset.statistics.heads[head].reference_sources) != {FITTED}
        if has_free_atoms and not _is_silent_on_lone_atoms(recipe):
            caveats.append(caveat("inexact_free_atoms", head))
    if not len(dataset.validation):
        caveats.append(caveat("no_validation"))
    return [item for place, item in enumerate(caveats) if item not in caveats[:place]]


def _of_new_head(head: str, frames: FrameSet, dataset: Dataset, config: Config) -> Iterator[Caveat]:
    statistics = dataset.statistics.heads[head]
    concerned: dict[Kind, list[str]] = {
        "no_free_atoms": without_free_atoms(statistics, frames),
        "undetermined_reference": statistics.undetermined,
        "borrowed_reference": [symbol for symbol in dataset.statistics.elements if symbol not in statistics.elements],
    }
    for kind, elements in concerned.items():
        if elements:
            yield caveat(kind, head, elements)
    yield from missing_labels(head, frames, config)


def without_free_atoms(statistics: HeadStatistics, frames: FrameSet) -> list[str]:
    """The elements whose reference energy was fitted, and that no training frame has all by themselves."""
    apart = frames[frames.column("edges") == 0].having(ENERGY)
    free: set[str] = set()
    for _, counts in apart.compositions():
        pure = counts[np.count_nonzero(counts, axis=1) == 1]
        free.update(chemical_symbols[number] for number in pure.argmax(axis=1))
    sources = zip(statistics.elements, statistics.reference_sources, strict=True)
    return [symbol for symbol, source in sources if source == FITTED and symbol not in free]


def missing_labels(head: str, frames: FrameSet, config: Config) -> Iterator[Caveat]:
    """A caveat for the energy, and one for the forces, if a head is not trained on it."""

    def is_trained(target: Target) -> bool:
        has_weight = config.loss.weights[target.name] or config.second_loss.weights[target.name]
        return bool(has_weight and frames.has(target).any())

    if not is_trained(ENERGY):
        yield caveat("no_energy_labels", head)
    if not is_trained(FORCES):
        yield caveat("no_force_labels", head)


def _is_silent_on_lone_atoms(recipe: Recipe) -> bool:
    """Whether the network adds nothing to a lone atom's reference energy. Isolated atoms are not trained on."""
    if recipe.architecture.runs_users_code or recipe.takes_states:
        return False
    return not recipe.settings.get("first_self_connection")


def _of_labels(head: str, frames: FrameSet, config: Config) -> Iterator[Caveat]:
    store = frames.store
    files = np.unique(store.file_of(frames.rows))
    for name in ignored_differences(frames):
        yield caveat(_MIXED[name], head)
    if frames.column("unconverged").any():
        yield caveat("unconverged_labels", head)
    if any(is_marked_predicted(store.paths[file], config.data) for file in files):
        yield caveat("predicted_labels", head)
