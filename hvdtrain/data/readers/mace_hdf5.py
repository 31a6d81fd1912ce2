"""The HDF5 files that MACE's preprocessing writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.data.readers.arrays import whole_numbers
from hvdtrain.data.readers.file_format import FileFormat
from hvdtrain.data.readers.opening import require_uncompressed
from hvdtrain.runtime.text import USER_TEXT
from hvdtrain.targets import TARGETS, is_per_atom_key

_LABELS = (*(target.name for target in TARGETS), "virials")


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    require_uncompressed(path, "HDF5")
    try:
        import h5py
    except ImportError:
        raise FrameError("reading HDF5 needs h5py, the extra `hdf5`. Run `pip install h5py`.") from None
    with h5py.File(path, "r", locking=False) as file:
        try:
            for batch in _numbered(file, "config_batch_"):
                for group in _numbered(batch, "config_"):
                    yield _frame(group)
        except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise FrameError(f"it is not in MACE's HDF5 layout ({error}). Convert it to extended XYZ.") from None


def _numbered(group: Any, prefix: str) -> Iterator[Any]:
    """In numeric order; HDF5's own puts 10 before 2."""
    return (group[name] for name in sorted(group, key=lambda name: int(name.removeprefix(prefix))))


def _frame(group: Any) -> RawFrame:
    # Early MACE releases keep labels and their weights directly in the frame's group.
    labels, weights = group.get("properties", group), group.get("property_weights")
    values = {name: _value(group, name) for name in ("weight", "config_type")}
    for name in _LABELS:
        weight = _value(group, f"{name}_weight") if weights is None else _value(weights, name)
        values |= {name: _value(labels, name), f"config_{name}_weight": weight}
    values = {name: value for name, value in values.items() if value is not None}
    arrays = {name: values.pop(name) for name in list(values) if is_per_atom_key(name)}
    cell, pbc = _value(group, "cell"), _value(group, "pbc")
    return RawFrame(
        numbers=whole_numbers("atomic_numbers", group["atomic_numbers"][()]),
        positions=np.asarray(group["positions"][()], dtype=float),
        cell=np.zeros((3, 3)) if cell is None else np.asarray(cell, dtype=float),
        pbc=np.zeros(3, bool) if pbc is None else np.asarray(pbc, dtype=bool).reshape(3),
        values=values,
        arrays=arrays,
        standard=True,
    )


def _value(group: Any, name: str) -> Any:
    value = group[name][()] if name in group else None
    if isinstance(value, bytes):
        return None if value == b"None" else value.decode(USER_TEXT)
    return value


FORMAT = FileFormat(
    "HDF5",
    lambda head: head.content.startswith(b"\x89HDF\r\n\x1a\n"),
    read,
    file_names=r"\.(h5|hdf5)$",
    distinctive=False,
    packages=("h5py",),
)
