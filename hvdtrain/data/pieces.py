"""Parsing one piece of input into rows of the store. Pieces are the unit of work that ranks share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data import readers
from hvdtrain.data.frames import FrameError
from hvdtrain.data.labels import Labeller
from hvdtrain.data.neighbours import pair_distances
from hvdtrain.data.readers.extxyz import can_split
from hvdtrain.data.sources import Source
from hvdtrain.data.store import INDEX_ROW, table_rows

OVERLAP_DISTANCE = 0.05  # Å
_LARGEST_PIECE = 16_000_000  # bytes
_SMALLEST_PIECE = 250_000
_PIECES_PER_RANK = 8
_ROWS_PER_WRITE = 256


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
        for raw in readers.read(path, settings, span):
            frame = labeller.interpret(raw)
            distances = pair_distances(frame.positions, frame.cell, frame.pbc, cutoff)
            if (closest := distances.min(initial=np.inf)) < OVERLAP_DISTANCE:
                raise FrameError(
                    f"two atoms overlap, {closest:.3f} Å apart. Remove the frame, or check its cell and "
                    "data.units.length."
                )
            config_type = config_types.setdefault(frame.config_type, len(config_types))
            row, numbers, atoms = table_rows(frame, distances, config_type)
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
