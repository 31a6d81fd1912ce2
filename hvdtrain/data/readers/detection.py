"""Recognising formats, by content first, and opening files whatever their compression."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO

from ase.io.formats import filetype, ioformats

from hvdtrain.data.frames import FrameError
from hvdtrain.runtime.text import USER_TEXT

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

_HEAD_BYTES = 65_536
_DECOMPRESSORS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}
_BINARY_FORMATS = {
    b"PK\x03\x04": "npz",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"SQLite format 3\x00": "db",
    b"- of UlmASE-Trajectory": "traj",
    b"AFFormatASE-Trajectory": "traj",
}
_TEXT_FORMATS = {
    "extxyz": r"\A\s*\+?\d+[ \t]*(\r|\n|\Z)",
    "vasp-xml": r"<modeling>",
    "vasp-out": r"\A\s*vasp\.\d|\n POTCAR:  ",
    "espresso-out": r"Program PWSCF",
}
_REFUSED = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PickleTrajectory"): (
        "it is a pickle, which could run code and is never loaded. Write its frames as extended XYZ."
    ),
    (b"\x28\xb5\x2f\xfd",): "it is compressed with zstd. Unpack it, or compress it with gzip, bzip2 or xz.",
    (b"version https://git-lfs",): "it is only a Git LFS pointer. Fetch the data with `git lfs pull`.",
}
_LMDB_MAGIC = (slice(16, 20), b"\xde\xc0\xef\xbe")


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8).startswith(tuple(_DECOMPRESSORS))


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(8)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), open)
    return opener(path, "rb")  # type: ignore[operator]


def head(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_HEAD_BYTES)


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), USER_TEXT)


def is_deepmd_system(folder: Path) -> bool:
    return (folder / "type.raw").is_file()


def format_by_content(path: Path) -> str | None:
    if path.is_dir():
        return "deepmd"
    start = head(path)
    for magic, name in _BINARY_FORMATS.items():
        if start.startswith(magic):
            if is_compressed(path):
                raise FrameError(f"a compressed {name} file cannot be read in place. Unpack it first.")
            return name
    if start[_LMDB_MAGIC[0]] == _LMDB_MAGIC[1]:
        return "aselmdb"
    for magics, problem in _REFUSED.items():
        if start.startswith(magics):
            raise FrameError(problem)
    text = start.decode(USER_TEXT)
    if not text.strip() and len(start) < _HEAD_BYTES:
        return "empty"
    return next((name for name, pattern in _TEXT_FORMATS.items() if re.search(pattern, text)), None)


def detect_format(path: Path) -> str:
    if name := format_by_content(path):
        return name
    if is_named_xyz(path):
        return "extxyz"  # whose reader says best what is wrong
    try:
        name = filetype(str(path.absolute()), guess=False)
    except Exception:  # ASE's guessing fails in several ways
        name = None
    if name in ioformats and ioformats[name].can_read and name not in ("bundletrajectory", "traj"):
        return name
    raise FrameError(
        "its format is not recognised. Convert it to extended XYZ, for example with `ase convert FILE frames.xyz`."
    )


def is_named_xyz(path: Path) -> bool:
    return re.search(r"\.(ext)?xyz(\.(gz|bz2|xz))?$", path.name.lower()) is not None
