"""glibc keeps freed memory unless it is asked to give it back. With another C library, no-ops."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
SPARE_BYTES = 512 << 10

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """Returns the free pages that lie under live blocks."""
    if _glibc:
        _glibc.malloc_trim(0)


def keep_little_spare() -> None:
    """After one large block, each thread's heap would keep up to 64 MB that no trim reaches."""
    if _glibc:
        for threshold in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            _glibc.mallopt(threshold, SPARE_BYTES)
