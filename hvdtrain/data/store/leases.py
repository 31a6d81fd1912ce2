"""Knowing which stores are in use, and removing those that nothing can use any more.

Beside each store lies its lease, a small file that says what the store was made from. Every process that builds or
reads the store holds a shared lock on the lease, and a store is removed only under an exclusive one. Releases that
share a cache rely on each other for this, so the lease's name, its locks and its keys must not change.
"""

import fcntl
import json
import os
import re
import shutil
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from hvdtrain.data.store.parser_version import parser_code
from hvdtrain.runtime.files import PARTIAL_SUFFIX

_FORMAT = "hvdtrain-store-lease"
_SUFFIX = ".lease"
_STORE_NAME = re.compile(r"[0-9a-f]{32}")
_FILES_BEFORE_LEASES = {"about.json", "atoms.bin", "checksums.json", "index.bin", "numbers.bin"}
_LONG_UNUSED = 30 * 24 * 3600  # seconds
_LOCKS_STAY_ON_THE_NODE = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}  # mount options


class Lease:
    """Keeps the store in `folder`, which may not exist yet, from being removed for as long as this object lives."""

    def __init__(self, folder: Path, purpose: str, paths: Sequence[Path]) -> None:
        self.folder = folder
        self.purpose = purpose  # a digest of the files' paths and settings; a newer store with it replaces this one
        record = {"format": _FORMAT, "code": parser_code(), "purpose": purpose, "file": str(paths[0].absolute())}
        with suppress(OSError):  # without write access or without locks, reading a store must still work
            descriptor = _shared_lock(folder.with_suffix(_SUFFIX))
            weakref.finalize(self, os.close, descriptor)
            if os.fstat(descriptor).st_size == 0:
                os.write(descriptor, json.dumps(record).encode())
            os.utime(descriptor)


def remove_useless_stores(current: Lease) -> None:
    """Remove the stores beside the current one that no job has open, and that no job of this release would open."""
    root = current.folder.parent
    if not _locks_reach_all_nodes(root):
        return
    try:
        names = {path.name for path in root.iterdir()}
    except OSError:
        return
    unfinished = [name for name in names if name.endswith(PARTIAL_SUFFIX)]
    for key in {name.partition(".")[0] for name in names} - {current.folder.name}:
        if not _STORE_NAME.fullmatch(key):
            continue
        folder = root / key
        with suppress(OSError, ValueError):  # it is in use, or it is not ours to read or to remove
            if key + _SUFFIX in names:
                if _is_useless(folder, current):
                    builds = [root / name for name in unfinished if name.startswith(f"{key}.")]
                    _remove_unless_leased(folder, builds)
            elif _is_abandoned(folder):
                _remove_unless_leased(folder, [])


def _is_useless(folder: Path, current: Lease) -> bool:
    """Whether a store with a lease is of other code, has been replaced, is gone, or has long lost its files."""
    lease = folder.with_suffix(_SUFFIX)
    record = json.loads(lease.read_bytes())
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        return False
    if record["code"] != parser_code() or record["purpose"] == current.purpose or not folder.exists():
        return True
    # Stores are found by content, so one whose files have gone may yet serve a copy of them.
    return time.time() - lease.stat().st_mtime > _LONG_UNUSED and not Path(record["file"]).exists()


def _is_abandoned(folder: Path) -> bool:
    """Whether this is a store of a release without leases that no job has opened for a long time."""
    if {path.name for path in folder.iterdir()} != _FILES_BEFORE_LEASES:
        return False
    status = (folder / "about.json").stat()
    records_reading = status.st_atime_ns > status.st_mtime_ns  # not on a file system mounted with noatime
    return records_reading and time.time() - status.st_atime > _LONG_UNUSED


def _remove_unless_leased(folder: Path, builds: list[Path]) -> None:
    """Remove a store, its unfinished builds and its locks. Raises OSError if a job has it open."""
    path = folder.with_suffix(_SUFFIX)
    with path.open("ab") as lease:
        fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not _is_still_at(lease.fileno(), path):
            return
        for leftover in (folder, *builds):
            if leftover.exists():
                shutil.rmtree(leftover)  # it refuses a link
        folder.with_suffix(".lock").unlink(missing_ok=True)
        path.unlink()


def _shared_lock(path: Path) -> int:
    """Open a lease, creating it if need be, and return its descriptor under a shared lock."""
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        except OSError:
            os.close(descriptor)
            raise
        if _is_still_at(descriptor, path):
            return descriptor
        os.close(descriptor)  # the store was removed while this process waited


def _is_still_at(descriptor: int, path: Path) -> bool:
    """Whether the open file is the one that `path` leads to now."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _locks_reach_all_nodes(root: Path) -> bool:
    """Whether the file system of `root` is mounted so that other nodes see its locks."""
    place = root.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    if not mounts:
        return True
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return _LOCKS_STAY_ON_THE_NODE.isdisjoint(innermost.opts.split(","))
