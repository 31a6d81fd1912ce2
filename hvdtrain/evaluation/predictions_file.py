"""Predictions as extended XYZ: the model's under the usual keys, the files' own as `label_*`."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols
from ase.stress import voigt_6_to_full_3x3_stress

from hvdtrain.data.reading.labels import PREDICTION_MARK
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.potential import Prediction
from hvdtrain.targets import DEFAULT_HEAD, STRESS, TARGETS


def holds_predictions(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(65_536)
    return not start or f" {PREDICTION_MARK}=".encode() in start


def as_extended_xyz(frames: FrameSet, prediction: Prediction) -> Iterator[tuple[int, str]]:
    """Each frame's row and its text."""
    store, start = frames.store, 0
    predicted = {t: prediction[t.name].cpu().numpy() for t in TARGETS if t.name in prediction}
    for place, row in enumerate(frames.rows.tolist()):
        entry, frame = store.index[row], frames[place : place + 1]
        atoms, own = store.atom_rows(frame.rows), slice(start, start := start + entry["atoms"])
        usable = (target for target in predicted if entry["volume"] > 0 or not target.needs_cell)
        values = [(t.name, t, predicted[t][own if t.per_atom else place]) for t in usable]
        values += [(f"label_{t.name}", t, frame.labels(t)) for t in TARGETS if frame.has(t)[0]]
        columns = {"pos": store.atoms["position"][atoms]}
        columns |= {key: value.reshape(len(atoms), -1) for key, target, value in values if target.per_atom}
        entries = {
            "Lattice": entry["cell"].any() and _numbers(entry["cell"]),
            "Properties": "species:S:1" + "".join(f":{key}:R:{value.shape[1]}" for key, value in columns.items()),
            **{
                key: _numbers(voigt_6_to_full_3x3_stress(value.ravel()) if target is STRESS else value)
                for key, target, value in values
                if not target.per_atom
            },
            "config_type": store.config_types[entry["config_type"]],
            "head": (head := store.heads[store.head_of(frame.rows)[0]]) != DEFAULT_HEAD and head,
            PREDICTION_MARK: store.locate(row),
            "pbc": " ".join("FT"[int(periodic)] for periodic in entry["pbc"]),
        }
        header = " ".join(f"{key}={quoted(str(value))}" for key, value in entries.items() if value)
        rows = zip(store.numbers[atoms], np.hstack(list(columns.values())), strict=True)
        lines = (f"{chemical_symbols[number]} {_numbers(values)}\n" for number, values in rows)
        yield row, f"{entry['atoms']}\n{header}\n{''.join(lines)}"


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:.10f}" for value in np.ravel(values))


def quoted(text: str) -> str:
    if re.fullmatch(r"[\w.:+-]+", text):
        return text
    return '"' + re.sub(r"\s", " ", re.sub(r'(["\\])', r"\\\1", text)) + '"'
