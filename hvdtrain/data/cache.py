"""Finding a prepared store by content and settings, or building it with all ranks."""

import hashlib
import json
import logging
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain import __version__
from hvdtrain.config.schema import DataConfig, ReadingConfig
from hvdtrain.data.pieces import Piece, cut_into_pieces, parse_piece
from hvdtrain.data.sources import Source, find_sources, hash_block, hash_blocks, settings_for
from hvdtrain.data.store import INDEX_ROW, STORE_VERSION, TABLES, Store, is_whole
from hvdtrain.runtime.errors import InputError, Interruption
from hvdtrain.runtime.files import PARTIAL_SUFFIX, FileLock, cache_folder, explained_write, flush_to_disk, user_path
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.targets import TARGETS

log = logging.getLogger(__name__)

_COPY_BYTES = INDEX_ROW.itemsize * 16_384


class DataCache:
    def __init__(
        self, data: DataConfig, cutoff: float, ranks: Ranks, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        """`heartbeat` is called often during long work, and may raise Interruption."""
        self._data, self._cutoff, self._ranks, self._heartbeat = data, cutoff, ranks, heartbeat
        self._root = user_path(data.cache) if data.cache else cache_folder("data")

    def open(self, patterns: Sequence[str]) -> Store:
        """The frames of these files. Every rank must call this."""
        listing = on_writer(self._ranks, lambda: [(str(s.path), s.size) for s in find_sources(patterns)])
        sources = [Source(Path(path), size) for path, size in listing]
        names = [[member.name for member, _ in hash_blocks(source)] for source in sources if source.path.is_dir()]
        settings = [settings_for(source.path, self._data) for source in sources]
        contents = self._digests(sources)
        recipe = [
            STORE_VERSION,
            __version__,
            repr(TARGETS),
            self._cutoff,
            contents,
            names,
            [s.model_dump() for s in settings],
        ]
        folder = self._root / _digest(recipe)[:32]

        lock = FileLock(folder.with_suffix(".lock"))
        try:
            if build_directory := self._together(lambda: self._ranks.is_writer and self._claim(folder, lock))[0]:
                self._build(Path(build_directory), folder, sources, settings)
        finally:
            lock.release()
        if not is_whole(folder):
            raise self._not_shared()
        return Store(folder, [source.path for source in sources], _digest(contents))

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

    def _digests(self, sources: list[Source]) -> list[str]:
        """Of content, since size and modification time miss an edit."""
        blocks = [(number, *block) for number, source in enumerate(sources) for block in hash_blocks(source)]

        def hash_share() -> Iterator[tuple[int, str]]:
            for place in self._ranks.share(np.ones(len(blocks))).tolist():
                self._heartbeat()
                yield place, hash_block(*blocks[place][1:])

        by_source = defaultdict(list)
        for place, digest in sorted(item for part in self._together(lambda: list(hash_share())) for item in part):
            by_source[blocks[place][0]].append(digest)
        return [_digest(by_source[number]) for number in range(len(sources))]

    def _claim(self, folder: Path, lock: FileLock) -> str | None:
        """A new folder to build in, or None if the store exists, perhaps thanks to another job."""
        if is_whole(folder):
            return None
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            if not lock.acquire(wait=0):
                log.info("Another job is preparing the same data. Waiting for it.")
                while not lock.acquire(wait=1):
                    self._heartbeat()
            if is_whole(folder):
                return None
            for leftover in (folder, *self._root.glob(f"{folder.name}.*{PARTIAL_SUFFIX}")):
                shutil.rmtree(leftover, ignore_errors=True)
            build_directory = folder.with_suffix(f".{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
            build_directory.mkdir()
        except OSError as error:
            raise InputError(
                f"Cannot write prepared data in {self._root}: {error.strerror}. Set data.cache to a writable folder."
            ) from None
        return str(build_directory)

    def _build(self, build_directory: Path, folder: Path, sources: list[Source], settings: list[ReadingConfig]) -> None:
        try:
            visible = self._ranks.gather(_can_see(build_directory))
            if not all(visible):
                raise self._not_shared()
            pieces = cut_into_pieces(sources, workers=len(visible))
            with explained_write(build_directory):
                parts = self._together(lambda: self._parse_share(build_directory, pieces, sources, settings))
            results = {place: result for part in parts for place, result in part}
            _raise_first_error(pieces, results, sources)
            on_writer(self._ranks, lambda: _publish(build_directory, folder, pieces, results, len(sources)))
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
                result = parse_piece(path, piece.span, settings[piece.source], self._cutoff, tables, count)
                results.append((place, result | {"part": part}))
                if "error" in result:  # every earlier piece is still parsed by its rank, so frames can be counted
                    break
                progress.advance(piece.size)
        return results

    def _not_shared(self) -> InputError:
        return InputError(f"Not every rank can see {self._root}. Set data.cache to a folder that all nodes share.")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _can_see(path: Path) -> bool:
    try:
        return path in path.parent.iterdir()  # listing makes NFS forget that the name was absent
    except OSError:
        return False


def _raise_first_error(pieces: list[Piece], results: dict[int, dict[str, Any]], sources: list[Source]) -> None:
    frames: Counter[int] = Counter()
    for place, piece in enumerate(pieces):
        frames[piece.source] += results[place]["frames"]
        if "error" in results[place]:
            raise InputError(f"{sources[piece.source].path}, frame {frames[piece.source]}: {results[place]['error']}")
    for number, source in enumerate(sources):
        if not frames[number]:
            raise InputError(f"{source.path} is empty: it has no frame 0. Remove it from the config.")


def _publish(
    build_directory: Path, folder: Path, pieces: list[Piece], results: dict[int, dict[str, Any]], files: int
) -> None:
    """Join the ranks' parts in input order, so that the store is the same whoever parsed what."""
    frames = [0] * files
    notes: list[dict[str, Counter[str]]] = [defaultdict(Counter) for _ in range(files)]
    config_types: dict[str, int] = {}
    atoms = 0
    finished = build_directory / "store"
    with explained_write(folder), ExitStack() as stack:
        finished.mkdir()
        tables = {name: stack.enter_context((finished / f"{name}.bin").open("wb")) for name in TABLES}
        for place, piece in enumerate(pieces):
            result = results[place]
            frames[piece.source] += result["frames"]
            for topic, counts in result["notes"].items():
                notes[piece.source][topic].update(counts)
            renumbered = np.array([config_types.setdefault(n, len(config_types)) for n in result["config_types"]])
            for name, (start, end) in result["spans"].items():
                with (build_directory / f"{result['part']}.{name}").open("rb") as part:
                    part.seek(start)
                    for offset in range(start, end, _COPY_BYTES):
                        block = bytearray(part.read(min(_COPY_BYTES, end - offset)))
                        if name == "index":
                            rows = np.frombuffer(block, dtype=INDEX_ROW)
                            rows["config_type"] = renumbered[rows["config_type"]]
                            rows["first_atom"] = atoms + np.cumsum(rows["atoms"]) - rows["atoms"]
                            atoms += int(rows["atoms"].sum())
                        tables[name].write(block)
        stack.close()
        sizes = {"index": sum(frames), "numbers": atoms, "atoms": atoms}
        about = {"rows": sizes, "frames": frames, "config_types": list(config_types), "notes": notes}
        (finished / "about.json").write_text(json.dumps(about))
        for path in (*finished.iterdir(), finished):
            flush_to_disk(path)
        finished.rename(folder)
