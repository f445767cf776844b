"""Loads the compiled kernels and calls them.

A call is one flat record: a kernel's address, whether to use every thread, and the kernel's
arguments. No op reads a tensor's values in Python, so the records of a step are the whole step.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from headrace.platforms.cpu.native.build import BuildError, build

# The order of `openmp` in team.c. LLVM's and Intel's runtimes export GNU's entry point too.
OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
PARALLEL_ELEMENTS = 1 << 13  # an elementwise op on fewer is done before other threads could join

listeners: list[Callable[["Library", bytes], None]] = []
"""The last of these, if there is one, is told of every call."""


class Kernel:
    """Takes `parallel`, and then the fields of its C struct."""

    def __init__(self, library: "Library", address: int | None, fields: str, run: Any) -> None:
        self._library, self._run = library, run
        self.record = partial(struct.Struct(f"P q {fields}").pack, address)

    def __call__(self, *arguments: float) -> None:
        record = self.record(*arguments)
        if listeners:
            listeners[-1](self._library, record)
        self._run(record)


class Library:
    """The kernels for one element type."""

    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"{error}; delete it, or set XDG_CACHE_HOME elsewhere") from None
        self._join_torch_threads()
        self._library.run.restype = None
        self._replay, self.packed_bytes = self._library.replay, self._library.packed_bytes
        self._replay.argtypes, self._replay.restype = (ctypes.c_void_p, ctypes.c_int64), None
        self.packed_bytes.argtypes, self.packed_bytes.restype = 2 * [ctypes.c_int64], ctypes.c_int64
        self.lanes = ctypes.c_int64.in_dll(self._library, "lanes").value
        self.pack_linear = self._kernel("pack_linear", "2P 2q")
        self.linear = self._kernel("linear", "2P 4q 2P")
        self.quantized_linear = self._kernel("quantized_linear", "2P 4q 5P 6q")
        self.route = self._kernel("route", "6P 10q d")
        self.sort_routes = self._kernel("sort_routes", "5P 5q")
        self.run_groups = self._kernel("run_groups", "4P 2q")
        self.apply_gating = self._kernel("apply_gating", "2P 2q 4d")
        self.mix_experts = self._kernel("mix_experts", "5P 4q")
        self.shrink_lora = self._kernel("shrink_lora", "7P 8q")
        self.expand_lora = self._kernel("expand_lora", "7P 8q")
        self.rms_norm = self._kernel("rms_norm", "4P 3q d")
        self.rope_and_store = self._kernel("rope_and_store", "6P 6q 2P d")
        self.store_entries = self._kernel("store_entries", "3P 7q")
        self.attend = self._kernel("attend", "2P q 7P 10q 2d")
        self.gather_batch = self._kernel("gather_batch", "4P 2q 2P q 5P 2q")
        self.advance = self._kernel("advance", "4P 2q 2P q 2P")
        self.penalize = self._kernel("penalize", "9P 4q")

    def _join_torch_threads(self) -> None:
        # A lookup in torch's extension also searches the libraries that it was linked with.
        runtime = ctypes.CDLL(torch._C.__file__)
        if not all(hasattr(runtime, name) for name in OPENMP_FUNCTIONS):
            raise BuildError("this build of PyTorch has no OpenMP; install one from pytorch.org")
        table = (ctypes.c_void_p * len(OPENMP_FUNCTIONS)).in_dll(self._library, "openmp")
        table[:] = [_address(runtime, name) for name in OPENMP_FUNCTIONS]

    def _kernel(self, name: str, fields: str) -> Kernel:
        return Kernel(self, _address(self._library, name), fields, self._library.run)

    def bind(self, records: list[bytes]) -> Callable[[], None]:
        """A function that repeats these calls, of any library's kernels, in one parallel region."""
        calls = (ctypes.c_char_p * len(records))(*records)
        return partial(self._replay, calls, len(records))


def _address(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(library[name], ctypes.c_void_p).value


@cache
def kernels(dtype: torch.dtype) -> Library:
    """Raises BuildError if they can be neither found nor built."""
    return Library(build(str(dtype).removeprefix("torch.")))
