"""Copying some frames of any format into extended XYZ, in Å and without their labels.

The copies are meant to be labelled anew, and an old label that stayed could be taken for the new one. A label can have
any name, so of the keys that hold real numbers only those are kept that are known to be a calculation's input.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from hvdtrain.config.schema import DataConfig, KeysConfig
from hvdtrain.data.reading import formats
from hvdtrain.data.reading.frames import RawFrame, split_numbers
from hvdtrain.data.reading.labels import ELECTRONIC_STATE, PREDICTION_MARK
from hvdtrain.data.reading.sources import settings_for
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.predictions_file import quoted
from hvdtrain.runtime.errors import FrameError, InputError
from hvdtrain.runtime.files import write_atomically

_COLUMN_KINDS = {"L": r"[TF]|True|False", "I": r"[-+]?\d{1,9}", "R": r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|inf)"}
_INPUTS = {"config_type", "head", "initial_magmoms", "initial_charges", "masses", "temperature", "time"}.union(
    *ELECTRONIC_STATE.values()
)
_ABOUT_LABELS = re.compile(f"energ|force|stress|virial|dipole|gradient|units?$|{PREDICTION_MARK}|^[ef]$")


def copy_frames(frames: FrameSet, added: Sequence[Mapping[str, str]], data: DataConfig, output: Path) -> None:
    """In the order of `frames`. The store keeps only what training needs, so the files are read again."""
    store, texts, additions = frames.store, {}, dict(zip(frames.rows.tolist(), added, strict=True))
    for path, own in FrameSet(store, np.sort(frames.rows)).by_file():
        first = int(store.file_starts[store.file_of(own.rows[0])])
        try:
            settings = settings_for(path, data)
            for row, raw in enumerate(islice(formats.read(path, settings), own.rows[-1] + 1 - first), first):
                if row not in additions:
                    continue
                index, numbers, atoms = store.read(np.array([row]))
                if np.array_equal(raw.numbers, numbers):
                    in_angstrom = replace(raw, positions=atoms["position"], cell=index["cell"][0])
                    origin = {"selected_from": store.locate(row), **additions[row]}
                    texts[row] = _as_text(_without_labels(in_angstrom, settings.keys), origin)
        except FrameError:
            pass  # it was read a moment ago
        if not all(row in texts for row in own.rows.tolist()):
            raise InputError(f"{path} changed while it was being read. Run the command again on a copy of it.")
    write_atomically(output, "".join(texts[row] for row in frames.rows.tolist()).encode(errors="replace"))


def _without_labels(raw: RawFrame, keys: KeysConfig) -> RawFrame:
    named = {key.lower() for _, key in keys if key}

    def is_kept(key: str, value: Any) -> bool:
        if key.lower() in named or _ABOUT_LABELS.search(key.lower()):
            return False
        return key.lower() in _INPUTS or not _has_real_numbers(value)

    values = {key: value for key, value in raw.values.items() if is_kept(key, value)}
    arrays = {key: value for key, value in raw.arrays.items() if is_kept(key, value)}
    return replace(raw, values=values, arrays=arrays)


def _has_real_numbers(value: Any) -> bool:
    """Whether it is or holds numbers that are not integers. In extended XYZ they are still text."""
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
    are_numbers = all(re.fullmatch(_COLUMN_KINDS["R"], word) for word in words)
    return are_numbers and not all(re.fullmatch(r"[-+]?\d+", word) for word in words)


def _as_text(raw: RawFrame, added: Mapping[str, str]) -> str:
    columns = {"species": [chemical_symbols[number] for number in raw.numbers], "pos": raw.positions} | raw.arrays
    tables = {name: np.array(values).astype(str).reshape(len(raw.numbers), -1) for name, values in columns.items()}
    properties = (f"{name}:{'S' if name == 'species' else _kind(own)}:{own.shape[1]}" for name, own in tables.items())
    entries = {"Lattice": raw.cell} if raw.cell.any() else {}
    header = entries | {"Properties": ":".join(properties)} | raw.values | dict(added) | {"pbc": raw.pbc}
    line = " ".join(f"{quoted(key)}={quoted(_value(value))}" for key, value in header.items())
    rows = (" ".join(row) + "\n" for row in np.hstack(list(tables.values())))
    return f"{len(raw.numbers)}\n{line}\n{''.join(rows)}"


def _kind(table: np.ndarray) -> str:
    return next((kind for kind, form in _COLUMN_KINDS.items() if all(re.fullmatch(form, w) for w in table.flat)), "S")


def _value(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        numbers = np.asarray(value)
    except ValueError:  # lists of unequal lengths
        numbers = np.array(None)
    if numbers.dtype.kind not in "biuf":
        return "_JSON " + json.dumps(value, default=lambda other: np.asarray(other).tolist())
    return " ".join("FT"[item] if numbers.dtype == bool else str(item) for item in numbers.ravel().tolist())
