"""Finding a prepared store by content and settings, or building it with all ranks."""

import logging
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config.schema import DataConfig, ReadingConfig
from hvdtrain.data.checksums import share_is_whole
from hvdtrain.data.pieces import Piece, cut_into_pieces, parse_piece
from hvdtrain.data.publishing import publish
from hvdtrain.data.sources import Source, find_sources, hash_block, hash_blocks, head_for, settings_for, weight_for
from hvdtrain.data.store import Store, digest
from hvdtrain.data.tables import TABLES
from hvdtrain.runtime.errors import InputError, Interruption
from hvdtrain.runtime.files import PARTIAL_SUFFIX, FileLock, cache_folder, explained_write, user_path
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks, SingleProcess, on_writer
from hvdtrain.targets import DEFAULT_HEAD, TARGETS

log = logging.getLogger(__name__)


class DataCache:
    def __init__(
        self, data: DataConfig, cutoff: float, ranks: Ranks, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        """`heartbeat` is called often during long work, and may raise Interruption."""
        self._data, self._cutoff, self._ranks, self._heartbeat = data, cutoff, ranks, heartbeat
        self._root = user_path(data.cache) if data.cache else cache_folder("data")

    def open(self, patterns: Sequence[str], usual_head: str = DEFAULT_HEAD) -> Store:
        """The frames of these files. Those that name no head get `usual_head`. Every rank must call this."""
        sources, parsers = self._sources(patterns)
        names = [[member.name for member in source.members] for source in sources if source.path.is_dir()]
        settings = [settings_for(source.path, self._data) for source in sources]
        contents, data = self._hashes(sources), self._data
        choices = [self._cutoff, data.keep_unconverged, data.skip_unreadable, data.old_rules]
        choices += [setting.model_dump() for setting in settings]
        folder = self._root / digest([parsers, contents, names, choices])[:32]

        if not self._is_whole(folder):
            lock = FileLock(folder.with_suffix(".lock"))
            try:
                self._together(lambda: self._lock(lock) if self._ranks.is_writer else None)
                if not self._is_whole(folder):  # another job may have built it meanwhile
                    self._build(Path(on_writer(self._ranks, lambda: self._clear(folder))), folder, sources, settings)
            finally:
                lock.release()
        store = Store.open(folder, [source.path for source in sources], contents, data.keep_unconverged)
        store.assign_heads([head_for(path, data) for path in store.paths], data.use_head_key, usual_head)
        store.assign_weights([weight_for(path, data) for path in store.paths], data.config_type_weights)
        return store

    def _sources(self, patterns: Sequence[str]) -> tuple[list[Source], str]:
        """As the writer sees them, with a digest of the code that will parse them."""

        def look() -> Any:
            found = find_sources(patterns)
            listing = [(str(s.path), s.size, list(map(str, s.members)), s.packages) for s in found]
            return listing, _parsers({package for source in found for package in source.packages})

        listing, parsers = on_writer(self._ranks, look)
        return [Source(Path(path), size, list(map(Path, files)), used) for path, size, files, used in listing], parsers

    def _is_whole(self, folder: Path) -> bool:
        return all(self._together(lambda: _can_see(folder) and share_is_whole(folder, self._ranks, self._heartbeat)))

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `work`. If one rank is interrupted, all are."""
        try:
            outcome = {"result": work()}
        except Interruption as interruption:
            outcome = {"reason": str(interruption)}
        outcomes = self._ranks.gather(outcome)
        if reasons := [outcome["reason"] for outcome in outcomes if "reason" in outcome]:
            raise Interruption(reasons[0])
        return [outcome["result"] for outcome in outcomes]

    def _hashes(self, sources: list[Source]) -> list[list[str]]:
        """Of content, since size and modification time miss an edit."""
        blocks = [(number, *block) for number, source in enumerate(sources) for block in hash_blocks(source)]

        def hash_share() -> Iterator[tuple[int, str]]:
            for place in self._ranks.share(np.ones(len(blocks))).tolist():
                self._heartbeat()
                yield place, hash_block(*blocks[place][1:])

        by_source = defaultdict(list)
        for place, sha256 in sorted(item for part in self._together(lambda: list(hash_share())) for item in part):
            by_source[blocks[place][0]].append(sha256)
        return [by_source[number] for number in range(len(sources))]

    def _lock(self, lock: FileLock) -> None:
        with self._writable():
            self._root.mkdir(parents=True, exist_ok=True)
            if not lock.acquire(wait=0):
                log.info("Another job is preparing the same data. Waiting for it.")
                while not lock.acquire(wait=1):
                    self._heartbeat()

    def _clear(self, folder: Path) -> str:
        """Remove what is left of an earlier store or build, and return a new build directory."""
        if folder.exists() and not share_is_whole(folder, SingleProcess(), lambda: None):
            log.warning("The prepared data in %s is damaged, so it is prepared again.", folder)
        elif folder.exists():  # the writer finds it whole, and another rank does not
            raise self._not_shared()
        with self._writable():
            for leftover in (folder, *self._root.glob(f"{folder.name}.*{PARTIAL_SUFFIX}")):
                shutil.rmtree(leftover, ignore_errors=True)
            (build_directory := folder.with_suffix(f".{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")).mkdir()
        return str(build_directory)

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
                parts = self._together(lambda: self._parse_share(build_directory, pieces, sources, settings))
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
                path = sources[piece.source].path
                result = parse_piece(
                    path, piece.span, settings[piece.source], self._cutoff, self._data.keep_unconverged, tables, count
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


def _parsers(packages: set[str]) -> str:
    """Stands for all that decides a store apart from its files: our own source, and other parsers' versions."""
    here = Path(__file__).parent
    ours = [path.read_bytes().hex() for path in (*sorted(here.rglob("*.py")), here.parent / "config/units.py")]
    theirs = [[found.version for found in metadata.distributions(name=name)] for name in sorted({"vesin", *packages})]
    return digest([ours, theirs, repr(TARGETS)])


def _can_see(path: Path) -> bool:
    try:
        return path in path.parent.iterdir()  # listing makes NFS forget that the name was absent
    except OSError:
        return False
