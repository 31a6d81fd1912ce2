"""Finding a prepared store by its content and settings, and having it built once if it is missing or damaged."""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

from hvdtrain.config.schema import DataConfig
from hvdtrain.data.reading.sources import Source, head_for, settings_for, weight_for
from hvdtrain.data.store.building import StoreBuilder
from hvdtrain.data.store.checksums import share_is_intact, store_identity
from hvdtrain.data.store.host_copies import Copies, compare_copies
from hvdtrain.data.store.leases import Lease, remove_useless_stores
from hvdtrain.data.store.prepared import Store, digest
from hvdtrain.runtime.agreement import require_agreement, together
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import PARTIAL_SUFFIX, FileLock, cache_folder, user_path
from hvdtrain.runtime.ranks import Ranks, SingleProcess, on_writer
from hvdtrain.targets import DEFAULT_HEAD

log = logging.getLogger(__name__)

_leases: WeakKeyDictionary[Store, Lease] = WeakKeyDictionary()  # each lasts as long as its store is in use
_tidied: set[Path] = set()  # the caches that this process has looked through


class DataCache:
    """The folder in which stores are kept, as the ranks of one job use it."""

    def __init__(
        self, data: DataConfig, cutoff: float, ranks: Ranks, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        self._data = data
        self._cutoff = cutoff
        self._ranks = ranks
        self._heartbeat = heartbeat  # called often during long work; it may raise Interruption
        self._root = user_path(data.cache) if data.cache else cache_folder("data")
        self._compared: dict[tuple[str, ...], Copies] = {}

    def compare(self, patterns: Sequence[str]) -> Copies:
        """Refuse files that differ between the ranks, without writing anything. Every rank must call this."""
        key = tuple(patterns)
        if key not in self._compared:
            self._compared[key] = compare_copies(patterns, self._ranks, self._heartbeat, self._data.old_rules)
        return self._compared[key]

    def open(self, patterns: Sequence[str], usual_head: str = DEFAULT_HEAD) -> Store:
        """Return the store of these files. Frames that name no head get `usual_head`. Every rank must call this."""
        data = self._data
        file_lists = _file_lists(data)
        if self._ranks.size > 1 and list(patterns) in file_lists:  # so that a refusal leaves no store behind
            for files in file_lists:
                self.compare(files)
        copies = self.compare(patterns)
        names = [_member_names(source) for source in copies.sources if source.path.is_dir()]
        settings = [settings_for(path, data) for path in copies.paths]
        choices: list[Any] = [self._cutoff, data.keep_unconverged, data.skip_unreadable, data.old_rules]
        choices += [setting.model_dump() for setting in settings]
        folder = self._root / digest([copies.parsers, copies.hashes, names, choices])[:32]
        require_agreement(self._ranks, {f"the digest of the settings for {copies.paths[0]}": folder.name})

        places = [source.path.absolute() for source in copies.sources]
        lease = Lease(folder, digest([list(map(str, places)), choices]), places)
        is_new = not self._is_intact(folder)
        if is_new:
            self._prepare(StoreBuilder(folder, copies.sources, settings, data, self._cutoff, self._heartbeat))
        self._tidy(lease, is_new)
        store = Store.open(folder, copies.paths, copies.hashes, data.keep_unconverged)
        _leases[store] = lease
        store.uses_states = data.use_charge_and_spin
        store.assign_heads([head_for(path, data) for path in store.paths], data.use_head_key, usual_head)
        store.assign_weights([weight_for(path, data) for path in store.paths], data.config_type_weights)
        return store

    def _prepare(self, builder: StoreBuilder) -> None:
        """Have the store built: by all ranks together if they share the cache, and otherwise once in each cache."""
        if self._root_is_shared():
            self._build_if_missing(builder)
            return
        # Of the ranks that have one folder, whichever gets its lock builds the store, as between separate jobs.
        alone = DataCache(self._data, self._cutoff, SingleProcess(), self._heartbeat)
        together(self._ranks, lambda: alone._build_if_missing(builder))

    def _build_if_missing(self, builder: StoreBuilder) -> None:
        """Build the store under its lock, so that jobs with the same data wait for each other."""
        folder = builder.folder
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            together(self._ranks, lambda: self._lock(lock) if self._ranks.is_writer else None)
            if not self._is_intact(folder):  # another job may have built it meanwhile
                build_directory = self._root / on_writer(self._ranks, lambda: self._clear(folder))
                self._build(builder, build_directory)
        finally:
            lock.release()

    def _root_is_shared(self) -> bool:
        """Whether all ranks see one cache folder, which is tried by leaving a mark in it.

        Paths cannot tell: one path may be each node's own disk, and two paths may lead to one folder.
        """
        if self._ranks.size == 1:
            return True
        with ExitStack() as stack:

            def leave_mark() -> str:
                with self._writable():
                    self._root.mkdir(parents=True, exist_ok=True)
                    return Path(stack.enter_context(TemporaryDirectory(prefix=".hvdtrain-", dir=self._root))).name

            mark = on_writer(self._ranks, leave_mark)
            return all(self._ranks.gather(_can_see(self._root / mark)))

    def _is_intact(self, folder: Path) -> bool:
        """Whether every rank sees the store, and finds it as it was written."""
        identities = self._ranks.gather(store_identity(folder) if _can_see(folder) else None)
        if None in identities:
            return False
        # Ranks divide the checking only if they all see one store.
        checkers = self._ranks if len(set(identities)) == 1 else SingleProcess()
        return all(together(self._ranks, lambda: share_is_intact(folder, checkers, self._heartbeat)))

    def _tidy(self, lease: Lease, is_new: bool) -> None:
        """Remove useless stores, after a build and once in each process. One rank does it for each cache."""
        stores = self._ranks.gather(store_identity(lease.folder))
        is_first_in_this_cache = stores.index(stores[self._ranks.rank]) == self._ranks.rank
        if is_first_in_this_cache and (is_new or self._root not in _tidied):
            remove_useless_stores(lease)
            _tidied.add(self._root)

    def _lock(self, lock: FileLock) -> None:
        with self._writable():
            self._root.mkdir(parents=True, exist_ok=True)
            if not lock.acquire(wait=0):
                log.info("Another job is preparing the same data. Waiting for it.")
                while not lock.acquire(wait=1):
                    self._heartbeat()

    def _clear(self, folder: Path) -> str:
        """Remove what is left of an earlier store or build, and return the name of a new build directory."""
        if folder.exists() and not share_is_intact(folder, SingleProcess(), lambda: None):
            log.warning("The prepared data in %s is damaged, so it is prepared again.", folder)
        elif folder.exists():  # the writer finds it intact, and another rank does not
            raise self._not_shared()
        with self._writable():
            for leftover in (folder, *self._root.glob(f"{folder.name}.*{PARTIAL_SUFFIX}")):
                shutil.rmtree(leftover, ignore_errors=True)
            build_directory = folder.with_suffix(f".{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
            build_directory.mkdir()
        return build_directory.name

    @contextmanager
    def _writable(self) -> Iterator[None]:
        """Turn a failure to write in the cache into a message that names the cure."""
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write prepared data in {self._root}: {error.strerror}. Set data.cache to a writable folder."
            ) from None

    def _build(self, builder: StoreBuilder, build_directory: Path) -> None:
        try:
            if not all(self._ranks.gather(_can_see(build_directory))):
                raise self._not_shared()
            builder.build(build_directory, self._ranks)
            _can_see(builder.folder)  # so that this node forgets that the store was absent
        finally:
            if self._ranks.is_writer:
                shutil.rmtree(build_directory, ignore_errors=True)

    def _not_shared(self) -> InputError:
        return InputError(f"Not every rank can see {self._root}. Set data.cache to a folder that all nodes share.")


def _file_lists(data: DataConfig) -> list[list[str]]:
    """The lists of files that a run opens, each as one store."""
    lists = [data.train, data.validation, data.test]
    if isinstance(data.reference_energies, str) and data.reference_energies != "fit":
        lists.append([data.reference_energies])
    return [files for files in lists if isinstance(files, list) and files]


def _member_names(source: Source) -> list[str]:
    return [member.name for member in source.members]


def _can_see(path: Path) -> bool:
    try:
        return path in path.parent.iterdir()  # listing makes NFS forget that the name was absent
    except OSError:
        return False
