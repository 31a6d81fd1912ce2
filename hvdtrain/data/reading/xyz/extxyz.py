"""Extended XYZ in all its dialects. A large plain file can be read in pieces, one for each rank."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from ase.data import atomic_numbers

from hvdtrain.data.reading import opening
from hvdtrain.data.reading.file_format import FileFormat
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import MAX_ATOMS, RawFrame, split_numbers
from hvdtrain.data.reading.xyz.header import column_spans, parse_header, take_structure
from hvdtrain.runtime.errors import FrameError

MAX_HEADER_LINE = 16_000_000  # characters; some people keep a Hessian there
MAX_ATOM_LINE = 64_000

_ELEMENTS = {form: z for s, z in atomic_numbers.items() if z for form in (s, s.lower(), s.upper())}
_COUNT_LINE = re.compile(rb"\s*\d+\s*")
_BLANK = " \t\r\n\ufeff\x1a\xa0"  # a byte order mark can follow a concatenation, and Ctrl-Z ends DOS files


def read(path: Path, span: tuple[int, int] | None = None) -> Iterator[RawFrame]:
    with ExitStack() as stack:
        stream = stack.enter_context(opening.open_bytes(path))
        if span is not None:
            start = _frame_start(stream, span[0], give_up=span[1])
            if start >= span[1]:
                return
            stream = io.BufferedReader(_Window(stream, start, _frame_start(stream, span[1])))
        text = stack.enter_context(opening.as_text(stream))
        while line := text.readline(MAX_ATOM_LINE):
            if count := line.strip(_BLANK):
                yield _read_frame(text, _atom_count(count))


class _Window(io.RawIOBase):
    """A range of a file's bytes."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        file.seek(start)
        self._file, self._left = file, end - start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer), self._left))
        buffer[: len(content)] = content
        self._left -= len(content)
        return len(content)


def _frame_start(file: IO[bytes], offset: int, give_up: float = float("inf")) -> int:
    """The first line at or after `offset` that is a lone integer before a line with "=", or else the end.

    No other line of a frame looks like that, and the neighbouring piece finds the same place. In UTF-16 no line
    does, so the first piece reads the whole file.
    """
    if offset == 0:
        return 0
    file.seek(offset - 1)
    whole_line = file.readline(MAX_HEADER_LINE).endswith(b"\n")
    candidate, blank_bytes = None, 0
    while line := file.readline(MAX_HEADER_LINE):
        blank_bytes = opening.blank_bytes_after(line, blank_bytes)
        if candidate is not None and b"=" in line:
            return candidate
        start = file.tell() - len(line)
        if start >= give_up:
            break
        candidate = start if whole_line and _COUNT_LINE.fullmatch(line) else None
        whole_line = line.endswith(b"\n")
    return file.tell()


def _atom_count(text: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,30}", text):
        raise FrameError(
            f"it should start with its number of atoms, but starts with {text[:60]!r}. Remove that line, or "
            "correct the atom count of the frame before."
        )
    if not 0 < int(text) <= MAX_ATOMS:
        raise FrameError(f"it claims {int(text):,} atoms, and a frame may have from 1 to {MAX_ATOMS:,}. Correct that.")
    return int(text)


