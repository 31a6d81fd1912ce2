"""One reader per format."""

from collections.abc import Iterator
from pathlib import Path

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.frames import RawFrame
from hvdtrain.data.readers import ase_formats


def read(path: Path, settings: ReadingConfig, span: tuple[int, int] | None) -> Iterator[RawFrame]:
    return ase_formats.read(path, "extxyz")


def can_split(path: Path) -> bool:
    return False


def members(path: Path) -> list[Path]:
    return [path]


def search_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    return sorted(folder.glob("*xyz")), []
