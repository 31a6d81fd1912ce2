"""Opening files whatever their compression."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import IO

from hvdtrain.data.frames import FrameError
from hvdtrain.runtime.text import USER_TEXT

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
HEAD_BYTES = 65_536

_DECOMPRESSORS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8).startswith(tuple(_DECOMPRESSORS))


def require_uncompressed(path: Path, name: str) -> None:
    if is_compressed(path):
        raise FrameError(f"a compressed {name} file cannot be read in place. Unpack it first.")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(8)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), open)
    return opener(path, "rb")  # type: ignore[operator]


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), USER_TEXT)


def head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(HEAD_BYTES)
