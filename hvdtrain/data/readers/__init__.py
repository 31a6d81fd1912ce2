"""One small reader per format. Each yields RawFrames and raises FrameError; `labels` does the rest."""

from collections.abc import Iterator
from pathlib import Path

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.data.readers import ase_formats, deepmd, extxyz, mace_hdf5, npz
from hvdtrain.data.readers.detection import READ_ERRORS, detect_format


def read(path: Path, settings: ReadingConfig, span: tuple[int, int] | None = None) -> Iterator[RawFrame]:
    """The frames of a file or of a DeePMD folder. With `span`, those that start within these bytes."""
    try:
        match name := detect_format(path):
            case "empty":
                return
            case "extxyz":
                yield from extxyz.read(path, span)
            case "deepmd":
                yield from deepmd.read(path, settings.type_map)
            case "npz":
                yield from npz.read(path)
            case "hdf5":
                yield from mace_hdf5.read(path)
            case _:
                yield from ase_formats.read(path, name)
    except READ_ERRORS as error:
        raise FrameError(f"the file is damaged, cut short or unreadable ({error}). Copy it again.") from None
