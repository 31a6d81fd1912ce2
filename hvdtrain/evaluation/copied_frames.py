"""Copying some frames of any format into extended XYZ, in Å and without their labels.

The copies are meant to be labelled anew, and an old label that stayed could be taken for the new one. A label can have
any name, so of the keys that hold real numbers only those are kept that are known to be a calculation's input.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import DataConfig, KeysConfig
from hvdtrain.data.reading import formats
from hvdtrain.data.reading.frames import RawFrame, split_numbers
from hvdtrain.data.reading.keys import CONVENTIONAL_KEYS, PREDICTION_MARK, STATE_KEYS
from hvdtrain.data.reading.sources import settings_for
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.predictions_file import quoted
from hvdtrain.runtime.errors import FrameError, InputError
from hvdtrain.runtime.files import write_atomically

# The letters by which extended XYZ declares a column, and the words that each allows. Any other column is text.
_COLUMN_TYPES = {"L": r"[TF]|True|False", "I": r"[-+]?\d{1,9}", "R": r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|inf)"}
_SETTINGS = {"config_type", "head", "initial_magmoms", "initial_charges", "masses", "temperature", "time"}
_INPUTS = _SETTINGS.union(*STATE_KEYS.values())
_ABOUT_LABELS = re.compile(f"energ|force|stress|virial|dipole|gradient|units?$|{PREDICTION_MARK}|^[ef]$")


def copy_frames(frames: FrameSet, added: Sequence[Mapping[str, str]], data: DataConfig, output: Path) -> None:
    """Write the frames to `output` in their order, each with the keys of its entry in `added`."""
    added_keys = dict(zip(frames.rows.tolist(), added, strict=True))
    texts = {}
    for path, in_file in FrameSet(frames.store, np.sort(frames.rows)).by_file():
        with suppress(FrameError):  # it was read a moment ago, so it has changed
            for row, raw in _read_again(path, in_file, data):
                texts[row] = _as_text(raw, {"selected_from": frames.store.locate(row), **added_keys[row]})
        if not all(row in texts for row in in_file.rows.tolist()):
            raise InputError(f"{path} changed while it was being read. Run the command again on a copy of it.")
    write_atomically(output, "".join(texts[row] for row in frames.rows.tolist()).encode(errors="replace"))


def _read_again(path: Path, frames: FrameSet, data: DataConfig) -> Iterator[tuple[int, RawFrame]]:
    """Yield the row of each of a file's frames, and the frame in Å with the keys that the store does not keep.

    The frames must be in the file's order. One whose elements have changed is left out.
    """
    store = frames.store
    wanted_rows = set(frames.rows.tolist())
    first_row = int(store.file_starts[store.file_of(frames.rows[0])])
    settings = settings_for(path, data)
    raw_frames = islice(formats.read(path, settings), frames.rows[-1] + 1 - first_row)
    for row, raw in enumerate(raw_frames, first_row):
        if row not in wanted_rows:
            continue
        index, numbers, atoms = store.read(np.array([row]))
        if np.array_equal(raw.numbers, numbers):
            in_angstrom = replace(raw, positions=atoms["position"], cell=index["cell"][0])
            yield row, _without_labels(in_angstrom, settings.keys)


def _without_labels(raw: RawFrame, keys: KeysConfig) -> RawFrame:
    """Return the frame without the values and columns that could be labels."""
    label_keys = {key.lower() for quantity, key in keys if key and quantity in CONVENTIONAL_KEYS}
    input_keys = _INPUTS | {key.lower() for quantity, key in keys if key and quantity in STATE_KEYS}

    def is_kept(key: str, value: Any) -> bool:
        if key.lower() in label_keys or _ABOUT_LABELS.search(key.lower()):
            return False
        return key.lower() in input_keys or not _has_real_numbers(value)

    values = {key: value for key, value in raw.values.items() if is_kept(key, value)}
    arrays = {key: value for key, value in raw.arrays.items() if is_kept(key, value)}
    return replace(raw, values=values, arrays=arrays)


def _has_real_numbers(value: Any) -> bool:
    """Return whether a value is or holds numbers that are not integers. In extended XYZ they are still text."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fc" or (value.dtype.kind in "OU" and _has_real_numbers(value.tolist()))
    if isinstance(value, Mapping):
        return _has_real_numbers(list(value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_real_numbers, value))
    if not isinstance(value, str):
        return isinstance(value, float | np.floating)
    try:
        words = split_numbers(value)
    except ValueError:
        return False
    are_numbers = all(re.fullmatch(_COLUMN_TYPES["R"], word) for word in words)
    return are_numbers and not all(re.fullmatch(r"[-+]?\d+", word) for word in words)


def _as_text(raw: RawFrame, added: Mapping[str, str]) -> str:
    """Return a frame as extended XYZ, with some keys added to its header."""
    symbols = [chemical_symbols[number] for number in raw.numbers]
    columns = {"species": symbols, "pos": raw.positions} | raw.arrays
    tables = {name: np.array(values).astype(str).reshape(len(symbols), -1) for name, values in columns.items()}
    properties = [f"{name}:{_column_type(name, table)}:{table.shape[1]}" for name, table in tables.items()]
    header: dict[str, Any] = {"Lattice": raw.cell} if raw.cell.any() else {}
    header |= {"Properties": ":".join(properties), **raw.values, **added, "pbc": raw.pbc}
    line = " ".join(f"{quoted(key)}={quoted(_value(value))}" for key, value in header.items())
    rows = (" ".join(row) + "\n" for row in np.hstack(list(tables.values())))
    return f"{len(symbols)}\n{line}\n{''.join(rows)}"


def _column_type(name: str, words: np.ndarray) -> str:
    """Return the letter by which extended XYZ declares a column with these words."""
    if name == "species":  # fluorine's F would pass for False
        return "S"
    for letter, pattern in _COLUMN_TYPES.items():
        if all(re.fullmatch(pattern, word) for word in words.flat):
            return letter
    return "S"


def _value(value: Any) -> str:
    """Return a header's value as text: as words if it is an array of numbers, and otherwise as JSON."""
    if isinstance(value, str):
        return value
    try:
        numbers = np.asarray(value)
    except ValueError:  # lists of unequal lengths
        numbers = np.array(None)
    if numbers.dtype.kind not in "biuf":
        return "_JSON " + json.dumps(value, default=lambda other: np.asarray(other).tolist())
    items = numbers.ravel().tolist()
    if numbers.dtype == bool:
        return " ".join("T" if item else "F" for item in items)
    return " ".join(map(str, items))
