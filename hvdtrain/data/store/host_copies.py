"""Finding and hashing a job's data files, and making sure that every rank sees the same content.

Each host may have a copy of its own under the same path, so each reads all that it sees, once. Only ranks that see
the very same files on one host divide that work.
"""

import socket
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hvdtrain.data.reading.sources import Source, find_sources, hash_block, hash_blocks
from hvdtrain.data.store.parser_version import parser_versions
from hvdtrain.data.store.prepared import digest
from hvdtrain.runtime.agreement import named_ranks, require_equal, together
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks

_CURE = "Give every host the same data, best by using one copy that all of them can see."


@dataclass(frozen=True)
class Copies:
    """Data files whose content is the same on all ranks."""

    sources: list[Source]  # where this rank reads them
    paths: list[Path]  # the writer's, which all ranks use in settings and messages
    hashes: list[list[str]]  # by source, the SHA-256 of each block
    parsers: dict[str, Any]  # the versions of the code that will parse them


def compare_copies(
    patterns: Sequence[str], ranks: Ranks, heartbeat: Callable[[], None], old_rules: bool = False
) -> Copies:
    """Find and hash the files that `patterns` name. Every rank must call this, and all raise if any two differ."""
    sources: list[Source] = []

    def look() -> dict[str, Any]:
        sources.extend(find_sources(patterns, old_rules))
        return {
            "copy": _identity(sources) if ranks.size > 1 else None,
            "listing": _listing(sources) if ranks.is_writer else None,
            "parsers": parser_versions(sources),
        }

    views = together(ranks, look)
    sharing = [rank for rank, view in enumerate(views) if view["copy"] == views[ranks.rank]["copy"]]
    blocks_by_source = [hash_blocks(source) for source in sources]
    blocks = list(chain.from_iterable(blocks_by_source))
    first_listing = views[0]["listing"]
    difference = _other_files(_listing(sources), first_listing)
    local_hashes: dict[int, str] = {}

    def hash_share() -> list[tuple[int, str]]:
        if difference is None:
            for place in range(sharing.index(ranks.rank), len(blocks), len(sharing)):
                heartbeat()
                local_hashes[place] = hash_block(*blocks[place])
        # Only the writer's copy is sent around, so the message does not grow with the number of hosts.
        return list(local_hashes.items()) if 0 in sharing else []

    first_hashes: dict[int, str] = {}
    for part in together(ranks, hash_share):
        first_hashes.update(part)
    for place, sha256 in local_hashes.items():
        if sha256 != first_hashes.get(place):
            difference = _other_content(blocks[place][0], sources, first_listing)
            break
    _refuse_differences(ranks.gather(difference), views)
    require_equal([view["parsers"] for view in views], "Install the same versions on every host.")

    in_order = (first_hashes[place] for place in range(len(blocks)))
    hashes = [list(islice(in_order, len(source_blocks))) for source_blocks in blocks_by_source]
    return Copies(sources, [Path(entry["path"]) for entry in first_listing], hashes, views[0]["parsers"])


def _identity(sources: list[Source]) -> str:
    """Return a text that is equal only for the very same files on one running machine, by whatever paths."""
    try:
        machine = [socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text()]
        files = []
        for source in sources:
            for member in source.members:
                status = member.stat()
                files.append([status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns])
    except OSError:
        return uuid.uuid4().hex
    return digest([machine, files])


def _listing(sources: list[Source]) -> list[dict[str, Any]]:
    """Return each source's path, size and files, as JSON that other ranks can be sent."""
    return [
        {"path": str(source.path), "size": source.size, "members": list(map(str, source.members))} for source in sources
    ]


def _members(listing: list[dict[str, Any]]) -> list[str]:
    return list(chain.from_iterable(entry["members"] for entry in listing))


def _other_files(listing: list[dict[str, Any]], first_listing: list[dict[str, Any]]) -> str | None:
    """How this rank's files differ from the writer's, as far as that shows without reading them."""
    files, first_files = _members(listing), _members(first_listing)
    if len(files) > len(first_files):
        return f"{_unmatched(files, first_files)} is among the data, but not on rank 0"
    if len(files) < len(first_files):
        return f"{_unmatched(first_files, files)} is missing, which is among the data on rank 0"
    for entry, first in zip(listing, first_listing, strict=False):
        if _shape(entry) != _shape(first):
            return f"{entry['path']} differs from {first['path']} on rank 0"
    return None


def _shape(entry: dict[str, Any]) -> list[Any]:
    """Return what must be equal in two copies of a source. In a folder, the files' names say what they hold."""
    is_folder = entry["path"] not in entry["members"]
    names = [Path(member).name for member in entry["members"]] if is_folder else []
    return [entry["size"], len(entry["members"]), names]


def _unmatched(more: list[str], fewer: list[str]) -> str:
    """A file of the longer list that the shorter lacks. The two may lie in different folders."""
    surplus = Counter(Path(file).name for file in more) - Counter(Path(file).name for file in fewer)
    candidates = [file for file in more if Path(file).name in surplus]
    shared = set(fewer)
    unshared = [file for file in candidates if file not in shared]
    return (unshared or candidates)[0]


def _other_content(file: Path, sources: list[Source], first_listing: list[dict[str, Any]]) -> str:
    place = _members(_listing(sources)).index(str(file))
    return f"{file} differs from {_members(first_listing)[place]} on rank 0"


def _refuse_differences(differences: list[str | None], views: list[dict[str, Any]]) -> None:
    """Raise the first difference that any rank reported, and name all ranks that see such a copy."""
    for difference in differences:
        if difference is not None:
            copies = {view["copy"] for view, reported in zip(views, differences, strict=True) if reported == difference}
            affected = [rank for rank, view in enumerate(views) if view["copy"] in copies]
            raise InputError(f"The ranks see different data: on {named_ranks(affected)}, {difference}. {_CURE}")
