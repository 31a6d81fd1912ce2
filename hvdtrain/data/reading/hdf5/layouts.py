"""HDF5 files, told apart by their layout."""

from collections.abc import Iterator
from pathlib import Path

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.hdf5 import ani, deepmd, mace, spice
from hvdtrain.data.reading.hdf5.tree import Group
from hvdtrain.data.reading.opening import require_uncompressed
from hvdtrain.runtime.errors import FrameError

# By a member that marks the layout's groups.
_LAYOUTS = {
    deepmd.MARK: ("DeePMD", deepmd.frames),
    spice.MARK: ("SPICE", spice.frames),
    ani.MARK: ("ANI", ani.frames),
}


def read(path: Path, settings: ReadingConfig) -> Iterator[RawFrame]:
    """Yield the frames of an HDF5 file in one of the known layouts."""
    require_uncompressed(path, "HDF5")
    try:
        import h5py
    except ImportError:
        raise FrameError("reading HDF5 needs h5py, the extra `hdf5`. Run `pip install h5py`.") from None
    with h5py.File(path, "r", locking=False) as file:
        root = Group(file)
        layout = "MACE"
        frames = mace.frames
        try:
            if not all(name.startswith(mace.BATCH) for name in root):
                layout, frames = _LAYOUTS[_first_mark(root)]
            yield from frames(root, settings)
        except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise FrameError(
                f"it is not in {layout}'s HDF5 layout ({error!s:.200}). Convert it to extended XYZ."
            ) from None


def _first_mark(root: Group) -> str:
    """Return the mark of the first group that has one, or refuse a file without any."""
    group = next(root.holding(*_LAYOUTS), None)
    if group is None:
        raise FrameError(
            f"it is in none of the HDF5 layouts of MACE, DeePMD, SPICE and ANI: it holds "
            f"{', '.join(root):.100}. Convert it to extended XYZ."
        )
    marks = [mark for mark in _LAYOUTS if mark in group]
    return marks[0]


FORMAT = FileFormat(
    "HDF5",
    lambda head: head.content.startswith(b"\x89HDF\r\n\x1a\n"),
    read,
    order=-1,  # a binary file may hold any text
    file_names=r"\.(h5|hdf5)$",
    distinctive=False,
    packages=("h5py",),
)