def _read_frame(text: IO[str], count: int) -> RawFrame:
    header = text.readline(MAX_HEADER_LINE)
    if len(header) == MAX_HEADER_LINE:
        raise FrameError(f"its comment line is over {MAX_HEADER_LINE:,} characters long. Shorten it.")
    if not header.endswith("\n"):
        raise _cut_short(0, count)
    values = parse_header(header)
    cell, pbc, properties = take_structure(values)
    spans = column_spans(properties)
    width = max(end for _, end in spans.values())

    rows = []
    for atom in range(count):
        line = text.readline(MAX_ATOM_LINE)
        rows.append(row := line.split())
        if len(row) != width or len(line) == MAX_ATOM_LINE:
            raise _wrong_line(line, atom, count, width)
    columns = list(zip(*rows, strict=True))
    findings = [] if line[-1].isspace() else [_check_unfinished_line(columns[-1])]

    by_name = {name.lower(): name for name in spans}
    arrays: dict[str, Any] = {name: _table(columns[start:end]) for name, (start, end) in spans.items()}
    positions = arrays.pop(by_name.get("pos") or by_name.get("positions", ""), None)
    if not isinstance(positions, np.ndarray):
        shown = "are missing from Properties" if positions is None else f"are not three numbers: {_odd(positions)}"
        raise FrameError(f"its positions {shown}. Correct that.")
    numbers = _atomic_numbers(arrays.pop(by_name.get("species", ""), None), arrays.pop(by_name.get("z", ""), None))
    return RawFrame(numbers, positions, cell, pbc, values, arrays, findings=findings)


def _table(columns: Sequence[tuple[str, ...]]) -> Any:
    """Vectors become numbers. All else stays text, so that a column nobody uses cannot cause a refusal."""
    if len(columns) != 3:
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    try:
        return np.fromiter(map(float, chain(*columns)), float, 3 * len(columns[0])).reshape(3, -1).T
    except ValueError:
        try:
            return np.array([[_number(word) for word in column] for column in columns]).T
        except ValueError:
            return list(zip(*columns, strict=True))


def _number(word: str) -> float:
    (number,) = split_numbers(word)
    return float(number)


def _odd(rows: Sequence[Sequence[str]]) -> str:
    odd = (row for row in rows if not isinstance(_table([(word,) for word in row]), np.ndarray))
    return repr(" ".join(next(odd))[:80])


def _atomic_numbers(symbols: Sequence[str] | None, numbers: Sequence[str] | None) -> np.ndarray:
    """A column of atomic numbers wins, as in ASE: beside it, species may be names such as CA for a carbon."""
    if numbers is not None and all(isinstance(z, str) and re.fullmatch("[0-9]{1,3}", z) for z in numbers):
        return np.array(numbers, dtype=int)
    if symbols is None:
        raise FrameError("Properties must have species:S:1, or atomic numbers as Z:I:1. Correct that.")
    try:
        return np.array([_ELEMENTS[symbol] for symbol in symbols])
    except KeyError as error:
        raise FrameError(
            f"the species {error.args[0]!r:.40} is no chemical symbol. Write symbols, or add a column Z:I:1 of "
            "atomic numbers."
        ) from None


def _cut_short(found: int, count: int) -> FrameError:
    return FrameError(f"the file is cut short, after {found} of {count} atoms. Remove this frame, or copy it again.")


def _wrong_line(line: str, atom: int, count: int, width: int) -> FrameError:
    if len(line) == MAX_ATOM_LINE:
        return FrameError(f"the line of atom {atom} is over {MAX_ATOM_LINE:,} characters long. Shorten it.")
    if not line.endswith("\n") and len(line.split()) < width:
        return _cut_short(atom, count)
    return FrameError(
        f"the line of atom {atom} of {count} has {len(line.split())} columns, but Properties declares {width}: "
        f"{line.strip()[:80]!r}. Correct the line, the atom count or Properties."
    )


def _check_unfinished_line(column: Sequence[str]) -> Finding:
    """A file without a final newline may have been cut inside its last number."""
    *others, last = (len(word.partition(".")[2]) for word in column)
    if len(set(others)) == 1 and last < others[0] and others[0] >= 4:
        raise FrameError(
            f"the file seems cut short inside its last number, {column[-1]}. Remove this frame, or end the file "
            "with a newline if it is whole."
        )
    return Finding(Kind.NOTE, "end the file without a newline; check that the last number is whole")


FORMAT = FileFormat(
    "extended XYZ",
    lambda head: re.match(r"\s*\+?\d+[ \t]*(\r|\n|\Z)", head.text),
    lambda path, settings: read(path),
    order=10,
    file_names=r"\.(ext)?xyz$",
    distinctive=False,  # other files also start with a lone number
)
