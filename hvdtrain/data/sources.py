"""From the paths, globs and folders in a config to an ordered list of things to read."""

import fnmatch
import glob
import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.config.schema import DataConfig, ReadingConfig
from hvdtrain.data import readers
from hvdtrain.data.folders import search_folder
from hvdtrain.data.readers import deepmd
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import user_path
from hvdtrain.runtime.text import counted

log = logging.getLogger(__name__)

_HASH_BLOCK = 64_000_000  # bytes. Checkpoints record digests, so this must never change.


@dataclass(frozen=True)
class Source:
    """A file, or a folder that is one data set."""

    path: Path
    size: int
    members: list[Path]  # the files that decide what is read
    packages: list[str]  # the libraries that parse it


def find_sources(patterns: Sequence[str]) -> list[Source]:
    found: dict[Path, Source] = {}
    for pattern in patterns:
        for path in _expand(pattern):
            if path.resolve() in found:
                log.warning("%s is listed more than once. It is read once.", path)
                continue
            found[path.resolve()] = _source(path)
    companions = {file.resolve() for source in found.values() for file in source.members if file != source.path}
    return [source for path, source in found.items() if path not in companions]


def settings_for(path: Path, data: DataConfig) -> ReadingConfig:
    """The general settings, overridden by the first entry of data.per_file that matches `path`."""
    general = {name: getattr(data, name) for name in ReadingConfig.model_fields}
    for pattern, special in data.per_file.items():
        if matches(path, pattern):
            own = {name: value for name, value in special if name in general and value != _unset(name)}
            return ReadingConfig.model_construct(**general | own)
    return ReadingConfig.model_construct(**general)


def head_for(path: Path, data: DataConfig) -> str | None:
    return next((own.head for pattern, own in data.per_file.items() if own.head and matches(path, pattern)), None)


def weight_for(path: Path, data: DataConfig) -> float:
    weights = (own.weight for pattern, own in data.per_file.items() if matches(path, pattern))
    return next((weight for weight in weights if weight is not None), 1.0)


def is_marked_predicted(path: Path, data: DataConfig) -> bool:
    marks = (entry.predicted for pattern, entry in data.per_file.items() if matches(path, pattern))
    return next((mark for mark in marks if mark is not None), False)


def matches(path: Path, pattern: str) -> bool:
    wanted = user_path(pattern)
    forms = (str(wanted), str(wanted).replace("**/", ""))  # as in a glob, ** may stand for no folder
    names = (path.name, *map(str, (path, *path.parents[:-1])))
    return path == wanted or any(fnmatch.fnmatchcase(name, form) for name in names for form in forms)


def hash_blocks(source: Source) -> list[tuple[Path, int]]:
    """The files and offsets whose digests, in order, stand for the source's content."""
    return [(member, offset) for member in source.members for offset in range(0, max(1, _size(member)), _HASH_BLOCK)]


def hash_block(path: Path, offset: int) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            file.seek(offset)
            for _ in range(_HASH_BLOCK // 1_000_000):
                digest.update(file.read(1_000_000))
    except OSError:
        return "unreadable"  # its reader says why
    return digest.hexdigest()


def _source(path: Path) -> Source:
    kind = readers.format_if_readable(path)
    members = deepmd.members(path) if path.is_dir() else [path, *(kind.companions(path) if kind else ())]
    return Source(path, sum(map(_size, members)), members, list(kind.packages) if kind else ["ase"])


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0  # its reader says why


def _unset(name: str) -> object:
    return ReadingConfig.model_fields[name].default


def _expand(pattern: str) -> Iterator[Path]:
    literal = user_path(pattern)
    paths = [literal]
    if not os.path.lexists(literal):  # a name may itself hold [ or *
        paths = sorted(map(Path, glob.glob(str(literal), recursive=True)))  # noqa: PTH207
    if not paths:
        what = "No file matches" if glob.has_magic(pattern) else "There is no file"
        raise InputError(f"{what} {pattern}. Relative paths start at the working directory, {Path.cwd()}.")
    for path in paths:
        if path.is_dir():
            yield from _data_in(path)
        elif path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Write the data to a file and name that.")
        else:
            yield path


def _data_in(folder: Path) -> list[Path]:
    try:
        taken, skipped = search_folder(folder)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    if not taken:
        raise InputError(f"The folder {folder} holds no data in a known format. Name the files themselves.")
    if skipped:
        names = ", ".join(str(path.relative_to(folder)) for path in skipped[:5])
        log.info(
            "%s: passed over %s, as not data or as repeating other files: %s",
            folder,
            counted(len(skipped), "file"),
            names,
        )
    return taken
