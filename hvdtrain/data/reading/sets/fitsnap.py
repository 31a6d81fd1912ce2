"""FitSNAP's JSON: a comment line, then a `Dataset` with its frames in `Data` and its units in `...Style`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_format import FileFormat, Head
from hvdtrain.data.reading.file_units import defined_units
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.opening import open_text
from hvdtrain.data.reading.sets.conversions import from_symbols, from_types
from hvdtrain.data.reading.sets.npy import whole_numbers
from hvdtrain.data.reading.stress import ZERO_STRESS
from hvdtrain.data.reading.text.json_stream import JsonStream, expecting_layout
from hvdtrain.runtime.errors import FrameError

# By key, its quantity and its unit where the file has no style for it.
_UNITS = {
    "Positions": ("length", "angstrom"),
    "Lattice": ("length", "angstrom"),
    "Energy": ("energy", "eV"),
    "Forces": ("forces", "eV/angstrom"),
    "Stress": ("stress", "bar"),
}
# FitSNAP takes any first line that opens no object for a comment.
_START = re.compile(r'(?:[^{\s].*\n)?(?:\s|#.*\n)*+\{\s*"Dataset"\s*:\s*\{')


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of a Dataset."""
    # The styles often come after the frames, so the file is passed twice.
    shared = {key: value for key, value in _members(path) if key != "Data"}
    for key, record in _members(path):
        if key == "Data":
            with expecting_layout("FitSNAP"):
                yield _frame(shared | record, settings)


def _in_ev_and_angstrom(record: dict[str, Any], settings: ReadingConfig) -> dict[str, np.ndarray]:
    """Return those of the keys in _UNITS that a record has, converted."""
    arrays = {}
    for key, (quantity, usual_unit) in _UNITS.items():
        if record.get(key) is None:
            continue
        unit = str(record.get(f"{key}Style", usual_unit)).lower()
        unit = re.sub(r"(?<=[a-z])per(?=[a-z])", "/", unit)
        unit = re.sub(r"^bars$", "bar", unit)
        # The sign of its stress is the layout's, whatever the config's unit says.
        factor = abs(defined_units(settings, {quantity: unit}).factors[quantity])
        arrays[key] = np.array(record[key], dtype=float) * factor
    return arrays


def _members(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the keys and values of the Dataset, with `Data` once for each frame."""
    with open_text(path) as file:
        stream = JsonStream(file)
        stream.skip_to_object()
        for outer_key in stream.keys():  # noqa: SIM118
            if outer_key != "Dataset":
                stream.value()
                continue
            for key in stream.keys():  # noqa: SIM118
                values = stream.elements() if key == "Data" else [stream.value()]
                for value in values:
                    yield key, value
        if stream.peek():
            raise FrameError("something follows its Dataset. Keep each Dataset in a file of its own.")


def _frame(record: dict[str, Any], settings: ReadingConfig) -> RawFrame:
    arrays = _in_ev_and_angstrom(record, settings)
    types = [str(name) for name in record["AtomTypes"]]
    if all(map(str.isdecimal, types)):
        numbers = from_types(whole_numbers("AtomTypes", np.array(types, dtype=float)), 1, settings.type_map)
    else:
        numbers = from_symbols(types)
    cell = arrays.get("Lattice", np.zeros(9)).reshape(3, 3)
    frame = RawFrame(numbers, arrays["Positions"], cell, np.full(3, cell.any()), standard=True)
    if "Energy" in arrays:
        frame.values["energy"] = arrays["Energy"]
    if "Forces" in arrays:
        frame.arrays["forces"] = arrays["Forces"]
    if "Stress" in arrays and arrays["Stress"].any():
        frame.values["stress"] = -arrays["Stress"].reshape(3, 3)  # a pressure, as in LAMMPS
    elif "Stress" in arrays:
        frame.findings.append(ZERO_STRESS)
    return frame


def _recognise(head: Head) -> object:
    return _START.match(head.text) and re.search(r'"(Positions|AtomTypes?|Forces)(Style)?"', head.text)


FORMAT = FileFormat("FitSNAP's JSON", _recognise, read)
