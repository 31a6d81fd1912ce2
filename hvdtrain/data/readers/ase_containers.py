"""ASE's trajectories and databases, in which the user chose the keys and the units."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ase import Atoms

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.data.readers import opening
from hvdtrain.data.readers.ase_others import explained, from_atoms
from hvdtrain.data.readers.file_format import FileFormat

_MAGICS = {
    "db": rb"SQLite format 3\x00",
    "traj": rb"(- of Ulm|AFFormat)ASE-Trajectory",
    "aselmdb": rb"(?s).{16}\xde\xc0\xef\xbe",
}


def _kind(content: bytes) -> str | None:
    return next((name for name, magic in _MAGICS.items() if re.match(magic, content)), None)


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    kind = _kind(opening.head(path)) or "json"
    opening.require_uncompressed(path, kind)
    if kind == "aselmdb" and not find_spec("ase_db_backends"):
        raise FrameError("reading .aselmdb needs the extra `aselmdb`. Run `pip install ase-db-backends`.")
    with explained(kind):
        yield from (from_atoms(atoms, standard=False) for atoms in _images(str(path.absolute()), kind))


def _images(name: str, kind: str) -> Iterator[Atoms]:
    import ase.db
    import ase.io

    # serial and parallel=False: with mpi4py imported, ASE would otherwise read on one rank and broadcast.
    if kind == "traj":
        yield from ase.io.iread(name, ":", kind, parallel=False, do_not_split_by_at_sign=True)
        return
    options: dict[str, Any] = {"readonly": True} if kind == "aselmdb" else {}
    database = ase.db.connect(name, type=kind, serial=True, use_lock_file=False, **options)
    try:
        for row in database.select():
            atoms = row.toatoms()
            atoms.info = {**row.data, **row.key_value_pairs}
            yield atoms
    finally:
        getattr(database, "close", lambda: None)()


FORMAT = FileFormat(
    "ASE's containers",
    lambda head: _kind(head.content) or (head.path.suffix == ".json" and '"numbers"' in head.text),
    read,
    order=5,
    file_names=r"\.(traj|db|aselmdb)$",
    distinctive=False,
    packages=("ase", "ase-db-backends"),
)
