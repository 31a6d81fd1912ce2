"""Keeping a step's memory for the next step."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGEST_MMAP_THRESHOLD = 32 << 20


def keep_freed_memory(of_any_size: bool = False) -> None:
    """Tell glibc to keep large freed blocks. By default it hands them back, and each step faults them in again.

    Blocks of over 32 MiB are kept only with `of_any_size`, which suits steps that all have the same size.
    """
    chosen_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if of_any_size else 1 << 30)
        if of_any_size:
            libc.mallopt(_M_MMAP_MAX, 0)
