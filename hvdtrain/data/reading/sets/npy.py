"""NumPy's .npy files, read a row at a time and never unpickled."""

import math
from collections.abc import Iterator
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy

from hvdtrain.runtime.errors import FrameError

_LARGEST_READ = 2**31  # bytes


class StoredArray:
    """An array in an open .npy stream. Read it once, either by `rows` or by `read_all`.

    NumPy parses the header. Its `read_array` is not used, since that holds a whole data set in memory at once.
    """

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name = name
        self._stream = stream
        try:
            version = npy.read_magic(stream)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            self.shape, self._fortran_order, self.dtype = read_header(stream)
        except Exception as error:  # the header is parsed as a Python literal, which fails in many ways
            raise FrameError(f"{name} is no NumPy array ({error}). Write the data again.") from None
        if self.dtype.hasobject:
            raise FrameError(
                f"{name} is an array of Python objects, which needs unpickling and could run code. Save numeric "
                "arrays only, or write frames of different sizes as extended XYZ."
            )

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    def read_all(self) -> np.ndarray:
        return self._read(self.shape, "F" if self._fortran_order else "C")

    def rows(self) -> Iterator[np.ndarray]:
        """Return the parts along the first axis, which are read as they are asked for if their order allows it."""
        if self._fortran_order:
            return iter(self.read_all())
        return (self._read(self.shape[1:], "C") for _ in range(self.shape[0]))

    def _read(self, shape: tuple[int, ...], order: Literal["C", "F"]) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if not 0 <= size <= _LARGEST_READ:
            raise FrameError(f"{self.name} claims the shape {self.shape}, which is too large. Split the data.")
        content = self._stream.read(size)
        if len(content) < size:
            raise FrameError(f"{self.name} is cut short. Copy it again.")
        return np.ndarray(shape, self.dtype, content, order=order)


def whole_numbers(name: str, values: np.ndarray) -> np.ndarray:
    """Return the values as a flat array of integers, or refuse them. Messages call them `name`."""
    if values.dtype.kind not in "iuf" or not (np.abs(values) < 1e6).all() or (values != np.round(values)).any():
        raise FrameError(f"{name} must hold whole numbers. Write it again.")
    return values.astype(int).ravel()
