"""Parsing one slice of the input into rows of the store. Slices are the unit of work that ranks share."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, BinaryIO, TypeVar

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats, repeats
from hvdtrain.data.reading.frames import Frame
from hvdtrain.data.reading.labels import Labeller
from hvdtrain.data.reading.sources import Source
from hvdtrain.data.store.tables import Names, table_rows
from hvdtrain.geometry.neighbours import edges_and_closest_pair
from hvdtrain.runtime.errors import FrameError

OVERLAP_DISTANCE = 0.05  # Å
_LARGEST_SLICE = 16_000_000  # bytes
_SMALLEST_SLICE = 250_000
_SLICES_PER_RANK = 8
_FRAMES_PER_BURST = 64

T = TypeVar("T")


@dataclass(frozen=True)
class FileSlice:
    """A whole data file, or a range of its bytes, that one rank parses."""

    source: int  # the file's place in the list of sources
    size: int
    span: tuple[int, int] | None = None  # bytes of the file; None for all of it


def cut_into_slices(sources: list[Source], workers: int) -> list[FileSlice]:
    """Return the slices of all files in order. A large file is cut so that every worker gets as many of its slices."""
    even_size = sum(source.size for source in sources) // (workers * _SLICES_PER_RANK)
    wanted_size = min(max(even_size, _SMALLEST_SLICE), _LARGEST_SLICE)
    slices = []
    for number, source in enumerate(sources):
        if source.size <= wanted_size or not formats.can_split(source.path):
            slices.append(FileSlice(number, source.size))
            continue
        count = workers * math.ceil(source.size / wanted_size / workers)
        cuts = [source.size * part // count for part in range(count + 1)]
        slices += [FileSlice(number, end - start, (start, end)) for start, end in pairwise(cuts)]
    return slices


def parse_slice(
    source: Source,
    span: tuple[int, int] | None,
    settings: ReadingConfig,
    cutoff: float,
    keep_unconverged: bool,
    tables: Mapping[str, BinaryIO],
    on_progress: Callable[[int], None],
) -> dict[str, Any]:
    """Append a slice's frames to `tables`, and describe what was written, as JSON that other ranks can be sent.

    The result has the number of `frames`, and either the `error` that came after them or the `spans` of bytes in each
    table, the `names` of the named columns and the labeller's `notes`.
    """
    labeller = Labeller(settings, keep_unconverged)
    starts = {name: table.tell() for name, table in tables.items()}
    names = Names()
    frames = 0
    try:
        others = [member for member in source.members if member != source.path]
        read = repeats.marked(source.path, formats.read(source.path, settings, span), others)
        # Each stage takes many frames in a row, which keeps the CPU's caches warm.
        raws = chain.from_iterable(_bursts(read))
        interpreted = chain.from_iterable(_bursts(map(labeller.interpret, raws)))
        for burst in _bursts((frame, _neighbours(frame, cutoff)) for frame in interpreted):
            burst_frames, neighbours = zip(*burst, strict=True)
            for name, rows in table_rows(burst_frames, neighbours, names).items():
                tables[name].write(rows.tobytes())
            frames += len(burst)
            on_progress(len(burst))
    except FrameError as error:
        return {"frames": frames, "error": str(error)}
    return {
        "frames": frames,
        "spans": {name: (starts[name], table.tell()) for name, table in tables.items()},
        "names": names.as_lists(),
        "notes": labeller.notes(),
    }


def _neighbours(frame: Frame, cutoff: float) -> tuple[int, float]:
    """Return a frame's number of edges and its shortest distance, and refuse atoms that overlap."""
    edges, closest = edges_and_closest_pair(frame.positions, frame.cell, frame.pbc, cutoff)
    if closest < OVERLAP_DISTANCE and (frame.labels or not frame.unconverged):
        raise FrameError(
            f"two atoms overlap, {closest:.3f} Å apart. Remove the frame, or check its cell and data.units.length."
        )
    return edges, closest


def _bursts(items: Iterable[T]) -> Iterator[list[T]]:
    """The items in lists. An error comes after all the items before it, so that its frame can be counted."""
    burst: list[T] = []
    try:
        for item in items:
            burst.append(item)
            if len(burst) == _FRAMES_PER_BURST:
                yield burst
                burst = []
    except FrameError:
        if burst:
            yield burst
        raise
    if burst:
        yield burst
