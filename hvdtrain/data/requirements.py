"""What data must satisfy as a whole before anything is trained on it."""

from collections.abc import Iterable, Sequence

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import DataConfig, LossConfig
from hvdtrain.data import reference_energies
from hvdtrain.data.plausibility import doubts_about, median
from hvdtrain.data.reading.findings import Kind, findings_in
from hvdtrain.data.reading.labels import CONVENTIONAL_KEYS
from hvdtrain.data.reading.sources import is_marked_predicted, settings_for
from hvdtrain.data.statistics import Statistics
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import DEFAULT_HEAD, TARGETS

_IMPOSSIBLE_BINDING_ENERGY = 50.0  # eV/atom; no atom is bound by more than about 10
_UNDECODED = "\N{REPLACEMENT CHARACTER}"


def require_frames(store: Store, name: str) -> None:
    """Refuses files of which no frame remains. `name` is what the user calls them, such as `data.train`."""
    if len(store.frames()):
        return
    if len(store.usable()):
        raise InputError(f"{name} holds only isolated atoms. Add the frames to use.")
    for path, notes in zip(store.paths, store.notes, strict=True):
        for finding, frames in findings_in(notes).items():
            if finding.kind in (Kind.OTHER_SURFACE, Kind.UNUSABLE_LABEL) and store.index["lost_labels"].any():
                raise InputError(f"No frame of {name} has a label that can be used. {path}: {finding.about(frames)}")
    raise InputError(
        f"No SCF cycle converged in {store.paths[0]} or any other file of {name}. Repeat those calculations, or set "
        "data.keep_unconverged: true."
    )


def require_understood(stores: Sequence[Store], data: DataConfig, keys_must_exist: bool = True) -> None:
    """All that files must satisfy for their labels to be used."""
    for store in dict.fromkeys(stores):
        require_known_labels(store, data)
        if not data.old_rules:
            _require_plausible_units(store)
            _require_decoded_names(store)
    _require_named_keys(stores, data, keys_must_exist)


def require_known_labels(store: Store, data: DataConfig) -> None:
    """Refuses labels whose unit is unknown, and a model's predictions that the config does not mark as such."""
    for path, notes in zip(store.paths, store.notes, strict=True):
        for finding, frames in findings_in(notes).items():
            if finding.kind is Kind.UNKNOWN_UNIT:
                raise InputError(f"{path}: {finding.about(frames)}")
            if finding.kind is Kind.PREDICTED and not is_marked_predicted(path, data):
                raise InputError(
                    f"{path}: {finding.about(frames)} Leave the file out. If you do mean to use a model's predictions "
                    f'as labels, say so with `data.per_file: {{"{path.name}": {{predicted: true}}}}`.'
                )


def _require_plausible_units(store: Store) -> None:
    for doubt in doubts_about(store):
        if not doubt.is_named:
            raise InputError(
                f"{doubt.path} states no unit, and {doubt.problem}. Set data.units.{doubt.setting} to the right unit, "
                f"or to {doubt.usual_unit} if these numbers are meant. data.per_file can do so for this file alone."
            )


def _require_decoded_names(store: Store) -> None:
    """Bytes that are not UTF-8 all become one character, so two names that differ only in them would be merged."""
    rows = store.usable().rows
    groups = {
        "head": (store.heads, store.head_of(rows)),
        "config_type": (store.config_types, store.index["config_type"][rows]),
    }
    for key, (names, places) in groups.items():
        garbled = np.array([_UNDECODED in name for name in names], dtype=bool)[places]
        if garbled.any():
            first = garbled.argmax()
            raise InputError(
                f"{store.locate(rows[first])}: its {key} {names[places[first]]!r:.80} is not in the encoding UTF-8, "
                "so it cannot be told from similar names. Save the file as UTF-8. If it is in Latin-1, "
                "`iconv -f latin1 -t utf8` converts it."
            )


def require_plausible_energies(train: FrameSet, statistics: Statistics, data: DataConfig) -> None:
    """Refuses a file whose energies are in no named unit, and far from what the reference energies add up to."""
    if data.old_rules:
        return
    notes_of = dict(zip(train.store.paths, train.store.notes, strict=True))
    for head, of_head in train.by_head().items():
        energies = np.array(statistics.reference_energies(head))
        for path, frames in FrameSet(train.store, np.sort(of_head.rows)).by_file():
            if "energy" in notes_of[path]["named"]:
                continue
            residuals = reference_energies.residuals(frames, statistics.elements, energies)[1]
            typical = median(np.abs(residuals))
            if typical > _IMPOSSIBLE_BINDING_ENERGY:
                raise InputError(
                    f"{path} states no unit, and the reference energies typically leave {typical:,.0f} eV/atom of its "
                    "energies, far more than any bond. All files and data.reference_energies must share a level of "
                    "theory. Correct that, or set data.units.energy to the file's unit, which may be eV."
                )


