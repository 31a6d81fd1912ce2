"""What a reader says of its format. `formats` lists the readers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.frames import RawFrame


@dataclass(frozen=True)
class Head:
    """The start of a file, decompressed."""

    path: Path
    content: bytes
    text: str


def _nothing(path: Path) -> list[Path]:
    return []


@dataclass(frozen=True)
class FileFormat:
    """A format of data files: how it is recognised and read, and how its files relate to those beside them."""

    name: str
    recognise: Callable[[Head], object]
    """Whether a file is of this format, by its content. It may raise FrameError for one that is known and refused."""
    read: Callable[[Path, ReadingConfig], Iterator[RawFrame]]
    order: int = 0
    """Lower ones are asked first, so a general format has a higher one than its special cases."""
    file_names: str | None = None
    """A pattern for lower-case names, without the ending of a compression. Inside a folder such a file is always
    taken, so that damage is reported and not passed over."""
    distinctive: bool = True
    """Whether its content alone makes a file inside a folder data, whatever its name."""
    companions: Callable[[Path], list[Path]] = _nothing
    """Other files that are read with this one. They count as its content, and are not read by themselves."""
    supersedes: Callable[[Path], list[Path]] = _nothing
    """Files beside this one that a search of their folder passes over, since they repeat it or hold no frames."""
    overlapping: Callable[[Path], list[Path]] = _nothing
    """Files beside this one that may have some of its frames. If they are read too, those frames come from them."""
    mark_repeats: Callable[[Iterable[RawFrame], Iterable[RawFrame]], Iterator[RawFrame]] | None = None
    """Given this file's frames and those of the overlapping files, it yields the first, with a finding on repeats."""
    packages: tuple[str, ...] = ()
    """The libraries that parse it. Prepared data is rebuilt when one of them changes."""
