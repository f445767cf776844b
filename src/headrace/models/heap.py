"""Keeps the temporaries of unpacking from adding up in the process's memory.

Over a whole model, the freed blocks that the heap keeps come to more than its plain weights would.
"""

from torch import Tensor

from headrace.malloc import trim_heap

STRIDE = 1 << 24  # weights that are handled between trims


class Trimmer:
    def __init__(self) -> None:
        self._handled = 0

    def note(self, weights: Tensor) -> None:
        """Call it when these weights are about to pass through temporaries."""
        self._handled += weights.numel() if weights.is_cpu else 0
        if self._handled >= STRIDE:
            trim_heap()
            self._handled = 0


HEAP = Trimmer()
