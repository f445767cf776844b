"""Keeps the temporaries of unpacking from adding up in the process's memory.

glibc leaves a large freed block in its heap when a small live one lands beside it. Over a whole
model, such blocks come to more than its plain weights would.
"""

import ctypes
import sys

from torch import Tensor

STRIDE = 1 << 24  # weights that are handled between trims


class Trimmer:
    def __init__(self) -> None:
        library = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._trim, self._handled = getattr(library, "malloc_trim", None), 0

    def note(self, weights: Tensor) -> None:
        """Call it when these weights are about to pass through temporaries."""
        self._handled += weights.numel() if weights.is_cpu else 0
        if self._handled >= STRIDE and self._trim is not None:
            self._trim(0)
            self._handled = 0


HEAP = Trimmer()
