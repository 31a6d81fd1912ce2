"""Building a store with all ranks, of which each parses a share of the input."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.config.schema import DataConfig, ReadingConfig
from hvdtrain.data.reading.sources import Source
from hvdtrain.data.store.joining import join_into_store
from hvdtrain.data.store.parsing import FileSlice, cut_into_slices, parse_slice
from hvdtrain.data.store.tables import TABLES
from hvdtrain.runtime.agreement import together
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import explained_write
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks, on_writer


@dataclass(frozen=True)
class StoreBuilder:
    """The files and settings that make the store in `folder`."""

    folder: Path
    sources: list[Source]
    settings: list[ReadingConfig]  # by source
    data: DataConfig
    cutoff: float
    heartbeat: Callable[[], None]

    def build(self, directory: Path, ranks: Ranks) -> None:
        """Parse the files in `directory`, which all ranks can see, and make the store. Every rank must call this."""
        slices = cut_into_slices(self.sources, workers=ranks.size)
        with explained_write(directory):
            shares = together(ranks, lambda: self._parse_share(directory, slices, ranks))
        results: dict[int, dict[str, Any]] = {}
        for share in shares:
            results.update(share)
        unreadable = self._unreadable(slices, results)
        files = len(self.sources)
        on_writer(ranks, lambda: join_into_store(directory, self.folder, slices, results, files, unreadable))

    def _parse_share(self, directory: Path, slices: list[FileSlice], ranks: Ranks) -> list[tuple[int, dict[str, Any]]]:
        """Parse this rank's slices into tables of its own, and return each slice's place and result."""
        places = ranks.share(np.array([file_slice.size for file_slice in slices])).tolist()
        total_bytes = sum(slices[place].size for place in places)
        part = uuid.uuid4().hex
        results = []
        with ExitStack() as stack:
            progress = stack.enter_context(Progress("Preparing data", total_bytes, ranks.size))
            tables = {name: stack.enter_context((directory / f"{part}.{name}").open("wb")) for name in TABLES}
            frames = 0

            def count(new_frames: int) -> None:
                nonlocal frames
                frames += new_frames
                progress.advance(0, f"{frames:,} frames read by this process")
                self.heartbeat()

            for place in places:
                file_slice = slices[place]
                source = self.sources[file_slice.source]
                settings = self.settings[file_slice.source]
                result = parse_slice(
                    source, file_slice.span, settings, self.cutoff, self.data.keep_unconverged, tables, count
                )
                results.append((place, result | {"part": part}))
                # Every earlier slice is still parsed by its rank, so frames can be counted.
                if "error" in result and not self.data.skip_unreadable:
                    break
                progress.advance(file_slice.size)
        return results

    def _unreadable(self, slices: list[FileSlice], results: dict[int, dict[str, Any]]) -> dict[int, str]:
        """Return what follows each unreadable file's name in a message. Unless they are skipped, raise the first."""
        sources = self.sources
        last_slices = {file_slice.source: place for place, file_slice in enumerate(slices)}
        frames = [0] * len(sources)
        problems: dict[int, str] = {}
        for place, file_slice in enumerate(slices):
            file = file_slice.source
            frames[file] += results[place]["frames"]
            if "error" in results[place]:
                problems.setdefault(file, f", frame {frames[file]}: {results[place]['error']}")
            elif not frames[file] and place == last_slices[file]:
                problems.setdefault(file, " is empty: it has no frame 0. Remove it from the config.")
            if problems and not self.data.skip_unreadable:
                cure = " `data.skip_unreadable: true` goes on without such files." if len(sources) > 1 else ""
                raise InputError(f"{sources[file].path}{problems[file]}{cure}")
        if len(problems) == len(sources):
            raise InputError(f"No file can be read. {sources[0].path}{problems[0]}")
        return problems
