"""ASE's databases, in which the user chose the keys and the units. SchNetPack's and fairchem's are among them."""

import io
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import opening
from hvdtrain.data.reading.ase_files.atoms import explained, from_atoms
from hvdtrain.data.reading.file_format import FileFormat, Head
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.keys import CONVENTIONAL_KEYS
from hvdtrain.data.reading.sets.conversions import about_calculator
from hvdtrain.runtime.errors import FrameError

_MAGICS = {"db": rb"SQLite format 3\x00", "aselmdb": rb"(?s).{16}\xde\xc0\xef\xbe"}
_JSON_ROWS = re.compile(r'\s*\{\s*"(\d+|ids|nextid|metadata)"\s*:')


def _binary_type(content: bytes) -> str | None:
    """Return ASE's name for the type of binary database that starts with these bytes, if any."""
    for name, magic in _MAGICS.items():
        if re.match(magic, content):
            return name
    return None


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frame of each row, with the units that the database states."""
    database_type = _binary_type(opening.head(path)) or "json"
    if database_type != "json":
        opening.require_uncompressed(path, database_type)
    if database_type == "aselmdb" and not find_spec("ase_db_backends"):
        raise FrameError("reading .aselmdb needs the extra `aselmdb`. Run `pip install ase-db-backends`.")
    with explained(database_type):
        database = _connect(path, database_type)
        try:
            units = _stated_units(database.metadata, settings)
            for row in database.select():
                atoms = row.toatoms()
                atoms.info = {**units, **row.data, **row.key_value_pairs}
                frame = from_atoms(atoms, standard=False)
                frame.findings += about_calculator(row.get("calculator", ""))
                yield frame
        finally:
            if hasattr(database, "close"):
                database.close()


def _connect(path: Path, database_type: str) -> Any:
    import ase.db

    source: Any = str(path.absolute())
    if database_type == "json":
        with opening.open_text(path) as file:
            start = file.read(opening.HEAD_BYTES)
            if not (_JSON_ROWS.match(start) or re.search(r'"(ids|1)"\s*:', start)):
                raise FrameError(
                    "it is JSON in none of the layouts of ASE, MPtrj, MatPES, mlearn and FitSNAP, so its keys and "
                    "units are unknown. Write its frames as extended XYZ."
                )
            source = io.StringIO(start + file.read())
    options: dict[str, Any] = {"readonly": True} if database_type == "aselmdb" else {}
    # serial: with mpi4py imported, ASE would otherwise read on one rank and broadcast.
    return ase.db.connect(source, type=database_type, serial=True, use_lock_file=False, **options)


def _stated_units(metadata: Any, settings: ReadingConfig) -> dict[str, str]:
    """Return the units in SchNetPack's metadata of the properties that become labels, under a RawFrame's keys."""
    if not isinstance(metadata, dict):
        return {}
    property_units = metadata.get("_property_unit_dict") or {}
    by_key = {str(key).lower(): unit for key, unit in property_units.items()}
    units = {"length": metadata.get("_distance_unit")}
    for label in ("energy", "forces", "stress", "virial"):
        configured_key = getattr(settings.keys, label)
        accepted = (configured_key.lower(),) if configured_key else CONVENTIONAL_KEYS[label]
        keys = [key for key in accepted if key in by_key]
        if keys:
            units[label] = by_key[keys[0]]
    # SchNetPack takes the number 1 for no unit, and writes a volume as /Ang/Ang/Ang.
    return {
        f"{quantity}_unit": re.sub(r"/(\w+)/\1/\1$", r"/\1^3", str(unit))
        for quantity, unit in units.items()
        if unit not in (None, "", 1, "1")
    }


def _recognise(head: Head) -> object:
    """Return whether a file is a database. Any file named as JSON counts, to be told which layouts are known."""
    named = re.search(r"\.jsonl?(\.(gz|bz2|xz))?$", head.path.name.lower())
    return _binary_type(head.content) or (named and re.match(r"\s*[\[{]", head.text))


def _fairchem_index(path: Path) -> list[Path]:
    """Return fairchem's index beside a database, which holds only the number of atoms in each frame."""
    return [path.with_name("metadata.npz")] if path.suffix.lower() in (".aselmdb", ".db") else []


FORMAT = FileFormat(
    "ASE's databases",
    _recognise,
    read,
    order=5,
    file_names=r"\.(db|aselmdb)$",
    distinctive=False,
    supersedes=_fairchem_index,
    packages=("ase", "ase-db-backends"),
)
