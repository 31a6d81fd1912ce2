"""Finding a model's caveats in its training frames, and carrying those of an earlier model through fine-tuning."""

from collections.abc import Iterator, Mapping

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.reading.sources import is_marked_predicted
from hvdtrain.data.statistics import FITTED, HeadStatistics
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.caveats import Caveat, Kind, caveat
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.targets import ENERGY, FORCES, Target
from hvdtrain.training.origin import began_elsewhere
from hvdtrain.training.reference_shifts import ANOTHER_ZERO_OF_ENERGY

_SAME_FREE_ATOM = 0.1  # eV; the most that fine-tuning may move a reference energy that is still a free atom's
_MIXED: dict[str, Kind] = {"total charge": "mixed_charge", "spin": "mixed_spin"}
# These outlast fine-tuning, since the weights have learnt from those labels.
_OF_LABELS: tuple[Kind, ...] = ("mixed_charge", "mixed_spin", "unconverged_labels", "predicted_labels")


def caveats_of_run(recipe: Recipe, dataset: Dataset, config: Config, fine_tuned: bool) -> list[Caveat]:
    """All caveats of a run's model. Those that depend on an earlier model are in `recipe` already."""
    found = list(recipe.caveats)
    for head, frames in dataset.train.by_head().items():
        if not fine_tuned:
            found += _of_new_head(head, frames, dataset, config)
        found += _of_labels(head, frames, config)
        has_free_atoms = set(dataset.statistics.heads[head].reference_sources) != {FITTED}
        if has_free_atoms and not _is_silent_on_lone_atoms(recipe):
            found.append(caveat("inexact_free_atoms", head))
    if not len(dataset.validation):
        found.append(caveat("no_validation"))
    return [item for place, item in enumerate(found) if item not in found[:place]]


def caveats_of_fine_tuning(
    base: SavedModel, model: Potential, sources: Mapping[str, str], dataset: Dataset, config: Config
) -> list[Caveat]:
    """The caveats of `base` that still hold, and those that come from continuing it.

    `model` has its new reference energies, and `sources` names the head of `base` that each of its heads starts from.
    """
    old = base.recipe
    found = [item for item in old.caveats if item["kind"] == "unrecorded"]
    frames_by_head = dataset.train.by_head()
    replayed = _elements(dataset.replay) if dataset.replay else []
    for energies, (head, source) in zip(model.reference_energies.tolist(), sources.items(), strict=True):
        before = dict(zip(old.elements, base.weights["reference_energies"][old.heads.index(source)], strict=True))
        after = dict(zip(model.elements, energies, strict=True))
        shifts = {symbol: abs(after[symbol] - float(before[symbol])) for symbol in old.elements}
        earlier = {item["kind"]: set(item["elements"]) for item in old.caveats if item["head"] == source}

        frames = frames_by_head.get(head)
        if frames is None:  # the replayed head, which goes on as it was
            concerned = dict(earlier)
            concerned["borrowed_reference"] = earlier.get("borrowed_reference", set()) | (after.keys() - shifts.keys())
            for kind in ("no_energy_labels", "no_force_labels"):
                if kind in earlier:
                    found.append(caveat(kind, head))
            trained = set(replayed)
        else:
            statistics = dataset.statistics.heads[head]
            if began_elsewhere(base.origin):  # another package's reference energies need not be those of free atoms
                earlier.setdefault("no_free_atoms", set()).update(statistics.elements)
            concerned = _of_shifted_references(statistics, frames, model.elements, shifts, earlier)
            found += [item for item in _missing_labels(head, frames, config) if item["kind"] in earlier]
            trained = {*dataset.statistics.elements, *replayed}
        concerned["not_retrained"] = set(old.elements) - trained
        for kind, symbols in concerned.items():
            if symbols:
                found.append(caveat(kind, head, sorted(symbols, key=model.elements.index)))
        for kind in _OF_LABELS:
            if kind in earlier:
                found.append(caveat(kind, head))
    return found


