"""Files that hold structures without labels, as ASE reads them. Any other format without a reader is refused here."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import opening, unread_formats
from hvdtrain.data.reading.ase_files.atoms import explained
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import decoded

# By ASE's names. These state their elements, and their unit of length is fixed or stated.
STRUCTURE_FORMATS = {
    "abinit-in", "aims", "castep-cell", "cfg", "cif", "cjson", "cp2k-restart", "crystal", "cube", "dftb", "dlp4",
    "dlp-history", "dmol-arc", "dmol-car", "elk", "eon", "espresso-in", "gaussian-in", "gen", "gpumd", "gromacs",
    "gromos", "jsv", "lammps-data", "magres", "mol", "mustem", "nwchem-in", "onetep-in", "proteindatabank", "res",
    "rmc6f", "sdf", "siesta-xv", "struct", "struct_out", "turbomole", "v-sim", "vasp", "vasp-xdatcar", "xsd", "xsf",
    "xtd",
}  # fmt: skip
_LAMMPS_DATA = re.compile(r"^[ \t]*\d+[ \t]+atom types\b", re.MULTILINE)
# Atom names that begin with two capitals: in a PDB file's lines that have no element, and in any line of GROMACS's.
_ATOM_NAMES = {
    "proteindatabank": re.compile(r"^(?:ATOM  |HETATM).{6} ([A-Z]{2}).{0,61} *$", re.MULTILINE),
    "gromacs": re.compile(r"^[ \d]{4}\d.{5} {0,3}([A-Z]{2})", re.MULTILINE),
}
_MASS_TOLERANCE = 0.1


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the structures in a file of one of STRUCTURE_FORMATS, or refuse the file."""
    name = _format_name(path)
    with opening.open_text(path) as file:
        text = file.read()
    _require_plain_atom_names(name, text)
    structures = _structures(path, text, name, settings)
    if not structures or not all(len(atoms) for atoms in structures):
        raise unread_formats.unknown()
    for atoms in structures:
        if {"energy", "free_energy", "forces", "stress"} & _results(atoms):
            raise unread_formats.unchecked_labels(name)
        _require_full_occupancy(atoms)
        if name == "lammps-data" and not settings.type_map:
            _require_masses_of_elements(atoms)
        if name == "proteindatabank" and np.allclose(atoms.cell.array, np.eye(3)):  # the format's mark for no cell
            atoms.cell = np.zeros((3, 3))
            atoms.pbc = False
        yield RawFrame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, standard=True)


def _format_name(path: Path) -> str:
    """Return ASE's name for a file's format, by its name and its start, if it is one of STRUCTURE_FORMATS."""
    from ase.io import formats

    content = opening.head(path)
    text = decoded(content).replace("\r\n", "\n")
    unread_formats.refuse_by_content(content, text)
    if _LAMMPS_DATA.search(text):
        return "lammps-data"
    file_name = re.sub(r"\.(gz|bz2|xz)$", "", path.name)
    ending = Path(file_name).suffix.lower().removeprefix(".")
    io_formats = formats.ioformats.values()
    candidates = [io_format.name for io_format in io_formats if io_format.match_name(file_name)]
    start = text.encode()
    candidates += [io_format.name for io_format in io_formats if io_format.magic and io_format.match_magic(start)]
    if ending in formats.extension2format:
        candidates.append(formats.extension2format[ending].name)
    for name in [*candidates, ending]:
        if name in STRUCTURE_FORMATS:
            return name
    raise unread_formats.unknown()


def _structures(path: Path, text: str, name: str, settings: ReadingConfig) -> list[Atoms]:
    from ase.io import iread

    options: dict[str, Any] = {}
    if name == "lammps-data" and settings.type_map:
        options["Z_of_type"] = {number: atomic_numbers[symbol] for number, symbol in enumerate(settings.type_map, 1)}
    elif name == "castep-cell":
        options["calculator_args"] = {"keyword_tolerance": 3}  # or ASE would try to run CASTEP
    with _as_utf8(path, text, name) as source, explained(name), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with redirect_stdout(io.StringIO()):
            return list(iread(source, ":", name, parallel=False, do_not_split_by_at_sign=True, **options))


@contextmanager
def _as_utf8(path: Path, text: str, name: str) -> Iterator[Any]:
    """Yield what to give ASE in place of the path, since it reads neither a byte order mark nor UTF-16."""
    from ase.io.formats import ioformats

    if ioformats[name].acceptsfd:
        stream: Any = io.BytesIO(text.encode()) if ioformats[name].isbinary else io.StringIO(text)
        stream.name = str(path.absolute())  # a POSCAR of VASP 4 takes its elements from the POTCAR beside it
        yield stream
    else:
        with TemporaryDirectory() as folder:
            copy = Path(folder, "structure")
            copy.write_text(text, "utf-8")
            yield str(copy)


def _results(atoms: Atoms) -> set[str]:
    results = getattr(atoms.calc, "results", {})
    return {name for name, value in results.items() if value is not None}


def _require_plain_atom_names(name: str, text: str) -> None:
    """Refuse a file without elements in which an atom's name, such as CA, could stand for two."""
    if name not in _ATOM_NAMES:
        return
    for letters in _ATOM_NAMES[name].findall(text):
        if letters.capitalize() in atomic_numbers and letters[0] in atomic_numbers:
            raise FrameError(
                f"it gives no elements, and an atom whose name begins with {letters} could be {letters[0]} or "
                f"{letters.capitalize()}. Write it as extended XYZ, or as a PDB file with its column of elements."
            )


def _require_full_occupancy(atoms: Atoms) -> None:
    shares = list(atoms.arrays.get("occupancy", ()))
    for site in atoms.info.get("occupancy", {}).values():
        shares.extend(site.values())
    if any(isinstance(share, float) and 0 < share < 0.99 for share in shares):
        raise FrameError("some of its sites are only partly occupied. Build an ordered structure from it.")


def _require_masses_of_elements(atoms: Atoms) -> None:
    if not atoms.has("masses") or np.abs(atoms.get_masses() - atomic_masses[atoms.numbers]).max() > _MASS_TOLERANCE:
        raise FrameError(
            "its atom types are numbers, and no masses tell their elements. List the elements in the order of the "
            "types, as in `data.type_map: [Mg, O]`."
        )
