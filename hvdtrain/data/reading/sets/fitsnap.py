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
from hvdtrain.data.reading.labels import ZERO_STRESS
from hvdtrain.data.reading.opening import open_text
from hvdtrain.data.reading.sets.conversions import from_symbols, from_types
from hvdtrain.data.reading.sets.npy import whole_numbers
from hvdtrain.data.reading.text.json_stream import JsonStream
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
    # The styles often come after the frames, so the file is passed twice.
    shared = {key: value for key, value in _members(path) if key != "Data"}
    for key, record in _members(path):
        if key == "Data":
            try:
                yield _frame(shared | record, settings)
            except (LookupError, ValueError, TypeError, OverflowError) as error:
                raise FrameError(
                    f"it is not in FitSNAP's layout ({type(error).__name__}: {error!s:.100}). Correct or remove it."
                ) from None


def _members(path: Path) -> Iterator[tuple[str, Any]]:
    """Of the Dataset, with `Data` once for each frame."""
    with open_text(path) as file:
        stream = JsonStream(file)
        stream.skip_to_object()
        for outer in stream.keys():  # noqa: SIM118
            if outer != "Dataset":
                stream.value()
                continue
            for key in stream.keys():  # noqa: SIM118
                yield from ((key, value) for value in (stream.elements() if key == "Data" else [stream.value()]))
        if stream.peek():
            raise FrameError("something follows its Dataset. Keep each Dataset in a file of its own.")


def _frame(record: dict[str, Any], settings: ReadingConfig) -> RawFrame:
    found = {}
    for key, (quantity, usual) in _UNITS.items():
        if record.get(key) is not None:
            unit = re.sub(r"(?<=[a-z])per(?=[a-z])", "/", str(record.get(f"{key}Style", usual)).lower())
            unit = re.sub(r"^bars$", "bar", unit)
            # The sign of its stress is the layout's, whatever the config's unit says.
            factor = abs(defined_units(settings, {quantity: unit}).factors[quantity])
            found[key] = np.array(record[key], dtype=float) * factor
    types = [str(name) for name in record["AtomTypes"]]
    if all(map(str.isdecimal, types)):
        numbers = from_types(whole_numbers("AtomTypes", np.array(types, dtype=float)), 1, settings.type_map)
    else:
        numbers = from_symbols(types)
    cell = found.get("Lattice", np.zeros(9)).reshape(3, 3)
    frame = RawFrame(numbers, found["Positions"], cell, np.full(3, cell.any()), standard=True)
    if "Energy" in found:
        frame.values["energy"] = found["Energy"]
    if "Forces" in found:
        frame.arrays["forces"] = found["Forces"]
    if "Stress" in found and found["Stress"].any():
        frame.values["stress"] = -found["Stress"].reshape(3, 3)  # a pressure, as in LAMMPS
    elif "Stress" in found:
        frame.findings.append(ZERO_STRESS)
    return frame


def _recognise(head: Head) -> object:
    return _START.match(head.text) and re.search(r'"(Positions|AtomTypes?|Forces)(Style)?"', head.text)


FORMAT = FileFormat("FitSNAP's JSON", _recognise, read)
