"""Files that hold some of the same frames, as a VASP run's OUTCAR and ML_ABN do. Each frame is used once."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.runtime.errors import FrameError


def overlapping(path: Path, listed: Mapping[Path, object]) -> list[Path]:
    """Return the files whose frames come before this file's, of those `listed` by their resolved paths."""
    file_format = formats.format_if_readable(path)
    if file_format is None:
        return []
    try:
        return [other for other in file_format.overlapping(path) if other.resolve() in listed]
    except OSError:  # a folder may let a file be read, but not be listed
        return []


def marked(path: Path, frames: Iterator[RawFrame], others: Sequence[Path]) -> Iterator[RawFrame]:
    """Return a file's frames, with a finding that leaves out those that one of the other files has too."""
    file_format = formats.format_if_readable(path) if others else None
    if file_format is None or file_format.mark_repeats is None:
        return frames
    earlier: list[RawFrame] = []
    for other in others:
        earlier += _all_or_none(other)
    return file_format.mark_repeats(frames, earlier)


def _all_or_none(path: Path) -> list[RawFrame]:
    try:
        return list(formats.read(path, ReadingConfig()))
    except FrameError:  # It is refused or skipped in its own turn, so none of its frames is used.
        return []
