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
from hvdtrain.data.reading.labels import CONVENTIONAL_KEYS
from hvdtrain.data.reading.sets.conversions import about_calculator
from hvdtrain.runtime.errors import FrameError

_MAGICS = {"db": rb"SQLite format 3\x00", "aselmdb": rb"(?s).{16}\xde\xc0\xef\xbe"}
_JSON_ROWS = re.compile(r'\s*\{\s*"(\d+|ids|nextid|metadata)"\s*:')


def _kind(content: bytes) -> str | None:
    return next((name for name, magic in _MAGICS.items() if re.match(magic, content)), None)


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    kind = _kind(opening.head(path)) or "json"
    if kind != "json":
        opening.require_uncompressed(path, kind)
    if kind == "aselmdb" and not find_spec("ase_db_backends"):
        raise FrameError("reading .aselmdb needs the extra `aselmdb`. Run `pip install ase-db-backends`.")
    with explained(kind):
        database = _connect(path, kind)
        try:
            units = _stated_units(database.metadata, settings)
            for row in database.select():
                atoms = row.toatoms()
                atoms.info = {**units, **row.data, **row.key_value_pairs}
                frame = from_atoms(atoms, standard=False)
                frame.findings += about_calculator(row.get("calculator", ""))
                yield frame
        finally:
            getattr(database, "close", lambda: None)()


def _connect(path: Path, kind: str) -> Any:
    import ase.db

    source: Any = str(path.absolute())
    if kind == "json":
        with opening.open_text(path) as file:
            start = file.read(opening.HEAD_BYTES)
            if not (_JSON_ROWS.match(start) or re.search(r'"(ids|1)"\s*:', start)):
                raise FrameError(
                    "it is JSON in none of the layouts of ASE, MPtrj, MatPES, mlearn and FitSNAP, so its keys and "
                    "units are unknown. Write its frames as extended XYZ."
                )
            source = io.StringIO(start + file.read())
    options: dict[str, Any] = {"readonly": True} if kind == "aselmdb" else {}
    # serial: with mpi4py imported, ASE would otherwise read on one rank and broadcast.
    return ase.db.connect(source, type=kind, serial=True, use_lock_file=False, **options)


def _stated_units(metadata: Any, settings: ReadingConfig) -> dict[str, str]:
    """SchNetPack's, of the properties that become labels. It takes the number 1 for no unit."""
    metadata = metadata if isinstance(metadata, dict) else {}
    by_key = {str(key).lower(): unit for key, unit in (metadata.get("_property_unit_dict") or {}).items()}
    units = {"length": metadata.get("_distance_unit")}
    for label in ("energy", "forces", "stress", "virial"):
        chosen = getattr(settings.keys, label)
        names = (chosen.lower(),) if chosen else CONVENTIONAL_KEYS[label]
        units[label] = next((by_key[name] for name in names if name in by_key), None)
    return {
        f"{quantity}_unit": re.sub(r"/(\w+)/\1/\1$", r"/\1^3", str(unit))
        for quantity, unit in units.items()
        if unit not in (None, "", 1, "1")
    }


def _recognise(head: Head) -> object:
    """Any other JSON that is named so is taken too, to be told which layouts are known."""
    named = re.search(r"\.jsonl?(\.(gz|bz2|xz))?$", head.path.name.lower())
    return _kind(head.content) or (named and re.match(r"\s*[\[{]", head.text))


def _fairchem_index(path: Path) -> list[Path]:
    """It holds only the number of atoms in each frame of the databases beside it."""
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
