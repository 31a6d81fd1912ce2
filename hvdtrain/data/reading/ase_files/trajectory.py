"""ASE's trajectories, in which the user chose the keys and the units."""

import re
from collections.abc import Iterator
from pathlib import Path

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.ase_files.atoms import explained, from_atoms, images
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.opening import require_uncompressed
from hvdtrain.data.reading.sets.conversions import about_calculator


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of a .traj file, with their calculators' results."""
    require_uncompressed(path, "traj")
    with explained("traj"):
        for atoms in images(path, "traj"):
            frame = from_atoms(atoms, standard=False)
            frame.findings += about_calculator(getattr(atoms.calc, "name", ""))
            yield frame


FORMAT = FileFormat(
    "ASE's trajectory",
    lambda head: re.match(rb"(- of Ulm|AFFormat)ASE-Trajectory", head.content),
    read,
    order=-1,  # a binary file may hold any text
    file_names=r"\.traj$",
    packages=("ase",),
)
