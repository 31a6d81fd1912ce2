"""MPtrj, MatPES and mlearn: JSON records of a pymatgen structure and VASP's labels, with stress in kbar of pressure."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from ase import units

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.config.units import unit_factor
from hvdtrain.data.reading.file_format import FileFormat, Head
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.opening import open_text
from hvdtrain.data.reading.sets.conversions import from_symbols
from hvdtrain.data.reading.stress import ZERO_STRESS
from hvdtrain.data.reading.text.json_stream import JsonStream, expecting_layout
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
    """Yield the frame of each record."""
    for record in _records(path):
        layout = _layout(record)
        if layout is None:
            raise FrameError("this record is no frame of MPtrj, MatPES or mlearn, as the first one is. Remove it.")
        with expecting_layout(layout):
            yield _frame(layout, record, settings)


def _records(path: Path) -> Generator[Any, None, None]:
    """Yield the records of an array, of JSON lines, or of MPtrj's object of materials, each an object of records."""
    with open_text(path) as file:
        stream = JsonStream(file)
        while start := stream.peek():
            if start == "[":
                yield from stream.elements()
            else:
                yield from _records_of_object(stream)


def _records_of_object(stream: JsonStream) -> Iterator[Any]:
    """Yield the records in the object that comes next or, if its first member holds none, the object itself."""
    members = ((key, stream.value()) for key in stream.keys())  # noqa: SIM118
    first_key, first_value = next(members, ("", None))
    if not any(map(_layout, _records_of_member(first_value))):
        yield {first_key: first_value} | dict(members)
        return
    yield from _records_of_member(first_value)
    for _, value in members:
        yield from _records_of_member(value)


def _records_of_member(value: Any) -> list[Any]:
    if isinstance(value, dict) and "structure" not in value:
        return list(value.values())
    return [value]


def _layout(record: Any) -> str | None:
    """Return the name of a record's layout. Only its keys vouch for the unit, the sign and the order of its stress."""
    if not (isinstance(record, dict) and "structure" in record):
        return None
    if _MPTRJ_ENERGIES[0] in record:
        return "MPtrj"
    if "matpes_id" in record:
        return "MatPES"
    return "mlearn" if isinstance(record.get("outputs"), dict) and "forces" in record["outputs"] else None


def _frame(layout: str, record: dict[str, Any], settings: ReadingConfig) -> RawFrame:
    frame = _structure(record["structure"])
    if layout == "mlearn":
        outputs = record["outputs"]
        values = {"energy": outputs.get("energy"), "config_type": record.get("group")}
        forces = outputs["forces"]
        values["stress"] = _mlearn_stress(outputs, settings, frame.findings)
    else:
        if layout == "MPtrj":
            values = {name: record.get(name) for name in _MPTRJ_ENERGIES}
            forces = record.get("force")
            frame.conventions = _CONVENTIONS
        else:
            values = {"energy": record.get("energy")}
            forces = record.get("forces")
        if record.get("stress") is not None:
            values["stress"] = np.array(record["stress"], dtype=float) * _KBAR_OF_PRESSURE
    frame.values |= {name: value for name, value in values.items() if value is not None}
    if forces is not None:
        frame.arrays["forces"] = np.array(forces, dtype=float)
    return frame


def _mlearn_stress(outputs: dict[str, Any], settings: ReadingConfig, findings: list[Finding]) -> np.ndarray | None:
    """Return the stress in eV/Å³, or None. Where one is left out, the reason is added to `findings`."""
    if outputs.get("virial_stress") is not None:
        stress = outputs["virial_stress"]
        factor = _KBAR_OF_PRESSURE
    elif outputs.get("stress") is None:
        return None
    elif settings.units.stress and not settings.old_rules:
        stress = outputs["stress"]
        factor = unit_factor("stress", settings.units.stress)
    else:
        findings.append(_UNSTATED_STRESS)
        return None
    if not np.any(stress):
        findings.append(ZERO_STRESS)
        return None
    if np.shape(stress) == (6,):
        stress = np.array(stress)[_FROM_OUTCAR_ORDER]
    return np.array(stress, dtype=float) * factor


def _structure(structure: dict[str, Any]) -> RawFrame:
    """Return a frame without labels for pymatgen's Structure or Molecule."""
    sites = structure["sites"]
    lattice = structure.get("lattice")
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
