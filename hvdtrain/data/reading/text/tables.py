"""Rows of words as tables of numbers, for the data sets that are made of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from hvdtrain.data.reading.frames import MAX_ATOMS, split_numbers
from hvdtrain.runtime.errors import FrameError

_MOST_LINES = MAX_ATOMS + 10_000  # of one frame


def frame_rows(lines: Iterator[str], begin: str, end: str) -> Iterator[list[str]]:
    """Yield the words of each line, without comments, of a frame that has begun, up to the keyword `end`."""
    for count, line in enumerate(lines):
        if count > _MOST_LINES:
            raise FrameError(f"it has more than {MAX_ATOMS:,} atoms, the most that a frame may have. Remove it.")
        words = line.partition("#")[0].split()
        if not words:
            continue
        if words[0] == end:
            return
        if words[0] == begin:
            break
        yield words
    raise FrameError(f"it is cut short before its line `{end}`. Remove this frame.")


def require_width(name: str, rows: Sequence[Sequence[str]], width: int) -> None:
    """Refuse the table `name` unless each of its rows has `width` words."""
    for row in rows:
        if len(row) != width:
            raise FrameError(
                f"a line of {name} has {len(row)} values, not {width}: {' '.join(row)!r:.100}. Correct it, or remove "
                "the frame if the file is cut short."
            )


def table(name: str, rows: Sequence[Sequence[str]], width: int) -> np.ndarray:
    """Return rows of words as numbers, with the shape (rows, width). Messages call the table `name`."""
    require_width(name, rows, width)
    text = " ".join(map(" ".join, rows))
    try:
        return np.array(split_numbers(text), dtype=float).reshape(len(rows), width)
    except ValueError as error:
        raise FrameError(f"{name} is not numeric ({error!s:.100}). Correct it.") from None


def columns(names: Sequence[str], header: Sequence[str], rows: Sequence[Sequence[str]]) -> np.ndarray | None:
    """Return the columns of these names as numbers, or None if the header has none of them."""
    missing = [name for name in names if name not in header]
    if len(missing) == len(names):
        return None
    if missing:
        raise FrameError(f"it has only some of the columns {' '.join(names)}. Write it again with {missing[0]}.")
    places = [header.index(name) for name in names]
    selected = []
    for row in rows:
        selected.append([row[place] for place in places])
    return table(" ".join(names), selected, len(names))
