"""Copying some frames of any format into extended XYZ, with their own keys and in their own units."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from ase.stress import voigt_6_to_full_3x3_stress

from hvdtrain.config.schema import DataConfig
from hvdtrain.data import readers
from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.data.sources import settings_for
from hvdtrain.data.store import FrameSet
from hvdtrain.evaluation.predictions_file import quoted
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import write_atomically

_COLUMN_KINDS = {"L": r"[TF]|True|False", "I": r"[-+]?\d{1,9}", "R": r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|inf)"}


def copy_frames(frames: FrameSet, added: Sequence[Mapping[str, str]], data: DataConfig, output: Path) -> None:
    """In the order of `frames`. The store keeps only what training needs, so the files are read again."""
    store, texts, additions = frames.store, {}, dict(zip(frames.rows.tolist(), added, strict=True))
    for path, own in FrameSet(store, np.sort(frames.rows)).by_file():
        first = int(store.file_starts[store.file_of(own.rows[0])])
        try:
            raws = islice(readers.read(path, settings_for(path, data)), own.rows[-1] + 1 - first)
            for row, raw in enumerate(raws, first):
                if row in additions and np.array_equal(raw.numbers, store.read(np.array([row]))[1]):
                    texts[row] = _as_text(raw, {"selected_from": store.locate(row), **additions[row]})
        except FrameError:
            pass  # it was read a moment ago
        if not all(row in texts for row in own.rows.tolist()):
            raise InputError(f"{path} changed while it was being read. Run the command again on a copy of it.")
    write_atomically(output, "".join(texts[row] for row in frames.rows.tolist()).encode(errors="replace"))


def _as_text(raw: RawFrame, added: Mapping[str, str]) -> str:
    columns = {"species": [chemical_symbols[number] for number in raw.numbers], "pos": raw.positions} | raw.arrays
    tables = {name: np.array(values).astype(str).reshape(len(raw.numbers), -1) for name, values in columns.items()}
    properties = (f"{name}:{'S' if name == 'species' else _kind(own)}:{own.shape[1]}" for name, own in tables.items())
    entries = {"Lattice": raw.cell} if raw.cell.any() else {}
    header = entries | {"Properties": ":".join(properties)} | raw.values | dict(added) | {"pbc": raw.pbc}
    line = " ".join(f"{quoted(key)}={quoted(_value(key, value))}" for key, value in header.items())
    rows = (" ".join(row) + "\n" for row in np.hstack(list(tables.values())))
    return f"{len(raw.numbers)}\n{line}\n{''.join(rows)}"


def _kind(table: np.ndarray) -> str:
    return next((kind for kind, form in _COLUMN_KINDS.items() if all(re.fullmatch(form, w) for w in table.flat)), "S")


def _value(key: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        numbers = np.asarray(value)
    except ValueError:  # lists of unequal lengths
        numbers = np.array(None)
    if numbers.dtype.kind not in "biuf":
        return "_JSON " + json.dumps(value, default=lambda other: np.asarray(other).tolist())
    if key == "stress" and numbers.size == 6:  # ASE reads only nine
        numbers = voigt_6_to_full_3x3_stress(numbers.ravel())
    return " ".join("FT"[item] if numbers.dtype == bool else str(item) for item in numbers.ravel().tolist())
