"""From the paths, globs and folders in a config to an ordered list of things to read, each with its settings."""

import fnmatch
import glob
import hashlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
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
    """Return what these paths, globs and folders name, each once, without files that are read as part of another."""
    by_path: dict[Path, Source] = {}
    for pattern in patterns:
        for path in _expand(pattern, old_rules):
            if path.resolve() in by_path:
                log.warning("%s is listed more than once. It is read once.", path)
                continue
            by_path[path.resolve()] = _source(path)
    companions: set[Path] = set()
    for source in by_path.values():
        companions.update(file.resolve() for file in source.members if file != source.path)
    sources = [source for path, source in by_path.items() if path not in companions]
    if old_rules:
        return sources
    return [replace(source, members=source.members + repeats.overlapping(source.path, by_path)) for source in sources]


def settings_for(path: Path, data: DataConfig) -> ReadingConfig:
    """Return how a file is read. Each setting comes from the first matching entry of data.per_file that has it.

    The entries' keys take the place of all general keys, and their units that of all general units.
    """
    settings = {name: getattr(data, name) for name in ReadingConfig.model_fields}
    entries = _entries_for(path, data)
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


def _entries_for(path: Path, data: DataConfig) -> dict[str, PerFileConfig]:
    return {pattern: entry for pattern, entry in data.per_file.items() if matches(path, pattern)}


def _units_of_entries(path: Path, entries: Mapping[str, PerFileConfig]) -> dict[str, str]:
    """Return the units that a file's entries give together.

    An entry that is overruled in one unit describes other files, so it is open whether its other units hold.
    """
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
    """Return the head that data.per_file gives a file, if any."""
    for entry in _entries_for(path, data).values():
        if entry.head:
            return entry.head if data.old_rules else usual_spelling(entry.head)
    return None


def weight_for(path: Path, data: DataConfig) -> float:
    """Return the weight that data.per_file gives a file, or 1."""
    for entry in _entries_for(path, data).values():
        if entry.weight is not None:
            return entry.weight
    return 1.0


def is_marked_predicted(path: Path, data: DataConfig) -> bool:
    """Return whether data.per_file allows a file to hold a model's predictions."""
    for entry in _entries_for(path, data).values():
        if entry.predicted is not None:
            return entry.predicted
    return False


def matches(path: Path, pattern: str) -> bool:
    """Return whether a pattern of data.per_file matches a file's name, its path or a folder above it."""
    wanted = user_path(pattern)
    if path == wanted:
        return True
    forms = (str(wanted), str(wanted).replace("**/", ""))  # as in a glob, ** may stand for no folder
    names = [path.name, str(path), *map(str, path.parents[:-1])]
    return any(fnmatch.fnmatchcase(name, form) for name, form in product(names, forms))


def require_matching_patterns(patterns: Sequence[str], files: Sequence[str]) -> None:
    """Refuse a pattern of data.per_file that matches none of `files`, which are paths, globs or folders."""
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
    """Return the files and offsets whose digests, in order, stand for the source's content."""
    blocks = []
    for member in source.members:
        size = max(1, _size(member))  # an empty file has a block too
        blocks += [(member, offset) for offset in range(0, size, _HASH_BLOCK)]
    return blocks


def hash_block(path: Path, offset: int) -> str:
    """Return the digest of the block of a file that starts at this offset."""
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
    file_format = formats.format_if_readable(path)
    members = deepmd.members(path) if path.is_dir() else [path]
    packages = ["ase"]  # which reads the files of structures
    if file_format:
        members += file_format.companions(path)
        packages = list(file_format.packages)
    return Source(path, sum(map(_size, members)), members, packages)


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
    """Yield the files and DeePMD folders that a path, a glob or a folder stands for."""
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
    """Return the data below a folder, which must have some. Unless `quiet`, log what was passed over."""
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
