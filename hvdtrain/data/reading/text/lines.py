"""Walking through the lines of a text file, and reading the numbers that a Fortran program printed in them."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from hvdtrain.data.reading import opening
from hvdtrain.data.reading.frames import MAX_ATOMS
from hvdtrain.runtime.errors import FrameError

_LONGEST_LINE = 1_000_000  # characters that are read at once
_LONGEST_DATA_LINE = 100_000  # characters
_LONGEST_HEADING = 8  # lines between the title of a table and its first row
_NUMBER = re.compile(r"[-+]?\d*\.\d+(?:[EeDd][-+]?\d+)?|[-+]?\d+\.(?!\d)|NaN|[-+]?Inf")
_TOUCHING = re.compile(r"\.\d+\.(\d+)(?![\d.])")
_LAST_TWO_NUMBERS = re.compile(r"\.(\d+)[^.]*\.(\d+)\s*$")


class CutShort(FrameError):
    """The file ends inside a frame."""


class Lines:
    """A file's lines, counted, so that an error can say where the whole frames end."""

    def __init__(self, text: IO[str]) -> None:
        self._source = iter(partial(text.readline, _LONGEST_LINE), "")
        self._is_put_back = False
        self.line = ""
        self.number = 0
        self.last_complete_frame = 0  # the number of the line in which it ends

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        if not self._is_put_back:
            self.line = next(self._source)
            self.number += 1
        self._is_put_back = False
        return self.line

    def not_blank(self) -> Iterator[str]:
        """Yield the lines of a data set that are not blank. A line that is too long to be data is refused."""
        for line in self._source:  # not through `__next__`, which would slow a large data set down
            self.line = line
            self.number += 1
            if len(line) >= _LONGEST_DATA_LINE:
                raise FrameError(f"a line is longer than {_LONGEST_DATA_LINE:,} characters. Write the file again.")
            if not line.isspace():
                yield line

    def marks(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        """Yield the group's name and the line, for each line that starts with one of the pattern's named groups."""
        for line in self:
            if line == "\n":
                continue
            if match := pattern.match(line.lstrip(" \ufeff")):
                yield match.lastgroup or "", line

    def take(self) -> str:
        """Return the next line, which a frame needs, so the file must not end before or in it."""
        if next(self, None) is None:
            raise self.cut_short()
        return self.complete()

    def complete(self) -> str:
        """Return the current line, unless the file ends in the middle of it.

        A last line without a newline is complete if its last two numbers have as many decimals as each other.
        """
        if not self.line.endswith("\n"):
            decimals = _LAST_TWO_NUMBERS.search(self.line)
            if not decimals or len(decimals[1]) != len(decimals[2]):
                raise self.cut_short()
        return self.line

    def until(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """Skip a table's heading, and return the match of its first row."""
        for _ in range(_LONGEST_HEADING):
            if match := pattern.match(self.take()):
                return match
        raise ValueError("no row")

    def rows(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        """Return the matches of all rows of a table of unknown length, after its heading."""
        rows = [self.until(pattern)]
        while match := pattern.match(self.take()):
            rows.append(match)
        self._is_put_back = True
        return rows

    def peek(self) -> str:
        """Return the next line, which stays to be read, or an empty text at the end of the file."""
        line = next(self, "")
        self._is_put_back = bool(line)
        return line

    def table(self, rows: int, columns: int = 3) -> np.ndarray:
        """Return the first numbers of each of the next lines, with the shape (rows, columns)."""
        return np.array([numbers(self.take(), columns) for _ in range(rows)])

    def cut_short(self) -> CutShort:
        """Return the error for a file that ends inside a frame."""
        return CutShort(f"the file is cut short. {self._cure()}")

    def damaged(self, name: str) -> FrameError:
        """Return the error for a current line that the program `name` cannot have written."""
        if not self.line.endswith("\n"):
            return self.cut_short()
        return FrameError(
            f"line {self.number:,} is not what {name} writes there: {self.line.strip()!r:.80}. {self._cure()}"
        )

    def _cure(self) -> str:
        if not self.last_complete_frame:
            return "No frame before that is whole, so copy the file again, repeat the calculation or leave it out."
        command = f"head -n {self.last_complete_frame} FILE > whole"
        return f"Keep its whole frames with `{command}`, after unpacking it if it is compressed."


@contextmanager
def lines_of(path: Path, program: str) -> Iterator[Lines]:
    """Open a file's lines. A ValueError or IndexError inside the block is reported as damage in the current line."""
    with opening.open_text(path) as text:
        lines = Lines(text)
        try:
            yield lines
        except (ValueError, IndexError):
            raise lines.damaged(program) from None


def numbers(text: str, count: int | None = None) -> list[float]:
    """Return the first `count` decimal numbers, even if they touch. From asterisks on, they are infinite."""
    readable, asterisk, _ = text.partition("*")
    if match := _TOUCHING.search(readable):
        decimals = len(match[1])  # the last of the touching numbers shows how many each has
        readable = re.sub(rf"\.\d{{{decimals}}}(?=\d+\.)", r"\g<0> ", readable)
    values = [float(word.replace("D", "e").replace("d", "e")) for word in _NUMBER.findall(readable)]
    if count is None:
        return values
    if len(values) < count and not asterisk:
        raise ValueError(text)
    return values[:count] + [math.inf] * (count - len(values))


def last_number(line: str) -> float:
    """Return the number after the last equals sign."""
    return numbers(line.rpartition("=")[2], 1)[0]


def atom_count(text: str) -> int:
    """Return a number of atoms, or raise ValueError if no frame can have so many."""
    count = int(text)
    if not 0 < count <= MAX_ATOMS:
        raise ValueError(text)
    return count
