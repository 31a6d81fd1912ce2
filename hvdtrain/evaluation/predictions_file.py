"""Predictions as extended XYZ: the model's under the usual keys, the files' own as `label_*`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols
from ase.stress import voigt_6_to_full_3x3_stress

from hvdtrain.data.reading.electronic_state import Stated
from hvdtrain.data.reading.keys import PREDICTION_MARK
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.potential import Prediction
from hvdtrain.targets import DEFAULT_HEAD, STRESS, TARGETS, Target


class _Quantity(NamedTuple):
    """A prediction or a label of one frame, with its key in the file."""

    key: str
    target: Target
    values: np.ndarray


def holds_predictions(path: Path) -> bool:
    """Return whether a path is an empty file or one with predictions, and so may be replaced."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(65_536)
    return not start or f" {PREDICTION_MARK}=".encode() in start


def as_extended_xyz(frames: FrameSet, prediction: Prediction) -> Iterator[tuple[int, str]]:
    """Yield each frame's row in the store, and its text."""
    predicted = {target: prediction[target.name].cpu().numpy() for target in TARGETS if target.name in prediction}
    first_atom = 0
    for place, row in enumerate(frames.rows.tolist()):
        frame = frames[place : place + 1]
        entry = frames.store.index[row]
        atoms = slice(first_atom, first_atom + entry["atoms"])
        first_atom = atoms.stop
        quantities = []
        for target, values in predicted.items():
            if entry["volume"] > 0 or not target.needs_cell:
                quantities.append(_Quantity(target.name, target, values[atoms if target.per_atom else place]))
        for target in TARGETS:
            if frame.has(target)[0]:
                quantities.append(_Quantity(f"label_{target.name}", target, frame.labels(target)))
        yield row, _frame_text(frame, quantities)


def _frame_text(frame: FrameSet, quantities: list[_Quantity]) -> str:
    store = frame.store
    atoms = store.atom_rows(frame.rows)
    columns = {"pos": store.atoms["position"][atoms]}
    for key, target, values in quantities:
        if target.per_atom:
            columns[key] = values.reshape(len(atoms), -1)
    lines = [str(len(atoms)), _header(frame, columns, quantities)]
    for number, values in zip(store.numbers[atoms], np.hstack(list(columns.values())), strict=True):
        lines.append(f"{chemical_symbols[number]} {_numbers(values)}")
    return "\n".join(lines) + "\n"


def _header(frame: FrameSet, columns: dict[str, np.ndarray], quantities: list[_Quantity]) -> str:
    """Return a frame's second line, which names its columns and holds its other values."""
    store = frame.store
    row = int(frame.rows[0])
    entry = store.index[row]
    keys = {}
    if entry["cell"].any():
        keys["Lattice"] = _numbers(entry["cell"])
    keys["Properties"] = "species:S:1" + "".join(f":{key}:R:{values.shape[1]}" for key, values in columns.items())
    for key, target, values in quantities:
        if target is STRESS:
            keys[key] = _numbers(voigt_6_to_full_3x3_stress(values.ravel()))
        elif not target.per_atom:
            keys[key] = _numbers(values)
    keys["config_type"] = store.config_types[entry["config_type"]]
    head = store.heads[store.head_of(frame.rows)[0]]
    if head != DEFAULT_HEAD:
        keys["head"] = head
    for name, value in Stated(*entry["state"]).as_info().items():
        keys[name] = f"{value:g}"
    keys[PREDICTION_MARK] = store.locate(row)
    keys["pbc"] = " ".join("T" if periodic else "F" for periodic in entry["pbc"])
    return " ".join(f"{key}={quoted(str(value))}" for key, value in keys.items() if value)


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:.10f}" for value in np.ravel(values))


def quoted(text: str) -> str:
    """Return text as a key or value of an extended XYZ header: on one line, and in quotes if it needs them."""
    if re.fullmatch(r"[\w.:+-]+", text):
        return text
    escaped = re.sub(r'(["\\])', r"\\\1", text)
    one_line = re.sub(r"\s", " ", escaped)
    return f'"{one_line}"'
