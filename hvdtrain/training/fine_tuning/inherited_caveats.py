"""Carrying the caveats of an earlier model through fine-tuning, and adding those that fine-tuning brings."""

from collections.abc import Mapping

from ase.data import chemical_symbols

from hvdtrain.config.schema import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.statistics import HeadStatistics
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.caveats import Caveat, Kind, caveat
from hvdtrain.models.potential import Potential
from hvdtrain.models.saving import SavedModel
from hvdtrain.training.caveats import missing_labels, without_free_atoms
from hvdtrain.training.fine_tuning.reference_shifts import ANOTHER_ZERO_OF_ENERGY
from hvdtrain.training.origin import began_elsewhere

_SAME_FREE_ATOM = 0.1  # eV; the most that fine-tuning may move a reference energy that is still a free atom's
# These outlast fine-tuning, since the weights have learnt from those labels.
_OF_LABELS: tuple[Kind, ...] = ("mixed_charge", "mixed_spin", "unconverged_labels", "predicted_labels")


def caveats_of_fine_tuning(
    base: SavedModel, model: Potential, sources: Mapping[str, str], dataset: Dataset, config: Config
) -> list[Caveat]:
    """The caveats of `base` that still hold, and those that come from continuing it.

    `model` has its new reference energies, and `sources` names the head of `base` that each of its heads starts from.
    """
    old = base.recipe
    caveats = [item for item in old.caveats if item["kind"] == "unrecorded"]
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
                    caveats.append(caveat(kind, head))
            trained = set(replayed)
        else:
            statistics = dataset.statistics.heads[head]
            if began_elsewhere(base.origin):  # another package's reference energies need not be those of free atoms
                earlier.setdefault("no_free_atoms", set()).update(statistics.elements)
            concerned = _of_shifted_references(statistics, frames, model.elements, shifts, earlier)
            caveats += [item for item in missing_labels(head, frames, config) if item["kind"] in earlier]
            trained = {*dataset.statistics.elements, *replayed}
        concerned["not_retrained"] = set(old.elements) - trained
        for kind, symbols in concerned.items():
            if symbols:
                caveats.append(caveat(kind, head, sorted(symbols, key=model.elements.index)))
        for kind in _OF_LABELS:
            if kind in earlier:
                caveats.append(caveat(kind, head))
    return caveats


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
    unanchored = set(without_free_atoms(statistics, frames))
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


def _elements(frames: FrameSet) -> list[str]:
    return [chemical_symbols[number] for number in frames.first_frames_by_element()]
