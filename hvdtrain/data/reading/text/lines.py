"""Walking through what a Fortran program printed, and turning a step of it into a frame."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from ase.data import atomic_numbers

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import opening
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import MAX_ATOMS, RawFrame
from hvdtrain.runtime.errors import FrameError
from hvdtrain.targets import TARGETS

AFTER_XYZ = 20  # an `order`: the comment line of an XYZ file may well quote a program's banner
PERIODIC = (True, True, True)

_TARGET_NAMES = {target.name for target in TARGETS}
_LONGEST_LINE = 1_000_000
_LONGEST_HEADING = 8  # lines between the title of a table and its first row
_NUMBER = re.compile(r"[-+]?\d*\.\d+(?:[EeDd][-+]?\d+)?|[-+]?\d+\.(?!\d)|NaN|[-+]?Inf")
_TOUCHING = re.compile(r"\.\d+\.(\d+)(?![\d.])")
_LAST_TWO_NUMBERS = re.compile(r"\.(\d+)[^.]*\.(\d+)\s*$")


class CutShort(FrameError):
    """The file ends inside a frame."""


class _Applied(Finding):
    """Something outside the atoms acted on them throughout a run, for which `checked` refuses the file."""


class Lines:
    """A file's lines, counted, so that an error can say where the whole frames end."""

    def __init__(self, text: IO[str]) -> None:
        self._source = iter(partial(text.readline, _LONGEST_LINE), "")
        self._again = False
        self.line = ""
        self.number = 0
        self.whole = 0  # how many lines to keep for the whole frames so far

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        if not self._again:
            self.line = next(self._source)
            self.number += 1
        self._again = False
        return self.line

    def marks(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
        """For each line that starts with one of the pattern's named groups, that name and the line."""
        for line in self:
            if line != "\n" and (found := pattern.match(line.lstrip(" \ufeff"))):
                yield found.lastgroup or "", line

    def take(self) -> str:
        """The next line, which a frame needs."""
        if next(self, None) is None:
            raise self.cut_short()
        return self.complete()

    def complete(self) -> str:
        """The current line, unless the file ends in the middle of it."""
        if not self.line.endswith("\n"):
            decimals = _LAST_TWO_NUMBERS.search(self.line)
            if not decimals or len(decimals[1]) != len(decimals[2]):
                raise self.cut_short()
        return self.line

    def until(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """The first row of a table, past its heading."""
        for _ in range(_LONGEST_HEADING):
            if found := pattern.match(self.take()):
                return found
        raise ValueError("no row")

    def rows(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        """A table of unknown length."""
        rows = [self.until(pattern)]
        while found := pattern.match(self.take()):
            rows.append(found)
        self._again = True
        return rows

    def peek(self) -> str:
        """The next line, which stays to be read; empty at the end of the file."""
        line = next(self, "")
        self._again = bool(line)
        return line

    def table(self, rows: int, columns: int = 3) -> np.ndarray:
        return np.array([numbers(self.take(), columns) for _ in range(rows)])

    def cut_short(self) -> CutShort:
        return CutShort(f"the file is cut short. {self._cure()}")

    def damaged(self, name: str) -> FrameError:
        if not self.line.endswith("\n"):
            return self.cut_short()
        return FrameError(
            f"line {self.number:,} is not what {name} writes there: {self.line.strip()!r:.80}. {self._cure()}"
        )

    def _cure(self) -> str:
        if not self.whole:
            return "No frame before that is whole, so copy the file again, repeat the calculation or leave it out."
        return (
            f"Keep its whole frames with `head -n {self.whole} FILE > whole`, after unpacking it if it is compressed."
        )


@contextmanager
def lines_of(path: Path, program: str) -> Iterator[Lines]:
    """While it is open, a ValueError or IndexError stands for a line that the program cannot have written."""
    with opening.open_text(path) as text:
        lines = Lines(text)
        try:
            yield lines
        except (ValueError, IndexError):
            raise lines.damaged(program) from None


def numbers(text: str, count: int | None = None) -> list[float]:
    """The first `count` decimal numbers, even if they touch. From a field of asterisks on, they are infinite."""
    readable, overflow, _ = text.partition("*")
    if touching := _TOUCHING.search(readable):  # the last of them shows how many decimals each has
        readable = re.sub(rf"\.\d{{{len(touching[1])}}}(?=\d+\.)", r"\g<0> ", readable)
    found = [float(word.replace("D", "e").replace("d", "e")) for word in _NUMBER.findall(readable)]
    if count is None:
        return found
    if len(found) < count and not overflow:
        raise ValueError(text)
    return found[:count] + [math.inf] * (count - len(found))


def last_number(line: str) -> float:
    """The number after the last equals sign."""
    return numbers(line.rpartition("=")[2], 1)[0]


def atom_count(text: str) -> int:
    if not 0 < (count := int(text)) <= MAX_ATOMS:
        raise ValueError(text)
    return count


def element(label: str) -> int:
    """The atomic number for a name such as Fe, FE2, Fe_pv or H1.25."""
    if number := atomic_numbers.get(label[:2].capitalize()) or atomic_numbers.get(label[:1].upper()):
        return number
    raise FrameError(f"the species {label!r:.20} is not named after an element. Start its name with the symbol.")


def step_frame(
    elements: Any,
    positions: np.ndarray,
    cell: np.ndarray,
    pbc: Any = PERIODIC,
    unconverged: bool = False,
    findings: Iterable[Finding] = (),
    **labels: Any,
) -> RawFrame:
    """A frame from labels in eV and Å. Those that are None or overflowed are left out."""
    values = {name: value for name, value in labels.items() if value is not None}
    findings = list(findings)
    overflowed = [name for name, value in values.items() if np.isinf(value).any()]
    for name in overflowed:
        del values[name]
        if not unconverged and name in _TARGET_NAMES:
            text = f"have asterisks for their {name}, too large to be printed, so that label is left out"
            findings.append(Finding(Kind.UNUSABLE_LABEL, text, (name,)))
    arrays = {"forces": values.pop("forces")} if "forces" in values else {}
    return RawFrame(
        np.array(elements, dtype=int),
        positions,
        cell,
        np.array(pbc),
        values,
        arrays,
        standard=True,
        unconverged=unconverged,
        findings=findings,
    )


def applied(influence: str) -> Finding:
    """The finding for a run under a field or forces from outside, such as "an external electric field"."""
    return _Applied(Kind.OTHER_SURFACE, f"were computed with {influence}")


def checked(frames: Iterator[RawFrame], settings: ReadingConfig, problem: str) -> Iterator[RawFrame]:
    """A file's frames. It is refused with `problem` if it has none, and also if anything was `applied` to them."""
    for frame in at_least_one(frames, problem):
        influences = [finding.text for finding in frame.findings if isinstance(finding, _Applied)]
        if influences and not settings.old_rules:
            raise FrameError(
                f"its energy and forces {influences[0]}, so they do not follow from the atoms alone, which are all "
                "that a model sees. Compute these structures again without that, or leave the file out."
            )
        yield frame


def at_least_one(frames: Iterator[RawFrame], problem: str) -> Iterator[RawFrame]:
    if (first := next(frames, None)) is None:
        raise FrameError(problem)
    yield first
    yield from frames
