"""MPtrj, MatPES and mlearn: JSON records of a pymatgen structure and VASP's labels, with stress in kbar of pressure."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from ase import units

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.config.units import unit_factor
from hvdtrain.data.reading.file_format import FileFormat, Head
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.labels import ZERO_STRESS
from hvdtrain.data.reading.opening import open_text
from hvdtrain.data.reading.sets.conversions import from_symbols
from hvdtrain.data.reading.text.json_stream import JsonStream
from hvdtrain.runtime.errors import FrameError

_KBAR_OF_PRESSURE = -0.1 * units.GPa
_FROM_OUTCAR_ORDER = [0, 1, 2, 4, 5, 3]  # xx yy zz xy yz xz
# The corrected energy has shifts for phase diagrams that the forces know nothing of.
_MPTRJ_ENERGIES = ("uncorrected_total_energy", "corrected_total_energy")
_CONVENTIONS = {"energy": _MPTRJ_ENERGIES[:1]}
_UNSTATED_STRESS = Finding(
    Kind.UNUSABLE_LABEL,
    "have `outputs.stress`, whose unit and sign the file does not state, so it is left out. If it is as VASP prints "
    "it, in kbar of pressure and in the order xx yy zz xy yz xz, `data.units.stress: -kbar` reads it",
    ("stress",),
)


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    for record in _records(path):
        if (layout := _layout(record)) is None:
            raise FrameError("this record is no frame of MPtrj, MatPES or mlearn, as the first one is. Remove it.")
        try:
            yield _frame(layout, record, settings)
        except (LookupError, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise FrameError(
                f"it is not in {layout}'s layout ({type(error).__name__}: {error!s:.100}). Correct or remove it."
            ) from None


def _records(path: Path) -> Generator[Any, None, None]:
    """From an array, from JSON lines, or from MPtrj's object of materials, each an object of records."""
    with open_text(path) as file:
        stream = JsonStream(file)
        while start := stream.peek():
            if start == "[":
                yield from stream.elements()
                continue
            members = ((key, stream.value()) for key in stream.keys())  # noqa: SIM118
            first = next(members, ("", None))
            if any(map(_layout, _within(first[1]))):
                yield from (record for _, value in chain([first], members) for record in _within(value))
            else:
                yield dict([first, *members])


def _within(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) and "structure" not in value else [value]


def _layout(record: Any) -> str | None:
    """Only a layout's own keys vouch for the unit, the sign and the order of its stress."""
    if not (isinstance(record, dict) and "structure" in record):
        return None
    if _MPTRJ_ENERGIES[0] in record:
        return "MPtrj"
    if "matpes_id" in record:
        return "MatPES"
    return "mlearn" if isinstance(record.get("outputs"), dict) and "forces" in record["outputs"] else None


def _frame(layout: str, record: dict[str, Any], settings: ReadingConfig) -> RawFrame:
    frame = _structure(record["structure"])
    stress_factor = _KBAR_OF_PRESSURE
    if layout == "MPtrj":
        values = {name: record.get(name) for name in _MPTRJ_ENERGIES}
        forces, stress, frame.conventions = record.get("force"), record.get("stress"), _CONVENTIONS
    elif layout == "MatPES":
        values, forces, stress = {"energy": record.get("energy")}, record.get("forces"), record.get("stress")
    else:
        outputs = record["outputs"]
        values = {"energy": outputs.get("energy"), "config_type": record.get("group")}
        forces, stress = outputs["forces"], outputs.get("virial_stress")
        if stress is None and outputs.get("stress") is not None:
            if settings.units.stress and not settings.old_rules:
                stress, stress_factor = outputs["stress"], unit_factor("stress", settings.units.stress)
            else:
                frame.findings.append(_UNSTATED_STRESS)
        if stress is not None and not np.any(stress):
            stress = None
            frame.findings.append(ZERO_STRESS)
        elif stress is not None and np.shape(stress) == (6,):
            stress = np.array(stress)[_FROM_OUTCAR_ORDER]
    frame.values |= {name: value for name, value in values.items() if value is not None}
    if forces is not None:
        frame.arrays["forces"] = np.array(forces, dtype=float)
    if stress is not None:
        frame.values["stress"] = np.array(stress, dtype=float) * stress_factor
    return frame


def _structure(structure: dict[str, Any]) -> RawFrame:
    sites, lattice = structure["sites"], structure.get("lattice")
    if any(len(site["species"]) != 1 or site["species"][0].get("occu", 1) != 1 for site in sites):
        raise FrameError("a site is only partly occupied, or shared between elements. Remove the frame.")
    cell = np.array(lattice["matrix"] if lattice else np.zeros(9), dtype=float).reshape(3, 3)
    if lattice and all("abc" in site for site in sites):  # as pymatgen does; xyz is optional and may be stale
        positions = np.array([site["abc"] for site in sites], dtype=float).reshape(len(sites), 3) @ cell
    else:
        positions = np.array([site["xyz"] for site in sites], dtype=float)
    return RawFrame(
        numbers=from_symbols([site["species"][0]["element"] for site in sites]),
        positions=positions,
        cell=cell,
        pbc=np.array(lattice.get("pbc", [True] * 3) if lattice else [False] * 3, dtype=bool).reshape(3),
        values={} if structure.get("charge") is None else {"total_charge": structure["charge"]},
        standard=True,
    )


def _recognise(head: Head) -> object:
    if not (re.match(r"\s*[\[{]", head.text) and re.search(r'"(structure|outputs|matpes_id|force)"', head.text)):
        return False
    try:  # the first frame's labels may lie beyond the head
        with closing(_records(head.path)) as records:
            return _layout(next(records, None))
    except FrameError:  # a damaged data set is reported, not passed over
        return '"structure"' in head.text and '"sites"' in head.text


FORMAT = FileFormat("MPtrj, MatPES or mlearn JSON", _recognise, read)
