"""Tunes the memory allocators and Python's garbage collector."""

import contextlib
import ctypes
import gc
import os
import sys

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def tune_process() -> None:
    """Changes the memory settings of the whole process, to make a conversion faster and smaller.

    Call this only in a process that Shardwright owns, and never in that of an API user.
    """
    # By default glibc returns each pixel buffer to the kernel, so the next one causes page faults.
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
            libc.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
    # Arrow's own allocator keeps some 60 MB that it no longer needs.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Importing Beam and parsing annotations make millions of objects, and hardly any cycles.
    gc.set_threshold(50_000, 20, 20)
