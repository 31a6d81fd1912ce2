"""Parsing one piece of input into rows of the store. Pieces are the unit of work that ranks share."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data import readers
from hvdtrain.data.frames import Frame, FrameError
from hvdtrain.data.labels import Labeller
from hvdtrain.data.neighbours import edges_and_closest_pair
from hvdtrain.data.readers.extxyz import can_split
from hvdtrain.data.sources import Source
from hvdtrain.data.store import INDEX_ROW, table_rows

OVERLAP_DISTANCE = 0.05  # Å
_LARGEST_PIECE = 16_000_000  # bytes
_SMALLEST_PIECE = 250_000
_PIECES_PER_RANK = 8
_ROWS_PER_WRITE = 256
_FRAMES_PER_BURST = 32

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
        if source.size <= target or not can_split(source.path):
            pieces.append(Piece(number, source.size))
            continue
        count = workers * math.ceil(source.size / target / workers)
        cuts = [source.size * part // count for part in range(count + 1)]
        pieces += [Piece(number, end - start, (start, end)) for start, end in pairwise(cuts)]
    return pieces


def parse_piece(
    path: Path,
    span: tuple[int, int] | None,
    settings: ReadingConfig,
    cutoff: float,
    tables: Mapping[str, BinaryIO],
    on_progress: Callable[[int], None],
) -> dict[str, Any]:
    """Append the piece's frames to `tables`, and describe what was written or what went wrong."""
    labeller = Labeller(settings)
    starts = {name: table.tell() for name, table in tables.items()}
    config_types: dict[str, int] = {}
    rows: list[tuple] = []
    frames = 0

    def write_rows() -> None:
        tables["index"].write(np.array(rows, dtype=INDEX_ROW).tobytes())
        on_progress(len(rows))
        rows.clear()

    try:
        raws = _in_bursts(readers.read(path, settings, span))
        interpreted = _in_bursts(map(labeller.interpret, raws))
        for frame, edges, closest in _in_bursts(_with_neighbours(frame, cutoff) for frame in interpreted):
            config_type = config_types.setdefault(frame.config_type, len(config_types))
            row, numbers, atoms = table_rows(frame, edges, closest, config_type)
            rows.append(row)
            tables["numbers"].write(numbers)
            tables["atoms"].write(atoms)
            frames += 1
            if len(rows) == _ROWS_PER_WRITE:
                write_rows()
    except FrameError as error:
        return {"frames": frames, "error": str(error)}
    write_rows()
    return {
        "frames": frames,
        "spans": {name: (starts[name], table.tell()) for name, table in tables.items()},
        "config_types": list(config_types),
        "notes": labeller.notes(),
    }


def _with_neighbours(frame: Frame, cutoff: float) -> tuple[Frame, int, float]:
    edges, closest = edges_and_closest_pair(frame.positions, frame.cell, frame.pbc, cutoff)
    if closest < OVERLAP_DISTANCE:
        raise FrameError(
            f"two atoms overlap, {closest:.3f} Å apart. Remove the frame, or check its cell and data.units.length."
        )
    return frame, edges, closest


def _in_bursts(items: Iterable[T]) -> Iterator[T]:
    """The same items, and any error in its place. A stage that runs for many frames in a row keeps the CPU's caches."""
    burst: list[T] = []
    try:
        for item in items:
            burst.append(item)
            if len(burst) == _FRAMES_PER_BURST:
                yield from burst
                burst = []
    except FrameError:
        yield from burst
        raise
    yield from burst
