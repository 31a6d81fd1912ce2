"""JSON of any size, a value at a time.

The standard library parses the values. Streaming parsers refuse NaN, which Python's writers leave in data sets.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from hvdtrain.runtime.errors import FrameError

_BLOCK = 1_000_000  # characters
_LARGEST_VALUE = 64_000_000
_LONGEST_TOKEN = 64  # a number or a keyword this near the end of the buffer may go on in the next block
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


@contextmanager
def expecting_layout(layout: str) -> Iterator[None]:
    """Turn the errors that a record with missing or odd members causes inside the block into one refusal."""
    try:
        yield
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise FrameError(
            f"it is not in {layout}'s layout ({type(error).__name__}: {error!s:.100}). Correct or remove it."
        ) from None


class JsonStream:
    """A place in a JSON file, which moves on as values, keys and elements are taken."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""  # the part of the file that is in memory
        self._place = 0  # in that text

    def peek(self) -> str:
        """Return the first character of what comes next, or nothing at the end."""
        while True:
            self._place = _SPACE.match(self._text, self._place).end()  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._read_on():
                return self._text[self._place : self._place + 1]

    def skip_to_object(self) -> None:
        """Skip the lines before the first that opens an object."""
        while self.peek() not in ("{", ""):
            while self._text.find("\n", self._place) < 0 and self._read_on():
                pass
            line_end = self._text.find("\n", self._place)
            self._place = len(self._text) if line_end < 0 else line_end + 1

    def value(self) -> Any:
        """Take and return the value that comes next, with all that is inside it."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                at_end = self._is_near_end(error.pos) or error.msg.startswith("Unterminated")
                if not (at_end and self._read_on()):
                    raise self._broken(error.msg, error.pos) from None
            except (ValueError, RecursionError):
                raise self._broken("A number too long or nesting too deep", self._place) from None
            else:
                if not (self._is_near_end(end) and self._read_on()):
                    self._place = end
                    return value

    def elements(self) -> Iterator[Any]:
        """Take the elements of the array that comes next, one at a time."""
        return (self.value() for _ in self._between("[", "]"))

    def keys(self) -> Iterator[str]:
        """Take the keys of the object that comes next. The caller must take each value before the next key."""
        for _ in self._between("{", "}"):
            key = str(self.value())
            self._expect(":")
            yield key

    def _between(self, opening: str, closing: str) -> Iterator[None]:
        """Yield once before each item between these brackets, for the caller to take it."""
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._place += 1
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._broken(f"Expecting '{character}'", self._place)
        self._place += 1

    def _is_near_end(self, place: int) -> bool:
        return len(self._text) - place < _LONGEST_TOKEN

    def _read_on(self) -> bool:
        """Read more of the file, and return whether there was more."""
        pending = len(self._text) - self._place
        if pending >= _LARGEST_VALUE:
            raise FrameError(f"one record is larger than {_LARGEST_VALUE // 10**6} MB. Write it as extended XYZ.")
        # What is pending is doubled, so that a large value is parsed only a few times.
        more = self._file.read(max(_BLOCK, min(pending, _LARGEST_VALUE - pending)))
        if not more:
            return False
        self._text = self._text[self._place :] + more
        self._place = 0
        return True

    def _broken(self, problem: str, place: int) -> FrameError:
        near = self._text[max(0, place - 30) : place + 30]
        return FrameError(f"its JSON is damaged or cut short ({problem} near {near!r}). Copy it again, or correct it.")
