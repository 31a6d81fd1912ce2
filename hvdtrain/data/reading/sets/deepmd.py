"""DeePMD-kit's system folders: `set.*/*.npy`, or `*.raw` text."""

from collections.abc import Container, Iterator
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import opening
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.sets.npy import StoredArray, whole_numbers
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import read_text

TABLES = ("coord", "box", "energy", "force", "virial", "real_atom_types")
_PADDING = -1  # the type of the atoms that fill up a mixed-type frame


def is_system(folder: Path) -> bool:
    return (folder / "type.raw").is_file()


def members(folder: Path) -> list[Path]:
    """Return the files of a system that decide what is read."""
    candidates = [folder / name for name in ("type.raw", "type_map.raw", "nopbc")]
    files = [path for path in candidates if path.is_file()]
    for group in _table_groups(folder):
        files += group.values()
    return files


def read(folder: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of a system's folder."""
    type_map = folder / "type_map.raw"
    names = read_text(type_map).split() if type_map.is_file() else []
    elements = elements_of(names, settings.type_map)
    types = _text_row("type.raw", read_text(folder / "type.raw"))
    periodic = not (folder / "nopbc").exists()
    for group in _table_groups(folder):
        require_structure(group, periodic)
        for row in _rows_together(group):
            yield frame(row, types, elements, periodic)


def _tables_in(folder: Path, ending: str) -> dict[str, Path]:
    paths = {table: folder / f"{table}.{ending}" for table in TABLES}
    return {table: path for table, path in paths.items() if path.is_file()}


def _rows_together(group: dict[str, Path]) -> Iterator[dict[str, np.ndarray]]:
    """Yield each frame's row of every table of a set."""
    with ExitStack() as stack:
        streams = [_rows(path, stack) for path in group.values()]
        for rows in zip_longest(*streams):
            ended = [path.name for path, row in zip(group.values(), rows, strict=True) if row is None]
            if ended:
                raise FrameError(f"{ended[0]} has fewer frames than the other tables. Write the system again.")
            yield dict(zip(group, rows, strict=True))


def _table_groups(folder: Path) -> list[dict[str, Path]]:
    """Return the files of each set, by table. DeePMD's converter leaves the text beside the sets, so the sets win."""
    sets = [path for path in sorted(folder.glob("set.*")) if path.is_dir()]
    if sets:
        return [_tables_in(path, "npy") for path in sets]
    return [_tables_in(folder, "raw")]


def require_structure(tables: Container[str], periodic: bool) -> None:
    """Refuse a set that lacks the positions or, if it is periodic, the cells."""
    needed = ("coord", "box") if periodic else ("coord",)
    missing = [table for table in needed if table not in tables]
    if missing:
        raise FrameError(f"the table {missing[0]} is missing. A system without a box needs an empty file, nopbc.")


def elements_of(names: list[str], type_map: list[str] | None) -> np.ndarray:
    """Return the atomic number of each type, from the `names` in type_map.raw or else from the config's map."""
    if not names or not all(map(atomic_numbers.get, names)):
        if type_map is None:
            problem = f"names no elements ({' '.join(names)[:80]})" if names else "is missing"
            raise FrameError(f"type_map.raw {problem}. List the types' elements, as in `data.type_map: [O, H]`.")
        names = type_map
    return np.array([atomic_numbers[name] for name in names])


def _rows(path: Path, stack: ExitStack) -> Iterator[np.ndarray]:
    """Return the rows of a table, whose file stays open as long as `stack`."""
    if path.suffix == ".raw":
        lines = stack.enter_context(opening.open_text(path))
        return (_text_row(path.name, line) for line in lines if line.strip())
    array = StoredArray(f"{path.parent.name}/{path.name}", stack.enter_context(path.open("rb")))
    if not array.is_numeric:
        raise FrameError(f"{array.name} is not numeric. Write the system again.")
    return array.rows() if array.shape else iter([array.read_all()])


def _text_row(name: str, line: str) -> np.ndarray:
    try:
        return np.array(line.split(), dtype=float)
    except ValueError as error:
        raise FrameError(f"{name} is not numeric ({error}). Correct it.") from None


def frame(row: dict[str, np.ndarray], types: np.ndarray, elements: np.ndarray, periodic: bool) -> RawFrame:
    """Return the frame for one row of each table. `elements` has the atomic number of each type."""
    types = whole_numbers("type.raw", row.get("real_atom_types", types))
    real = types != _PADDING
    if not ((types[real] >= 0) & (types[real] < len(elements))).all():
        raise FrameError(
            f"its types go from {types.min()} to {types.max()}, but the type map covers 0 to {len(elements) - 1}. "
            "Complete type_map.raw or data.type_map."
        )
    sizes = {"coord": 3 * len(types), "force": 3 * len(types), "box": 9}
    for name in sizes.keys() & row.keys():
        if row[name].size != sizes[name]:
            raise FrameError(f"{name} has {row[name].size} numbers, not {sizes[name]}. Check it against type.raw.")
    return RawFrame(
        numbers=elements[types[real]],
        positions=row["coord"].reshape(-1, 3)[real],
        cell=row["box"].reshape(3, 3) if periodic else np.zeros((3, 3)),
        pbc=np.full(3, periodic),
        values={name: row[name] for name in ("energy", "virial") if name in row},
        arrays={"force": row["force"].reshape(-1, 3)[real]} if "force" in row else {},
        standard=True,
        unconverted=True,
    )


FORMAT = FileFormat("a DeePMD folder", lambda head: False, read)
