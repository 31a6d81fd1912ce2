"""The data below a folder."""

import re
from pathlib import Path

from hvdtrain.data.frames import FrameError
from hvdtrain.data.readers.detection import READ_ERRORS, format_by_content, is_deepmd_system, is_named_xyz

_DATA_NAME = re.compile(r"(\.(traj|db|aselmdb|npz|h5|hdf5|pwo)|^outcar|^vasprun\.xml)(\.(gz|bz2|xz))?$")


def search_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """What to read, in a fixed order, and the files that were passed over."""
    taken: list[Path] = []
    skipped: list[Path] = []
    visited = set()

    def visit(here: Path) -> None:
        if here.resolve() in visited:  # links can form a loop
            return
        visited.add(here.resolve())
        if is_deepmd_system(here):
            taken.append(here)
            return
        entries = sorted(entry for entry in here.iterdir() if not entry.name.startswith("."))
        formats = {entry: _format(entry) for entry in entries if entry.is_file()}
        # A VASP run leaves both files, with the same frames.
        repeats = "vasp-out" if {"vasp-xml", "vasp-out"} <= set(formats.values()) else None
        for entry in entries:
            if entry.is_dir():
                visit(entry)
            elif formats.get(entry) and not (formats[entry] == repeats and entry.name.split(".")[0] == "OUTCAR"):
                taken.append(entry)
            else:
                skipped.append(entry)

    visit(folder)
    return taken, skipped


def _format(path: Path) -> str | None:
    """A file that is named like data is always taken, so that damage is reported and not passed over."""
    named = "named" if is_named_xyz(path) or _DATA_NAME.search(path.name.lower()) else None
    try:
        name = format_by_content(path)
    except (FrameError, *READ_ERRORS):
        return named
    if named:
        return name or named
    # Other files also start with a lone number, or are archives or databases.
    return name if name in ("vasp-out", "vasp-xml", "espresso-out", "traj") else None
