"""DeePMD-kit's system folders: `set.*/*.npy`, or `*.raw` text."""

from collections.abc import Container, Iterator
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.sets.npy import StoredArray, whole_numbers
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import USER_TEXT

TABLES = ("coord", "box", "energy", "force", "virial", "real_atom_types")
_PADDING = -1  # the type of the atoms that fill up a mixed-type frame


def is_system(folder: Path) -> bool:
    return (folder / "type.raw").is_file()


def members(folder: Path) -> list[Path]:
    """The files that decide what is read."""
    named = [folder / name for name in ("type.raw", "type_map.raw", "nopbc")]
    tables = [path for group in _table_groups(folder) for path in group.values()]
    return [path for path in named if path.is_file()] + tables


def read(folder: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    type_map = folder / "type_map.raw"
    elements = elements_of(type_map.read_text(USER_TEXT).split() if type_map.is_file() else [], settings.type_map)
    types = _text_row("type.raw", (folder / "type.raw").read_text(USER_TEXT))
    periodic = not (folder / "nopbc").exists()
    for group in _table_groups(folder):
        require_structure(group, periodic)
        with ExitStack() as stack:
            for rows in zip_longest(*(_rows(path, stack) for path in group.values())):
                if short := [path.name for path, row in zip(group.values(), rows, strict=True) if row is None]:
                    raise FrameError(f"{short[0]} has fewer frames than the other tables. Write the system again.")
                yield frame(dict(zip(group, rows, strict=True)), types, elements, periodic)


def _table_groups(folder: Path) -> list[dict[str, Path]]:
    """DeePMD's own converter leaves the text beside the sets made from it, so the sets come first."""
    places = [(path, "npy") for path in sorted(folder.glob("set.*")) if path.is_dir()] or [(folder, "raw")]
    return [
        {name: path for name in TABLES if (path := place / f"{name}.{ending}").is_file()} for place, ending in places
    ]


def require_structure(tables: Container[str], periodic: bool) -> None:
    if missing := [name for name in ("coord", "box")[: 1 + periodic] if name not in tables]:
        raise FrameError(f"the table {missing[0]} is missing. A system without a box needs an empty file, nopbc.")


def elements_of(names: list[str], type_map: list[str] | None) -> np.ndarray:
    """By type. `names` are those in type_map.raw."""
    if not names or not all(map(atomic_numbers.get, names)):
        if type_map is None:
            problem = f"names no elements ({' '.join(names)[:80]})" if names else "is missing"
            raise FrameError(f"type_map.raw {problem}. List the types' elements, as in `data.type_map: [O, H]`.")
        names = type_map
    return np.array([atomic_numbers[name] for name in names])


def _rows(path: Path, stack: ExitStack) -> Iterator[np.ndarray]:
    if path.suffix == ".raw":
        lines = stack.enter_context(path.open(encoding=USER_TEXT))
        return (_text_row(path.name, line) for line in lines if line.strip())
    array = StoredArray(f"{path.parent.name}/{path.name}", stack.enter_context(path.open("rb")))
    if not array.is_numeric:
        raise FrameError(f"{array.name} is not numeric. Write the system again.")
    return array.rows() if array.shape else iter([array.whole()])


def _text_row(name: str, line: str) -> np.ndarray:
    try:
        return np.array(line.split(), dtype=float)
    except ValueError as error:
        raise FrameError(f"{name} is not numeric ({error}). Correct it.") from None


def frame(row: dict[str, np.ndarray], types: np.ndarray, elements: np.ndarray, periodic: bool) -> RawFrame:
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
