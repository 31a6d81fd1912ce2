"""Opening files whatever their compression, with a quick refusal of those that would take endlessly to read."""

import bz2
import gzip
import io
import lzma
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import decoded_blocks

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
HEAD_BYTES = 65_536

_BLOCK = 65_536  # bytes
_LONGEST_BLANK = 250_000  # bytes of nothing but white space
# DFT output and data sets shrink 2 to 30 times.
_HIGHEST_COMPRESSION = 250
_ALWAYS_UNPACKED = 3_000_000  # bytes
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}


def is_compressed(path: Path) -> bool:
    return _decompressor(path) is not None


def require_uncompressed(path: Path, name: str) -> None:
    """Refuse a compressed file of a format whose reader has to seek. `name` is the format's."""
    if is_compressed(path):
        raise FrameError(f"a compressed {name} file cannot be read in place. Unpack it first.")


def read_blocks(file: IO[bytes], size: float = math.inf) -> Iterator[bytes]:
    """Yield the next `size` bytes of a file, or all the rest, a block at a time."""
    while block := file.read(int(min(size, _BLOCK))):
        size -= len(block)
        yield block


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open a file as text, and unpack it while it is read if it is compressed."""
    decompressor = _decompressor(path)
    if decompressor is None:
        with path.open("rb") as file:
            yield as_text(read_blocks(file))
    else:
        limit = max(_ALWAYS_UNPACKED, _HIGHEST_COMPRESSION * path.stat().st_size)
        with decompressor(path, "rb") as file:
            yield as_text(_refusing_beyond(limit, read_blocks(file)))


def as_text(blocks: Iterable[bytes]) -> IO[str]:
    """Return a text file that reads these blocks of a user's bytes."""
    texts = decoded_blocks(_refusing_long_blanks(blocks))
    # TextIOWrapper finds lines much faster than Python code can, but it takes only bytes.
    return io.TextIOWrapper(_BlockStream(map(str.encode, texts)), "utf-8")  # type: ignore[type-var]


def head(path: Path) -> bytes:
    """Return the start of a file's content, unpacked."""
    open_file = _decompressor(path) or open
    with open_file(path, "rb") as file:
        return file.read(HEAD_BYTES)


def blank_bytes_after(content: bytes, blank_before: int) -> int:
    """Return how many bytes of white space in a row have been read, once `content` is too. Too many are refused."""
    if content.lstrip(b" \t\r\n\0"):  # UTF-16 has the zeros
        return 0
    if blank_before + len(content) > _LONGEST_BLANK:
        raise FrameError(f"it has over {_LONGEST_BLANK:,} bytes of blank lines in a row. Remove them.")
    return blank_before + len(content)


def _decompressor(path: Path) -> Any:
    """Return the function that opens a compressed file, or None for a plain file."""
    with path.open("rb") as file:
        start = file.read(8)
    for magic, decompressor in _DECOMPRESSORS.items():
        if start.startswith(magic):
            return decompressor
    return None


def _refusing_beyond(limit: int, blocks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for block in blocks:
        size += len(block)
        if size > limit:
            raise FrameError(
                f"it unpacks to over {_HIGHEST_COMPRESSION} times its size, which only very repetitive content does. "
                "If it is real data, unpack it first."
            )
        yield block


def _refusing_long_blanks(blocks: Iterable[bytes]) -> Iterator[bytes]:
    blank_bytes = 0
    for block in blocks:
        blank_bytes = blank_bytes_after(block, blank_bytes)
        yield block


class _BlockStream(io.BufferedIOBase):
    """What TextIOWrapper needs of a binary file, for content that comes in blocks, none of which is empty."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def read1(self, size: int | None = -1) -> bytes:
        content = self._block.read(size)
        if content:
            return content
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.read(size)

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return self._block.read() + b"".join(self._blocks)
        return self.read1(size)
