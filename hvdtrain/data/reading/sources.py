"""From the paths, globs and folders in a config to an ordered list of things to read."""

import fnmatch
import glob
import hashlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hvdtrain.config.schema import DataConfig, KeysConfig, PerFileConfig, ReadingConfig, UnitsConfig
from hvdtrain.config.units import unit_factor
from hvdtrain.data.heads import usual_spelling
from hvdtrain.data.reading import formats, repeats
from hvdtrain.data.reading.file_units import FileSettings
from hvdtrain.data.reading.folders import search_folder
from hvdtrain.data.reading.sets import deepmd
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


def find_sources(patterns: Sequence[str], old_rules: bool = False) -> list[Source]:
    found: dict[Path, Source] = {}
    for pattern in patterns:
        for path in _expand(pattern, old_rules):
            if path.resolve() in found:
                log.warning("%s is listed more than once. It is read once.", path)
                continue
            found[path.resolve()] = _source(path)
    companions = {file.resolve() for source in found.values() for file in source.members if file != source.path}
    sources = [source for path, source in found.items() if path not in companions]
    if old_rules:
        return sources
    return [replace(source, members=source.members + repeats.overlapping(source.path, found)) for source in sources]


def settings_for(path: Path, data: DataConfig) -> ReadingConfig:
    """How a file is read. Each setting comes from the first matching entry of data.per_file that has it.

    The entries' keys take the place of all general keys, and their units that of all general units.
    """
    settings = {name: getattr(data, name) for name in ReadingConfig.model_fields}
    entries = {pattern: entry for pattern, entry in data.per_file.items() if matches(path, pattern)}
    if data.old_rules:
        entries = dict(list(entries.items())[:1])
    keys: dict[str, str] = {}
    for entry in reversed(entries.values()):
        keys |= entry.keys.model_dump(exclude_none=True)
        if entry.type_map is not None:
            settings["type_map"] = entry.type_map
    if keys:
        settings["keys"] = KeysConfig(**keys)
    units = _units_of_entries(path, entries)
    if units:
        settings["units"] = UnitsConfig(**units)
    if units and not data.old_rules:
        return FileSettings.model_construct(**settings)
    return ReadingConfig.model_construct(**settings)


def _units_of_entries(path: Path, entries: Mapping[str, PerFileConfig]) -> dict[str, str]:
    """An entry that is overruled in one unit describes other files, so it is open whether its other units hold."""
    units: dict[str, str] = {}
    for pattern, entry in entries.items():
        offered = entry.units.model_dump(exclude_none=True)
        overruled = [name for name in offered if name in units and not _is_same_unit(name, units[name], offered[name])]
        added = [name for name in offered if name not in units]
        if overruled and added:
            raise InputError(
                f"{path} takes its {overruled[0]} unit from an earlier entry of data.per_file than {pattern}, so it "
                f"is open whether its {added[0]} is in {offered[added[0]]}. Give units.{added[0]} in the earlier entry."
            )
        units = offered | units
    return units


def _is_same_unit(quantity: str, first: str, second: str) -> bool:
    return unit_factor(quantity, first) == unit_factor(quantity, second)


def head_for(path: Path, data: DataConfig) -> str | None:
    for pattern, entry in data.per_file.items():
        if entry.head and matches(path, pattern):
            return entry.head if data.old_rules else usual_spelling(entry.head)
    return None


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


def require_matching_patterns(patterns: Sequence[str], files: Sequence[str]) -> None:
    """Refuses a pattern of data.per_file that matches none of `files`, which are paths, globs or folders."""
    if not patterns:
        return
    paths = []
    for file in files:
        named = _paths_named(file)
        if not named:
            return  # reading it will say so, unless it is a replay file that a resumed run no longer needs
        for path in named:
            paths += _data_in(path, quiet=True) if path.is_dir() else [path]
    for pattern in patterns:
        if not any(matches(path, pattern) for path in paths):
            raise InputError(
                f"data.per_file has the pattern {pattern}, which matches no file that is read, such as {paths[0]}. A "
                "pattern is compared with a file's name and with its path as it was given. Correct or remove it."
            )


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
    kind = formats.format_if_readable(path)
    members = deepmd.members(path) if path.is_dir() else [path, *(kind.companions(path) if kind else ())]
    return Source(path, sum(map(_size, members)), members, list(kind.packages) if kind else ["ase"])


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0  # its reader says why


def _paths_named(pattern: str) -> list[Path]:
    literal = user_path(pattern)
    if os.path.lexists(literal):  # a name may itself hold [ or *
        return [literal]
    return sorted(map(Path, glob.glob(str(literal), recursive=True)))  # noqa: PTH207


def _expand(pattern: str, old_rules: bool) -> Iterator[Path]:
    paths = _paths_named(pattern)
    if not paths:
        what = "No file matches" if glob.has_magic(pattern) else "There is no file"
        raise InputError(f"{what} {pattern}. Relative paths start at the working directory, {Path.cwd()}.")
    for path in paths:
        if path.is_dir():
            yield from _data_in(path, old_rules=old_rules)
        elif path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Write the data to a file and name that.")
        else:
            yield path


def _data_in(folder: Path, quiet: bool = False, old_rules: bool = False) -> list[Path]:
    try:
        taken, skipped = search_folder(folder, old_rules)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    if not taken:
        raise InputError(f"The folder {folder} holds no data in a known format. Name the files themselves.")
    if skipped and not quiet:
        names = ", ".join(str(path.relative_to(folder)) for path in skipped[:5])
        log.info(
            "%s: passed over %s, as not data or as repeating other files: %s",
            folder,
            counted(len(skipped), "file"),
            names,
        )
    return taken
