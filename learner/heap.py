"""Freed memory stays with the process, for the next pass.

glibc gives a pass's activations back to the system, and the next pass then takes a fault for each of their pages.
"""

from __future__ import annotations

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def keep_freed_memory() -> None:
    """For the whole process, so for one that does nothing else. Call it once loading's temporaries are gone."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most it allows; a larger block is mapped for itself
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_TOP_PAD, 64 << 20)  # the size of a thread's heaps, which are unmapped whatever the threshold
