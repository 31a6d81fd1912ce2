"""The list of formats, and the choice of a file's reader. Each yields RawFrames and raises FrameError."""

import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import opening
from hvdtrain.data.reading.ase_files import databases as ase_databases
from hvdtrain.data.reading.ase_files import structures
from hvdtrain.data.reading.ase_files import trajectory as ase_trajectory
from hvdtrain.data.reading.codes import aims, castep, espresso, orca
from hvdtrain.data.reading.codes.abinit import output as abinit_output
from hvdtrain.data.reading.codes.cp2k import output as cp2k_output
from hvdtrain.data.reading.codes.cp2k import trajectory as cp2k_trajectory
from hvdtrain.data.reading.codes.gaussian import log as gaussian_log
from hvdtrain.data.reading.codes.vasp import ml_ab, outcar, vasprun
from hvdtrain.data.reading.file_format import FileFormat, Head
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5 import layouts as hdf5_layouts
from hvdtrain.data.reading.sets import deepmd, fitsnap, lammps_dump, mtp, n2p2, npz, pymatgen_json
from hvdtrain.data.reading.xyz import extxyz
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import decoded

_READERS = (
    abinit_output,
    aims,
    ase_databases,
    ase_trajectory,
    castep,
    cp2k_output,
    cp2k_trajectory,
    deepmd,
    espresso,
    extxyz,
    fitsnap,
    gaussian_log,
    hdf5_layouts,
    lammps_dump,
    mtp,
    n2p2,
    npz,
    orca,
    outcar,
    pymatgen_json,
    ml_ab,
    vasprun,
)
FORMATS: list[FileFormat] = sorted((reader.FORMAT for reader in _READERS), key=attrgetter("order"))
# By the bytes that such files start with, why they are refused.
_REFUSED = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PickleTrajectory"): (
        "it is a pickle, which could run code and is never loaded. Write its frames as extended XYZ."
    ),
    (b"\x28\xb5\x2f\xfd",): "it is compressed with zstd. Unpack it, or compress it with gzip, bzip2 or xz.",
    (b"version https://git-lfs",): "it is only a Git LFS pointer. Fetch the data with `git lfs pull`.",
}
_EMPTY = FileFormat("an empty file", lambda head: False, lambda path, settings: iter(()), distinctive=False)


def format_by_content(path: Path) -> FileFormat | None:
    """Return the format that a file's start shows, if it has a reader. Some known formats are refused here."""
    if path.is_dir():
        return deepmd.FORMAT
    content = opening.head(path)
    for magics, problem in _REFUSED.items():
        if content.startswith(magics):
            raise FrameError(problem)
    head = Head(path, content, decoded(content))
    if not head.text.strip() and len(content) < opening.HEAD_BYTES:
        return _EMPTY
    for file_format in FORMATS:
        if file_format.recognise(head):
            return file_format
    return None


def format_if_readable(path: Path) -> FileFormat | None:
    """Return a file's format, or None if anything is wrong with it. Reading the file will say what."""
    try:
        return format_by_content(path)
    except (FrameError, *opening.READ_ERRORS):
        return None


def format_by_name(path: Path) -> FileFormat | None:
    """Return the format that a file's name stands for, if any."""
    name = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())
    for file_format in FORMATS:
        if file_format.file_names and re.search(file_format.file_names, name):
            return file_format
    return None


def can_split(path: Path) -> bool:
    """Return whether a file can be read in pieces, by giving `read` a span."""
    return format_if_readable(path) is extxyz.FORMAT and not opening.is_compressed(path)


def read(path: Path, settings: ReadingConfig, span: tuple[int, int] | None = None) -> Iterator[RawFrame]:
    """Yield the frames of a file or of a DeePMD folder. With `span`, those that start within these bytes."""
    try:
        if span is not None:
            yield from extxyz.read(path, span)
            return
        file_format = format_by_content(path)
        if file_format:
            yield from file_format.read(path, settings)
        elif format_by_name(path) is extxyz.FORMAT:  # whose reader says best what is wrong
            yield from extxyz.read(path)
        else:
            yield from structures.read(path, settings)
    except opening.READ_ERRORS as error:
        raise FrameError(f"the file is damaged, cut short or unreadable ({error}). Copy it again.") from None
