"""Asking the C library to keep the memory that XLA frees."""

import ctypes
import platform
import warnings

from xlaops._compat import probes

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # Parameters of `mallopt`, from glibc's malloc.h.
_NEVER = -1  # As a threshold, glibc reads it as the largest size.


def keep_freed_memory() -> bool:
    """Makes large ops on the CPU several times faster, by keeping freed memory in the process.

    glibc hands each large freed buffer back to the system, and touching the next one costs a page fault for
    every 4 KB. That is most of the time of a large op, in any library. Call this once, after the imports and
    before JAX's first array or computation.

    It has costs, and cannot be undone. The process never shrinks, and gaps in its heap can make it several
    times as large as its live arrays. All threads share one heap, so code that allocates in many threads at
    once may slow down. It applies to every library in the process, and not to the memory of a GPU or TPU.

    Returns:
        Whether the settings were made: False without glibc, as on macOS, Windows and Alpine.

    Warns:
        RuntimeWarning: JAX has started. Its threads then have heaps of their own, which still give large
            buffers back, so part of the gain is lost.

    Examples:
        >>> import xlaops
        >>> xlaops.config.keep_freed_memory()  # doctest: +SKIP
        True
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    if probes.has_started():
        warnings.warn(
            "keep_freed_memory() comes after JAX has started, so part of its gain is lost. Call it right "
            "after the imports, before any array is made.",
            RuntimeWarning,
            stacklevel=2,
        )
    mallopt = ctypes.CDLL(None).mallopt
    return all(mallopt(*pair) for pair in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, _NEVER)))
