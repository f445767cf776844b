"""Memory for weights, on huge pages where the system offers them."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

CHUNK_BYTES = 64 << 20
ALIGNMENT = 64


class Arena:
    """Lays tensors end to end, since most matrices of a small model would not fill a huge page.

    A chunk takes memory only as it is written, and is unmapped with the last of its tensors.
    """

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def zeros(self, elements: int, dtype: torch.dtype) -> Tensor:
        size = -(-elements * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        if size > len(self._free):
            chunk = mmap.mmap(-1, max(size, CHUNK_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # not Linux, or a kernel without huge pages
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(chunk)
        taken, self._free = self._free[:size], self._free[size:]
        return torch.frombuffer(taken, dtype=dtype, count=elements)
