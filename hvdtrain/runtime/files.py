"""File operations that stay correct when a process is killed or several of them race."""

import errno
import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

from hvdtrain.runtime.errors import ExplainedError

log = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".partial"

# Lustre without its flock option, NFS without a lock daemon, and the kernel's own "not supported" on Cray's DVS.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, 524)


def user_path(text: str | os.PathLike[str]) -> Path:
    """Return the path with ~ expanded. Path.expanduser would raise for a name that is no user's."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_folder(purpose: str) -> Path:
    """Return the folder for one kind of thing that can be rebuilt. It may not exist yet."""
    root = os.environ.get("HVDTRAIN_CACHE")
    if root:
        return user_path(root).absolute() / purpose
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdtrain" / purpose


@contextmanager
def explained_write(path: Path) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into a message."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space there" if is_full else "Make that place writable"
        raise ExplainedError(
            f"Could not write {path}: {error.strerror or error}. Files written earlier are whole. "
            f"{cure} and run the same command again."
        ) from None


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(content)


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a file that will replace `path`. After a crash, `path` has all of the old content or all of the new."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    with explained_write(path):
        try:
            with partial.open("wb") as file:
                yield file
            flush_to_disk(partial)
            partial.replace(path)
            flush_to_disk(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


class FileLock:
    """An exclusive lock that the kernel drops when its holder dies, so it is never stale."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The soft lock is a marker file, which would outlive a job that was killed on another node.
        self._lock = filelock.FileLock(path, fallback_to_soft=False, thread_local=False)

    def acquire(self, wait: float = -1) -> bool:
        """Take the lock, or return False once another process has kept it for `wait` seconds."""
        try:
            self._lock.acquire(wait)
        except filelock.Timeout:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            folder = self.path.parent
            log.warning("%s cannot be locked (%s). Do not run two jobs on it at once.", folder, error.strerror)
        return True

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
