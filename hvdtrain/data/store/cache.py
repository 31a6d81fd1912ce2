"""Finding a prepared store by content and settings, or building it with all ranks."""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hvdtrain.config.schema import DataConfig, ReadingConfig
from hvdtrain.data.reading.sources import Source, head_for, settings_for, weight_for
from hvdtrain.data.store.checksums import share_is_whole, store_identity
from hvdtrain.data.store.host_copies import Copies, compare_copies
from hvdtrain.data.store.joining import publish
from hvdtrain.data.store.leases import Lease, remove_useless_stores
from hvdtrain.data.store.parsing import Piece, cut_into_pieces, parse_piece
from hvdtrain.data.store.prepared import Store, digest
from hvdtrain.data.store.tables import TABLES
from hvdtrain.runtime.agreement import require_agreement, together
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import PARTIAL_SUFFIX, FileLock, cache_folder, explained_write, user_path
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks, SingleProcess, on_writer
from hvdtrain.targets import DEFAULT_HEAD

log = logging.getLogger(__name__)

_leases: WeakKeyDictionary[Store, Lease] = WeakKeyDictionary()  # each lasts as long as its store is in use
_tidied: set[Path] = set()  # the caches that this process has looked through


class DataCache:
    def __init__(
        self, data: DataConfig, cutoff: float, ranks: Ranks, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        """`heartbeat` is called often during long work, and may raise Interruption."""
        self._data, self._cutoff, self._ranks, self._heartbeat = data, cutoff, ranks, heartbeat
        self._root = user_path(data.cache) if data.cache else cache_folder("data")
        self._compared: dict[tuple[str, ...], Copies] = {}

    def compare(self, patterns: Sequence[str]) -> Copies:
        """Refuse files that differ between the ranks, without writing anything. Every rank must call this."""
        if tuple(patterns) not in self._compared:
            self._compared[tuple(patterns)] = compare_copies(
                patterns, self._ranks, self._heartbeat, self._data.old_rules
            )
        return self._compared[tuple(patterns)]

    def open(self, patterns: Sequence[str], usual_head: str = DEFAULT_HEAD) -> Store:
        """The frames of these files. Those that name no head get `usual_head`. Every rank must call this."""
        data = self._data
        file_lists = _file_lists(data)
        if self._ranks.size > 1 and list(patterns) in file_lists:  # so that a refusal leaves no store behind
            for files in file_lists:
                self.compare(files)
        copies = self.compare(patterns)
        names = [[member.name for member in source.members] for source in copies.sources if source.path.is_dir()]
        settings = [settings_for(path, data) for path in copies.paths]
        choices: list[Any] = [self._cutoff, data.keep_unconverged, data.skip_unreadable, data.old_rules]
        choices += [setting.model_dump() for setting in settings]
        folder = self._root / digest([copies.parsers, copies.hashes, names, choices])[:32]
        require_agreement(self._ranks, {f"the digest of the settings for {copies.paths[0]}": folder.name})

        places = [source.path.absolute() for source in copies.sources]
        lease = Lease(folder, digest([list(map(str, places)), choices]), places)
        is_new = not self._is_whole(folder)
        if is_new:
            self._prepare(folder, copies.sources, settings)
        self._tidy(lease, is_new)
        store = Store.open(folder, copies.paths, copies.hashes, data.keep_unconverged)
        _leases[store] = lease
        store.assign_heads([head_for(path, data) for path in store.paths], data.use_head_key, usual_head)
        store.assign_weights([weight_for(path, data) for path in store.paths], data.config_type_weights)
        return store

    def _prepare(self, folder: Path, sources: list[Source], settings: list[ReadingConfig]) -> None:
        if not self._root_is_shared():
            # Of the ranks that have one folder, whichever gets its lock builds the store, as between separate jobs.
            alone = DataCache(self._data, self._cutoff, SingleProcess(), self._heartbeat)
            together(self._ranks, lambda: alone._build_if_missing(folder, sources, settings))
            return
        self._build_if_missing(folder, sources, settings)

    def _build_if_missing(self, folder: Path, sources: list[Source], settings: list[ReadingConfig]) -> None:
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            together(self._ranks, lambda: self._lock(lock) if self._ranks.is_writer else None)
            if not self._is_whole(folder):  # another job may have built it meanwhile
                build_directory = self._root / on_writer(self._ranks, lambda: self._clear(folder))
                self._build(build_directory, folder, sources, settings)
        finally:
            lock.release()

    def _root_is_shared(self) -> bool:
        """Paths cannot tell: one path may be each node's own disk, and two paths may lead to one folder."""
        if self._ranks.size == 1:
            return True
        with ExitStack() as stack:

            def leave_mark() -> str:
                with self._writable():
                    self._root.mkdir(parents=True, exist_ok=True)
                    return Path(stack.enter_context(TemporaryDirectory(prefix=".hvdtrain-", dir=self._root))).name

            mark = on_writer(self._ranks, leave_mark)
            return all(self._ranks.gather(_can_see(self._root / mark)))

    def _is_whole(self, folder: Path) -> bool:
        identities = self._ranks.gather(store_identity(folder) if _can_see(folder) else None)
        if None in identities:
            return False
        # Ranks divide the checking only if they all see one store.
        checkers = self._ranks if len(set(identities)) == 1 else SingleProcess()
        return all(together(self._ranks, lambda: share_is_whole(folder, checkers, self._heartbeat)))

    def _tidy(self, lease: Lease, is_new: bool) -> None:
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
        if folder.exists() and not share_is_whole(folder, SingleProcess(), lambda: None):
            log.warning("The prepared data in %s is damaged, so it is prepared again.", folder)
        elif folder.exists():  # the writer finds it whole, and another rank does not
            raise self._not_shared()
        with self._writable():
            for leftover in (folder, *self._root.glob(f"{folder.name}.*{PARTIAL_SUFFIX}")):
                shutil.rmtree(leftover, ignore_errors=True)
            (build_directory := folder.with_suffix(f".{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")).mkdir()
        return build_directory.name

    @contextmanager
    def _writable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write prepared data in {self._root}: {error.strerror}. Set data.cache to a writable folder."
            ) from None

    def _build(self, build_directory: Path, folder: Path, sources: list[Source], settings: list[ReadingConfig]) -> None:
        try:
            visible = self._ranks.gather(_can_see(build_directory))
            if not all(visible):
                raise self._not_shared()
            pieces = cut_into_pieces(sources, workers=len(visible))
            with explained_write(build_directory):
                parts = together(self._ranks, lambda: self._parse_share(build_directory, pieces, sources, settings))
            results = {place: result for part in parts for place, result in part}
            unreadable = self._unreadable(pieces, results, sources)
            on_writer(self._ranks, lambda: publish(build_directory, folder, pieces, results, len(sources), unreadable))
            _can_see(folder)
        finally:
            if self._ranks.is_writer:
                shutil.rmtree(build_directory, ignore_errors=True)

    def _parse_share(
        self, build_directory: Path, pieces: list[Piece], sources: list[Source], settings: list[ReadingConfig]
    ) -> list[tuple[int, dict[str, Any]]]:
        mine = self._ranks.share(np.array([piece.size for piece in pieces])).tolist()
        part = uuid.uuid4().hex
        results = []
        total = sum(pieces[place].size for place in mine)
        with ExitStack() as stack:
            progress = stack.enter_context(Progress("Preparing data", total, self._ranks.size))
            tables = {name: stack.enter_context((build_directory / f"{part}.{name}").open("wb")) for name in TABLES}
            frames = 0

            def count(new_frames: int) -> None:
                nonlocal frames
                frames += new_frames
                progress.advance(0, f"{frames:,} frames read by this process")
                self._heartbeat()

            for place in mine:
                piece = pieces[place]
                source = sources[piece.source]
                result = parse_piece(
                    source, piece.span, settings[piece.source], self._cutoff, self._data.keep_unconverged, tables, count
                )
                results.append((place, result | {"part": part}))
                # Every earlier piece is still parsed by its rank, so frames can be counted.
                if "error" in result and not self._data.skip_unreadable:
                    break
                progress.advance(piece.size)
        return results

    def _unreadable(self, pieces: list[Piece], results: dict[int, Any], sources: list[Source]) -> dict[int, str]:
        """By file, what follows its name in a message. Unless such files are skipped, the first is raised."""
        frames, problems = [0] * len(sources), dict[int, str]()
        for place, piece in enumerate(pieces):
            file = piece.source
            frames[file] += results[place]["frames"]
            if "error" in results[place]:
                problems.setdefault(file, f", frame {frames[file]}: {results[place]['error']}")
            elif not frames[file] and (place + 1 == len(pieces) or pieces[place + 1].source != file):
                problems.setdefault(file, " is empty: it has no frame 0. Remove it from the config.")
            if problems and not self._data.skip_unreadable:
                cure = " `data.skip_unreadable: true` goes on without such files." if len(sources) > 1 else ""
                raise InputError(f"{sources[file].path}{problems[file]}{cure}")
        if len(problems) == len(sources):
            raise InputError(f"No file can be read. {sources[0].path}{problems[0]}")
        return problems

    def _not_shared(self) -> InputError:
        return InputError(f"Not every rank can see {self._root}. Set data.cache to a folder that all nodes share.")


def _file_lists(data: DataConfig) -> list[list[str]]:
    """The lists of files that a run opens, each as one store."""
    lists = [data.train, data.validation, data.test]
    if isinstance(data.reference_energies, str) and data.reference_energies != "fit":
        lists.append([data.reference_energies])
    return [files for files in lists if isinstance(files, list) and files]


def _can_see(path: Path) -> bool:
    try:
        return path in path.parent.iterdir()  # listing makes NFS forget that the name was absent
    except OSError:
        return False
