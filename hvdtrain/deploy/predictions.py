"""Predictions as extended XYZ: the model's under the usual keys, the files' own as `label_*`."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols
from ase.stress import voigt_6_to_full_3x3_stress

from hvdtrain.data.store import FrameSet
from hvdtrain.models.potential import Prediction


def holds_predictions(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(65_536)
    return not start or b" predicted_for=" in start


def as_extended_xyz(frames: FrameSet, prediction: Prediction) -> Iterator[tuple[int, str]]:
    """Each frame's row and its text."""
    store, start = frames.store, 0
    assert prediction.stress is not None
    energies, forces, stresses = (t.cpu().numpy() for t in (prediction.energy, prediction.forces, prediction.stress))
    for row, energy, stress in zip(frames.rows.tolist(), energies, stresses, strict=True):
        entry = store.index[row]
        atoms = slice(entry["first_atom"], entry["first_atom"] + entry["atoms"])
        has_energy, has_forces, has_stress = entry["labelled"]
        columns = [store.atoms["position"][atoms], forces[start : (start := start + entry["atoms"])]]
        columns += [store.atoms["force"][atoms]] * int(has_forces)
        entries = {
            "Lattice": entry["cell"].any() and _numbers(entry["cell"]),
            "Properties": "species:S:1:pos:R:3:forces:R:3" + ":label_forces:R:3" * int(has_forces),
            "energy": _numbers(energy),
            "stress": entry["volume"] > 0 and _numbers(voigt_6_to_full_3x3_stress(stress)),
            "label_energy": has_energy and _numbers(entry["energy"]),
            "label_stress": has_stress and _numbers(voigt_6_to_full_3x3_stress(entry["stress"])),
            "config_type": store.config_types[entry["config_type"]],
            "predicted_for": store.locate(row),
            "pbc": " ".join("FT"[int(periodic)] for periodic in entry["pbc"]),
        }
        header = " ".join(f"{key}={_quoted(str(value))}" for key, value in entries.items() if value)
        rows = zip(store.numbers[atoms], np.hstack(columns), strict=True)
        lines = (f"{chemical_symbols[number]} {_numbers(values)}\n" for number, values in rows)
        yield row, f"{entry['atoms']}\n{header}\n{''.join(lines)}"


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:.10f}" for value in np.ravel(values))


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w.:+-]+", text):
        return text
    return '"' + re.sub(r"\s", " ", re.sub(r'(["\\])', r"\\\1", text)) + '"'