def _of_shifted_references(
    statistics: HeadStatistics,
    frames: FrameSet,
    elements: list[str],
    shifts: Mapping[str, float],
    earlier: Mapping[Kind, set[str]],
) -> dict[Kind, set[str]]:
    """The elements that each caveat on reference energies holds for. `shifts` has only the earlier model's."""

    def had(kind: Kind) -> set[str]:
        return earlier.get(kind, set())

    new = set(elements) - shifts.keys()
    absent = set(elements) - set(statistics.elements)
    unanchored = set(_without_free_atoms(statistics, frames))
    moved = {symbol for symbol, shift in shifts.items() if shift > _SAME_FREE_ATOM}
    unsettled = new | had("undetermined_reference") | had("borrowed_reference") | had("other_zero_of_energy")
    left_behind = had("other_zero_of_energy") & absent
    if max(shifts.values()) > ANOTHER_ZERO_OF_ENERGY:
        unsettled = set(elements)
        left_behind = absent - new
    return {
        "no_free_atoms": (unanchored & (unsettled | moved)) | ((unanchored | absent) & had("no_free_atoms")),
        "undetermined_reference": (set(statistics.undetermined) & unsettled) | (absent & had("undetermined_reference")),
        "borrowed_reference": absent & (new | had("borrowed_reference")),
        "other_zero_of_energy": left_behind,
    }


def _of_new_head(head: str, frames: FrameSet, dataset: Dataset, config: Config) -> Iterator[Caveat]:
    statistics = dataset.statistics.heads[head]
    concerned: dict[Kind, list[str]] = {
        "no_free_atoms": _without_free_atoms(statistics, frames),
        "undetermined_reference": statistics.undetermined,
        "borrowed_reference": [symbol for symbol in dataset.statistics.elements if symbol not in statistics.elements],
    }
    for kind, elements in concerned.items():
        if elements:
            yield caveat(kind, head, elements)
    yield from _missing_labels(head, frames, config)


def _without_free_atoms(statistics: HeadStatistics, frames: FrameSet) -> list[str]:
    """The elements whose reference energy was fitted, and that no training frame has all by themselves."""
    apart = frames[frames.column("edges") == 0].having(ENERGY)
    free: set[str] = set()
    for _, counts in apart.compositions():
        pure = counts[np.count_nonzero(counts, axis=1) == 1]
        free.update(chemical_symbols[number] for number in pure.argmax(axis=1))
    sources = zip(statistics.elements, statistics.reference_sources, strict=True)
    return [symbol for symbol, source in sources if source == FITTED and symbol not in free]


def _missing_labels(head: str, frames: FrameSet, config: Config) -> Iterator[Caveat]:
    def is_trained(target: Target) -> bool:
        has_weight = config.loss.weights[target.name] or config.second_loss.weights[target.name]
        return bool(has_weight and frames.has(target).any())

    if not is_trained(ENERGY):
        yield caveat("no_energy_labels", head)
    if not is_trained(FORCES):
        yield caveat("no_force_labels", head)


def _is_silent_on_lone_atoms(recipe: Recipe) -> bool:
    """Whether the network adds nothing to a lone atom's reference energy. Isolated atoms are not trained on."""
    return not (recipe.architecture.runs_users_code or recipe.settings.get("first_self_connection"))


def _of_labels(head: str, frames: FrameSet, config: Config) -> Iterator[Caveat]:
    store = frames.store
    files = np.unique(store.file_of(frames.rows))
    for name, kind in _MIXED.items():
        states: set[str] = set()
        for file in files:
            states.update(store.notes[file][name])
        if len(states) > 1:
            yield caveat(kind, head)
    if frames.column("unconverged").any():
        yield caveat("unconverged_labels", head)
    if any(is_marked_predicted(store.paths[file], config.data) for file in files):
        yield caveat("predicted_labels", head)


def _elements(frames: FrameSet) -> list[str]:
    return [chemical_symbols[number] for number in frames.first_frames_by_element()]
