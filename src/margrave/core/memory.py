"""How the process treats freed memory."""

import ctypes
import os
import platform

# The numbers of mallopt's settings.
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Let glibc keep up to 1 GB for reuse, unless the user has tuned it.

    By default it gives large tensors back after each step, and the page faults of taking them
    again cost up to 40% of a step on a CPU.
    """
    tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(TRIM_THRESHOLD, 2**30)
        libc.mallopt(MMAP_THRESHOLD, 2**25)
