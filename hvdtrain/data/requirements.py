"""Refusing frames that cannot be given to a model, whether to train it or to evaluate it."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import DataConfig
from hvdtrain.data.plausibility import doubts_about
from hvdtrain.data.reading.findings import Kind
from hvdtrain.data.reading.keys import CONVENTIONAL_KEYS, STATE_KEYS
from hvdtrain.data.reading.sources import is_marked_predicted, settings_for
from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import DEFAULT_HEAD

LABEL_LOSSES = (Kind.OTHER_SURFACE, Kind.UNUSABLE_LABEL)  # the findings that take a label from a frame

_UNDECODED = "\N{REPLACEMENT CHARACTER}"


def require_frames(store: Store, name: str) -> None:
    """Refuse files of which no frame remains. `name` is what the user calls them, such as `data.train`."""
    if len(store.frames()):
        return
    if len(store.usable()):
        raise InputError(f"{name} holds only isolated atoms. Add the frames to use.")
    if store.index["lost_labels"].any():
        for path, finding, frames in store.findings():
            if finding.kind in LABEL_LOSSES:
                raise InputError(f"No frame of {name} has a label that can be used. {path}: {finding.about(frames)}")
    raise InputError(
        f"No SCF cycle converged in {store.paths[0]} or any other file of {name}. Repeat those calculations, or set "
        "data.keep_unconverged: true."
    )


def require_understood(stores: Sequence[Store], data: DataConfig, keys_must_exist: bool = True) -> None:
    """Refuse files whose labels, units or names may have been misread."""
    for store in dict.fromkeys(stores):
        require_known_labels(store, data)
        if not data.old_rules:
            _require_plausible_units(store)
            _require_decoded_names(store)
    _require_named_keys(stores, data, keys_must_exist)


def require_known_labels(store: Store, data: DataConfig) -> None:
    """Refuse labels whose unit is unknown, and a model's predictions that the config does not mark as such."""
    for path, finding, frames in store.findings():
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
    """Refuse heads and config_types that are not UTF-8.

    All such bytes become one character, so two names that differ only in them would be merged.
    """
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


def _require_named_keys(stores: Sequence[Store], data: DataConfig, must_exist: bool) -> None:
    """Refuse a key in data.keys that no file has, or that hides the labels of a file that uses another name."""
    files = []
    for store in stores:
        for path, notes in zip(store.paths, store.notes, strict=True):
            if path not in store.unreadable:
                files.append((path, notes, settings_for(path, data).keys))
    for label, conventional in (CONVENTIONAL_KEYS | STATE_KEYS).items():
        keys_in_use = {getattr(keys, label) for _, notes, keys in files if notes[label]}
        for path, notes, keys in files:
            key = getattr(keys, label)
            if key is None or notes[label]:
                continue
            is_in_no_file = must_exist and key not in keys_in_use
            hides_a_label = any(present.lower() in conventional for present in notes["present"])
            if is_in_no_file or hides_a_label:
                raise InputError(
                    f"data.keys.{label} is {key}, but no frame of {path} has such a {label}. "
                    f"{keys_present([notes])} Correct the key, or give this file its own in data.per_file."
                )


def require_known_elements(frames: FrameSet, elements: Sequence[str]) -> None:
    """Refuse frames with an element that is not among a model's `elements`."""
    for number, row in frames.first_frames_by_element().items():
        if chemical_symbols[number] not in elements:
            raise InputError(f"{frames.store.locate(row)}: {unknown_element(number, elements)}")


def unknown_element(number: int, elements: Sequence[str]) -> str:
    """Return the message for an atomic number that is not among a model's `elements`."""
    symbol = chemical_symbols[number]
    return (
        f"the element {symbol} is not in the training data, which has {', '.join(elements)}. Train on frames "
        f"with {symbol} too, or leave this one out."
    )


def keys_present(notes: Iterable[dict]) -> str:
    """Return a sentence that lists the keys in some files, given each file's notes."""
    keys = dict.fromkeys(chain.from_iterable(file["present"] for file in notes))
    return f"The keys present are: {', '.join(list(keys)[:60]) or 'none'}."


def require_known_heads(frames: FrameSet, heads: Sequence[str], owner: str, cure: str) -> None:
    """Refuse frames of a head that is not among `heads`. `owner` is what has those, in the message."""
    for head, of_head in frames.by_head().items():
        if head not in heads:
            which = f"names no head, so its head is {head}" if head == DEFAULT_HEAD else f"has the head {head!r:.80}"
            raise InputError(
                f"{frames.store.locate(of_head.rows[0])} {which}, but {owner} has only {', '.join(heads)}. {cure}"
            )
