"""Parsing one piece of input into rows of the store. Pieces are the unit of work that ranks share."""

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
from hvdtrain.data.store.tables import NAMED_COLUMNS, table_rows
from hvdtrain.geometry.neighbours import edges_and_closest_pair
from hvdtrain.runtime.errors import FrameError

OVERLAP_DISTANCE = 0.05  # Å
_LARGEST_PIECE = 16_000_000  # bytes
_SMALLEST_PIECE = 250_000
_PIECES_PER_RANK = 8
_FRAMES_PER_BURST = 64

T = TypeVar("T")


@dataclass(frozen=True)
class Piece:
    source: int
    size: int
    span: tuple[int, int] | None = None  # bytes of the file; None for all of it


def cut_into_pieces(sources: list[Source], workers: int) -> list[Piece]:
    even = sum(source.size for source in sources) // (workers * _PIECES_PER_RANK)
    target = min(max(even, _SMALLEST_PIECE), _LARGEST_PIECE)
    pieces = []
    for number, source in enumerate(sources):
        if source.size <= target or not formats.can_split(source.path):
            pieces.append(Piece(number, source.size))
            continue
        count = workers * math.ceil(source.size / target / workers)
        cuts = [source.size * part // count for part in range(count + 1)]
        pieces += [Piece(number, end - start, (start, end)) for start, end in pairwise(cuts)]
    return pieces


def parse_piece(
    source: Source,
    span: tuple[int, int] | None,
    settings: ReadingConfig,
    cutoff: float,
    keep_unconverged: bool,
    tables: Mapping[str, BinaryIO],
    on_progress: Callable[[int], None],
) -> dict[str, Any]:
    """Append the piece's frames to `tables`, and describe what was written or what went wrong."""
    labeller = Labeller(settings, keep_unconverged)
    starts = {name: table.tell() for name, table in tables.items()}
    names: dict[str, dict[str, int]] = {column: {} for column in NAMED_COLUMNS}
    frames = 0
    try:
        others = [member for member in source.members if member != source.path]
        read = repeats.marked(source.path, formats.read(source.path, settings, span), others)
        # Each stage takes many frames in a row, which keeps the CPU's caches warm.
        raws = chain.from_iterable(_bursts(read))
        interpreted = chain.from_iterable(_bursts(map(labeller.interpret, raws)))
        for burst in _bursts((frame, _neighbours(frame, cutoff)) for frame in interpreted):
            own, neighbours = zip(*burst, strict=True)
            for name, rows in table_rows(own, neighbours, names).items():
                tables[name].write(rows.tobytes())
            frames += len(burst)
            on_progress(len(burst))
    except FrameError as error:
        return {"frames": frames, "error": str(error)}
    return {
        "frames": frames,
        "spans": {name: (starts[name], table.tell()) for name, table in tables.items()},
        "names": {column: list(known) for column, known in names.items()},
        "notes": labeller.notes(),
    }


def _neighbours(frame: Frame, cutoff: float) -> tuple[int, float]:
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
        yield from filter(None, [burst])
        raise
    yield from filter(None, [burst])
