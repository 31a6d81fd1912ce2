"""One small reader per format. Each yields RawFrames and raises FrameError; `labels` does the rest."""

import pkgutil
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.frames import FrameError, RawFrame
from hvdtrain.data.readers import ase_structures, deepmd, extxyz, opening
from hvdtrain.data.readers.file_format import FileFormat, Head
from hvdtrain.runtime.text import USER_TEXT

_REFUSED = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PickleTrajectory"): (
        "it is a pickle, which could run code and is never loaded. Write its frames as extended XYZ."
    ),
    (b"\x28\xb5\x2f\xfd",): "it is compressed with zstd. Unpack it, or compress it with gzip, bzip2 or xz.",
    (b"version https://git-lfs",): "it is only a Git LFS pointer. Fetch the data with `git lfs pull`.",
}
_EMPTY = FileFormat("an empty file", lambda head: False, lambda path, settings: iter(()), distinctive=False)


@cache
def formats() -> list[FileFormat]:
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return sorted((module.FORMAT for module in modules if hasattr(module, "FORMAT")), key=lambda kind: kind.order)


def format_by_content(path: Path) -> FileFormat | None:
    if path.is_dir():
        return deepmd.FORMAT
    content = opening.head(path)
    for magics, problem in _REFUSED.items():
        if content.startswith(magics):
            raise FrameError(problem)
    head = Head(path, content, content.decode(USER_TEXT))
    if not head.text.strip() and len(content) < opening.HEAD_BYTES:
        return _EMPTY
    return next((kind for kind in formats() if kind.recognise(head)), None)


def format_if_readable(path: Path) -> FileFormat | None:
    """For planning. Reading the file will say what is wrong with it."""
    try:
        return format_by_content(path)
    except (FrameError, *opening.READ_ERRORS):
        return None


def format_by_name(path: Path) -> FileFormat | None:
    name = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())
    return next((kind for kind in formats() if kind.file_names and re.search(kind.file_names, name)), None)


def can_split(path: Path) -> bool:
    return format_if_readable(path) is extxyz.FORMAT and not opening.is_compressed(path)


def read(path: Path, settings: ReadingConfig, span: tuple[int, int] | None = None) -> Iterator[RawFrame]:
    """The frames of a file or of a DeePMD folder. With `span`, those that start within these bytes."""
    try:
        if span is not None:
            yield from extxyz.read(path, span)
        elif kind := format_by_content(path):
            yield from kind.read(path, settings)
        elif format_by_name(path) is extxyz.FORMAT:  # whose reader says best what is wrong
            yield from extxyz.read(path)
        else:
            yield from ase_structures.read(path, settings)
    except opening.READ_ERRORS as error:
        raise FrameError(f"the file is damaged, cut short or unreadable ({error}). Copy it again.") from None
