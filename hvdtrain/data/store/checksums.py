"""Telling a store that is intact from one that a disk, a scratch purge or a full quota has been at."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hvdtrain.runtime.ranks import Ranks

_FILE = "checksums.json"
_BLOCK = 16_000_000  # bytes; ranks share the checking block by block


def write_checksums(folder: Path) -> None:
    """Record the checksum of every block of a finished store."""
    sums = [[name, offset, _checksum(folder / name, offset)] for name, offset in _blocks(folder)]
    (folder / _FILE).write_text(json.dumps(sums))


def store_identity(folder: Path) -> str | None:
    """Return a text that is equal on nodes that see the very same store, or None where there is no store."""
    try:
        status = (folder / _FILE).stat()
    except OSError:
        return None
    return f"{status.st_ino}-{status.st_mtime_ns}"


def share_is_intact(folder: Path, ranks: Ranks, heartbeat: Callable[[], None]) -> bool:
    """Whether this rank's share of the blocks is as it was written."""
    try:
        sums = json.loads((folder / _FILE).read_bytes())
        blocks = _blocks(folder)
        if not blocks or blocks != [(name, offset) for name, offset, _ in sums]:
            return False
        for place in ranks.share(np.ones(len(blocks))).tolist():
            heartbeat()
            name, offset, expected = sums[place]
            if _checksum(folder / name, offset) != expected:
                return False
    except (OSError, ValueError, TypeError):
        return False
    return True


def _blocks(folder: Path) -> list[tuple[str, int]]:
    """Return the file name and the offset of every block of a store."""
    blocks = []
    for path in sorted(folder.iterdir()):
        if path.suffix in (".bin", ".json") and path.name != _FILE:
            blocks += [(path.name, offset) for offset in range(0, path.stat().st_size + 1, _BLOCK)]
    return blocks


def _checksum(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        file.seek(offset)
        return zlib.crc32(file.read(_BLOCK))
