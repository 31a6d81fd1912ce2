"""Opening files whatever their compression, with a quick refusal of those that would take endlessly to read."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.text import USER_TEXT

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
HEAD_BYTES = 65_536

_BLOCK = 65_536  # bytes
_LONGEST_BLANK = 250_000  # bytes of nothing but white space
# DFT output and data sets shrink 2 to 30 times.
_HIGHEST_COMPRESSION, _ALWAYS_UNPACKED = 250, 3_000_000
_DECOMPRESSORS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8).startswith(tuple(_DECOMPRESSORS))


def require_uncompressed(path: Path, name: str) -> None:
    if is_compressed(path):
        raise FrameError(f"a compressed {name} file cannot be read in place. Unpack it first.")


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, unpacked. Only that of a plain file can seek."""
    with path.open("rb") as file:
        start = file.read(8)
    for magic, opener in _DECOMPRESSORS.items():
        if start.startswith(magic):
            limit = max(_ALWAYS_UNPACKED, _HIGHEST_COMPRESSION * path.stat().st_size)
            return io.BufferedReader(_Limited(opener(path, "rb"), limit), _BLOCK)  # type: ignore[operator]
    return path.open("rb")


def open_text(path: Path) -> IO[str]:
    return as_text(open_bytes(path))


def as_text(content: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(io.BufferedReader(_Limited(content), _BLOCK), USER_TEXT)


def head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(HEAD_BYTES)


def blank_bytes_after(content: bytes, blank_before: int) -> int:
    """How much white space in a row has been read, once `content` is too. Too much of it is refused."""
    if content.lstrip(b" \t\r\n\0"):  # UTF-16 has the zeros
        return 0
    if blank_before + len(content) > _LONGEST_BLANK:
        raise FrameError(f"it has over {_LONGEST_BLANK:,} bytes of blank lines in a row. Remove them.")
    return blank_before + len(content)


class _Limited(io.RawIOBase):
    """A stream that refuses to go on after `limit` bytes, or after a long stretch of white space."""

    def __init__(self, stream: IO[bytes], limit: float = float("inf")) -> None:
        self._stream, self._bytes_left, self._blank_bytes = stream, limit, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._stream.read(min(len(buffer), _BLOCK))
        self._bytes_left -= len(content)
        if self._bytes_left < 0:
            raise FrameError(
                f"it unpacks to over {_HIGHEST_COMPRESSION} times its size, which only very repetitive content does. "
                "If it is real data, unpack it first."
            )
        self._blank_bytes = blank_bytes_after(content, self._blank_bytes)
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        self._stream.close()
        super().close()