def _require_named_keys(stores: Sequence[Store], data: DataConfig, must_exist: bool) -> None:
    """A key in data.keys must exist, and must not hide the labels of a file that uses another name."""
    files = [
        (path, notes)
        for store in stores
        for path, notes in zip(store.paths, store.notes, strict=True)
        if path not in store.unreadable
    ]
    for label, conventional in CONVENTIONAL_KEYS.items():
        named = [(path, notes, getattr(settings_for(path, data).keys, label)) for path, notes in files]
        found = {key for _, notes, key in named if notes[label]}
        for path, notes, key in named:
            if key is None or notes[label]:
                continue
            if (must_exist and key not in found) or any(
                present.lower() in conventional for present in notes["present"]
            ):
                raise InputError(
                    f"data.keys.{label} is {key}, but no frame of {path} has such a {label}. "
                    f"{keys_present([notes])} Correct the key, or give this file its own in data.per_file."
                )


def require_config_types(stores: Sequence[Store], data: DataConfig) -> None:
    present = list(dict.fromkeys(name for store in stores for name in store.config_types))
    for name in (name for name in data.config_type_weights if name not in present):
        raise InputError(
            f"data.config_type_weights has {name}, but no frame has that config_type. Those present are: "
            f"{', '.join(filter(None, present[:60])) or 'none'}. Correct the name, or remove it."
        )


def require_labels(train: FrameSet, validation: FrameSet, loss: LossConfig, section: str) -> None:
    trained = [target for target in TARGETS if loss.weights[target.name]]
    for name in (target.name for target in trained if not train.has(target).any()):
        for path, notes in zip(train.store.paths, train.store.notes, strict=True):
            for finding, frames in findings_in(notes).items():
                if finding.kind in (Kind.OTHER_SURFACE, Kind.UNUSABLE_LABEL) and name in finding.labels:
                    raise InputError(
                        f"{section}.{name} is {loss.weights[name]}, but no training frame has usable {name}. {path}: "
                        f"{finding.about(frames)} Add other frames, or set {section}.{name}: 0."
                    )
        raise InputError(
            f"{section}.{name} is {loss.weights[name]}, but no training frame in {_names(train.store)} has {name}. "
            f"{keys_present(train.store.notes)} Name the right one in data.keys.{name}, or set {section}.{name}: 0."
        )
    if len(validation) and not any(validation.has(target).any() for target in trained):
        raise InputError(
            f"No validation frame in {_names(validation.store)} has a label that the loss uses. "
            f"{keys_present(validation.store.notes)} Check data.keys and data.validation."
        )


def require_known_elements(frames: FrameSet, elements: Sequence[str]) -> None:
    for number, row in frames.first_frames_by_element().items():
        if chemical_symbols[number] not in elements:
            raise InputError(f"{frames.store.locate(row)}: {unknown_element(number, elements)}")


def unknown_element(number: int, elements: Sequence[str]) -> str:
    symbol = chemical_symbols[number]
    return (
        f"the element {symbol} is not in the training data, which has {', '.join(elements)}. Train on frames "
        f"with {symbol} too, or leave this one out."
    )


def keys_present(notes: Iterable[dict]) -> str:
    keys = dict.fromkeys(key for file in notes for key in file["present"])
    return f"The keys present are: {', '.join(list(keys)[:60]) or 'none'}."


def _names(store: Store) -> str:
    return str(store.paths[0]) + (f" and {len(store.paths) - 1} more files" if len(store.paths) > 1 else "")


def require_known_heads(frames: FrameSet, heads: Sequence[str], owner: str, cure: str) -> None:
    for head, own in frames.by_head().items():
        if head not in heads:
            which = f"names no head, so its head is {head}" if head == DEFAULT_HEAD else f"has the head {head!r:.80}"
            raise InputError(
                f"{frames.store.locate(own.rows[0])} {which}, but {owner} has only {', '.join(heads)}. {cure}"
            )
