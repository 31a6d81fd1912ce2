"""Extended XYZ in all its dialects. A large plain file can be read in pieces, one for each rank."""

import re
from collections.abc import Iterator, Sequence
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

_ELEMENTS = {symbol: number for symbol, number in atomic_numbers.items() if number}
_ELEMENTS |= {symbol.lower(): number for symbol, number in _ELEMENTS.items()}
_ELEMENTS |= {symbol.upper(): number for symbol, number in _ELEMENTS.items()}
_COUNT_LINE = re.compile(rb"\s*\d+\s*")
_BLANK = " \t\r\n\ufeff\x1a\xa0"  # a byte order mark can follow a concatenation, and Ctrl-Z ends DOS files


def read(path: Path, span: tuple[int, int] | None = None) -> Iterator[RawFrame]:
    """Yield the frames of a file or, with `span`, those that start within these bytes of a plain file."""
    if span is None:
        with opening.open_text(path) as text:
            yield from _frames(text)
        return
    with path.open("rb") as file:
        start = _frame_start(file, span[0], give_up=span[1])
        if start >= span[1]:
            return
        end = _frame_start(file, span[1])
        file.seek(start)
        yield from _frames(opening.as_text(opening.read_blocks(file, end - start)))


def _frames(text: IO[str]) -> Iterator[RawFrame]:
    while line := text.readline(MAX_ATOM_LINE):
        count = line.strip(_BLANK)
        if count:
            yield _read_frame(text, _atom_count(count))


def _frame_start(file: IO[bytes], offset: int, give_up: float = float("inf")) -> int:
    """Return where the first lone integer before a line with "=" starts, from `offset` on, or else the end.

    No other line of a frame looks like that, and the neighbouring piece finds the same place. In UTF-16 no line
    does, so the first piece reads the whole file.
    """
    if offset == 0:
        return 0
    file.seek(offset - 1)
    at_line_start = file.readline(MAX_HEADER_LINE).endswith(b"\n")
    candidate = None
    blank_bytes = 0
    while line := file.readline(MAX_HEADER_LINE):
        blank_bytes = opening.blank_bytes_after(line, blank_bytes)
        if candidate is not None and b"=" in line:
            return candidate
        start = file.tell() - len(line)
        if start >= give_up:
            break
        candidate = start if at_line_start and _COUNT_LINE.fullmatch(line) else None
        at_line_start = line.endswith(b"\n")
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
    """Read the comment line and the atoms of a frame whose number of atoms has been read."""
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
        row = line.split()
        rows.append(row)
        if len(row) != width or len(line) == MAX_ATOM_LINE:
            raise _wrong_line(line, atom, count, width)
    columns = list(zip(*rows, strict=True))
    findings = [] if line[-1].isspace() else [_check_unfinished_line(columns[-1])]

    by_name = {name.lower(): name for name in spans}
    arrays: dict[str, Any] = {name: _table(columns[start:end]) for name, (start, end) in spans.items()}
    positions = arrays.pop(by_name.get("pos") or by_name.get("positions", ""), None)
    if positions is None:
        raise FrameError("its positions are missing from Properties. Correct that.")
    if not isinstance(positions, np.ndarray):
        raise FrameError(f"its positions are not three numbers: {_first_misfit(positions)}. Correct that.")
    symbols = arrays.pop(by_name.get("species", ""), None)
    numbers = _atomic_numbers(symbols, arrays.pop(by_name.get("z", ""), None))
    return RawFrame(numbers, positions, cell, pbc, values, arrays, findings=findings)


def _table(columns: Sequence[tuple[str, ...]]) -> Any:
    """Return a property by atom. Only vectors become numbers, so that a column nobody uses cannot cause a refusal."""
    if len(columns) == 1:
        return columns[0]
    if len(columns) == 3:
        for to_number in (float, _number):  # the quick way first
            try:
                return np.fromiter(map(to_number, chain(*columns)), float, 3 * len(columns[0])).reshape(3, -1).T
            except ValueError:
                continue
    return list(zip(*columns, strict=True))


def _number(word: str) -> float:
    (number,) = split_numbers(word)
    return float(number)


def _first_misfit(rows: Sequence[Sequence[str]]) -> str:
    """Return the first row that is not three numbers, quoted for a message."""
    for row in rows:
        if not isinstance(_table([(word,) for word in row]), np.ndarray):
            break
    return repr(" ".join(row)[:80])


def _atomic_numbers(symbols: Sequence[str] | None, numbers: Sequence[str] | None) -> np.ndarray:
    """Return the atomic numbers. Their column wins, as in ASE: beside it, a carbon's species may be CA."""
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


def _cut_short(atoms_read: int, count: int) -> FrameError:
    return FrameError(
        f"the file is cut short, after {atoms_read} of {count} atoms. Remove this frame, or copy it again."
    )


def _wrong_line(line: str, atom: int, count: int, width: int) -> FrameError:
    """Return the error for an atom's line that is too long or has another number of columns than `width`."""
    if len(line) == MAX_ATOM_LINE:
        return FrameError(f"the line of atom {atom} is over {MAX_ATOM_LINE:,} characters long. Shorten it.")
    if not line.endswith("\n") and len(line.split()) < width:
        return _cut_short(atom, count)
    return FrameError(
        f"the line of atom {atom} of {count} has {len(line.split())} columns, but Properties declares {width}: "
        f"{line.strip()[:80]!r}. Correct the line, the atom count or Properties."
    )


def _check_unfinished_line(column: Sequence[str]) -> Finding:
    """Return the note for a file without a final newline, or refuse it if its last number lacks decimals."""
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
