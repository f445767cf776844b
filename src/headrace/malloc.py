"""glibc keeps a freed block while a live one lies above it, unless it is asked to give it back."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Returns the heap's free pages to the system. With another C library it does nothing."""
    if _trim is not None:
        _trim(0)
