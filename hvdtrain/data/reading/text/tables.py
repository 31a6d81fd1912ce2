"""Lines of words and tables of numbers, for the formats that are made of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hvdtrain.data.reading.frames import MAX_ATOMS, split_numbers
from hvdtrain.data.reading.opening import open_text
from hvdtrain.runtime.errors import FrameError

_LONGEST_LINE = 100_000  # characters
_MOST_LINES = MAX_ATOMS + 10_000  # of one frame


def lines_of(path: Path) -> Iterator[str]:
    """Those that are not blank."""
    with open_text(path) as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise FrameError(f"a line is longer than {_LONGEST_LINE:,} characters. Write the file again.")
            if not line.isspace():
                yield line


def lines_until(last: str, first: str, lines: Iterator[str]) -> Iterator[list[str]]:
    """The words of a frame that has begun with the keyword `first`, up to the keyword `last`."""
    for count, line in enumerate(lines):
        if count > _MOST_LINES:
            raise FrameError(f"it has more than {MAX_ATOMS:,} atoms, the most that a frame may have. Remove it.")
        if words := line.partition("#")[0].split():
            if words[0] == last:
                return
            if words[0] == first:
                break
            yield words
    raise FrameError(f"it is cut short before its line `{last}`. Remove this frame.")


def require_width(name: str, rows: Sequence[Sequence[str]], width: int) -> None:
    for row in rows:
        if len(row) != width:
            raise FrameError(
                f"a line of {name} has {len(row)} values, not {width}: {' '.join(row)!r:.100}. Correct it, or remove "
                "the frame if the file is cut short."
            )


def table(name: str, rows: Sequence[Sequence[str]], width: int) -> np.ndarray:
    require_width(name, rows, width)
    try:
        return np.array(split_numbers(" ".join(map(" ".join, rows))), dtype=float).reshape(len(rows), width)
    except ValueError as error:
        raise FrameError(f"{name} is not numeric ({error!s:.100}). Correct it.") from None


def columns(names: Sequence[str], header: Sequence[str], rows: Sequence[Sequence[str]]) -> np.ndarray | None:
    """Those of these names, if there is any."""
    if not any(name in header for name in names):
        return None
    if missing := [name for name in names if name not in header]:
        raise FrameError(f"it has only some of the columns {' '.join(names)}. Write it again with {missing[0]}.")
    places = list(map(header.index, names))
    return table(" ".join(names), [[row[place] for place in places] for row in rows], len(names))
