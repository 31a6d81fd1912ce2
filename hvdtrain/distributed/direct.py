"""Collectives that skip Horovod's negotiation, through the functions that `hvdtrain install-horovod` adds to it.

They run on the calling thread. On a GPU they are only queued on its stream, so the host does not wait.
"""

import ctypes
import zlib
from collections.abc import Sequence
from itertools import accumulate
from types import ModuleType

import torch
from torch import Tensor

_NCCL_ID_BYTES = 128
_FUNCTIONS = ("sum", "gather", "all_to_all")
_GPU_FUNCTIONS = ("new_nccl_id", "open_nccl")


class DirectError(Exception):
    """Gloo or NCCL has failed, with this text."""


class _Call(ctypes.Structure):
    """`Call` of direct_collectives.h."""

    _fields_ = (
        ("tag", ctypes.c_int64),
        ("milliseconds", ctypes.c_int64),
        ("on_gpu", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
    )


class Direct:
    """Horovod's library. All ranks must make the same calls in the same order, on contiguous tensors."""

    def __init__(self, hvd: ModuleType) -> None:
        self._library = ctypes.CDLL(hvd.mpi_lib_v2.__file__)
        self.is_built = hasattr(self._library, "horovod_direct_open")
        self.works_on_host = self.is_built and bool(self._library.horovod_direct_open())
        for name in (*_FUNCTIONS, *_GPU_FUNCTIONS):
            if hasattr(self._library, f"horovod_direct_{name}"):
                getattr(self._library, f"horovod_direct_{name}").restype = ctypes.c_char_p

    def has_ended(self) -> bool:
        """Whether Horovod's thread has ended, as it does within seconds of a broken connection."""
        return bool(self._library.horovod_direct_has_ended())

    def new_nccl_id(self) -> bytes:
        """Return the address at which NCCL's ranks meet. One rank makes it for all."""
        nccl_id = ctypes.create_string_buffer(_NCCL_ID_BYTES)
        _check(self._library.horovod_direct_new_nccl_id(nccl_id))
        return nccl_id.raw

    def open_nccl(self, nccl_id: bytes, rank: int, size: int, gpu: torch.device) -> None:
        _check(self._library.horovod_direct_open_nccl(nccl_id, rank, size, gpu.index))

    def sum(self, values: Tensor, name: str, timeout: float) -> None:
        """Replace float32 or float64 values by their sum over the ranks."""
        call = _call(f"{name} {values.numel()}", values, timeout)
        length = ctypes.c_int64(values.numel())
        _check(self._library.horovod_direct_sum(call, _address(values), length, values.dtype == torch.float64))

    def fill_in(self, values: Tensor, counts: Sequence[int], name: str, timeout: float) -> None:
        """Overwrite each rank's count of the values with that rank's."""
        call = _call(f"{name} {values.numel()}", values, timeout)
        _check(self._library.horovod_direct_gather(call, _address(values), _offsets(counts, values)))

    def all_to_all(
        self, sent: Tensor, counts: Sequence[int], received: Tensor, arriving: Sequence[int], timeout: float
    ) -> None:
        """Send each rank its count of the values, and put what arrives into `received`."""
        outgoing = _address(sent), _offsets(counts, sent)
        incoming = _address(received), _offsets(arriving, received)
        _check(self._library.horovod_direct_all_to_all(_call("all to all", sent, timeout), *outgoing, *incoming))


def _call(description: str, values: Tensor, timeout: float) -> object:
    """Only calls with the same description and dtype meet, so ranks that disagree wait and never mix their data."""
    tag = zlib.crc32(f"{description} {values.dtype}".encode())
    stream = torch.cuda.current_stream(values.device).cuda_stream if values.is_cuda else None
    return ctypes.byref(_Call(tag, round(1000 * timeout), values.is_cuda, stream))


def _address(values: Tensor) -> ctypes.c_void_p:
    assert values.is_contiguous()
    return ctypes.c_void_p(values.data_ptr())


def _offsets(counts: Sequence[int], values: Tensor) -> ctypes.Array[ctypes.c_int64]:
    """Return the byte at which each rank's values begin, and the end."""
    assert sum(counts) == values.numel()
    offsets = [start * values.element_size() for start in accumulate(counts, initial=0)]
    return (ctypes.c_int64 * len(offsets))(*offsets)


def _check(error: bytes | None) -> None:
    if error is not None:
        raise DirectError(error.decode(errors="replace"))
