"""A long-lived server's heap. The functions that tune glibc do nothing without it."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8  # from malloc.h


def share_one_heap() -> None:
    """Make all threads use one heap, or some freed memory is never returned. Call it first."""
    if _GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


@contextmanager
def loaded_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector off what is loaded: a pass over torch stalls every client."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()  # or they are never freed, and Triton reports its own as leaks at exit


def return_freed_memory() -> None:
    """Give freed memory back to the system. After a few photographs it is hundreds of MB."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
