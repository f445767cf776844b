"""The CPU's counterpart of a CUDA graph: a step's calls are noted once, and replayed from C.

A kernel's record holds addresses, so while a step is recorded its tensors come from buffers that
are never freed. A PyTorch op among the kernels is noted too, and splits the replay in two.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.ops.watch import Watcher, tensors_in
from headrace.platforms.cpu.native.library import Library, listeners

aten = torch.ops.aten
ALLOCATIONS = (aten.empty, aten.new_empty, aten.empty_like)
# A replay would draw other numbers, or reshape the same tensor again.
UNREPEATABLE = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}
SMALLEST_BUFFER = 64
MOST_BYTES = 128 << 20  # for all recordings: the buffers, and the results of PyTorch's ops

Work = Callable[[], None]


class Recorder:
    """Its recordings share their buffers, so they run one at a time and keep no results there."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size in bytes
        self.held = 0

    def run(self, work: Work) -> Work | None:
        """Do `work`. Returns its replay, unless that depends on values or holds too much."""
        recording = _Recording(self)
        listeners.append(recording.note_call)
        try:
            recording.watch(work)
        finally:
            listeners.pop()
        steps = recording.finish()
        # The buffers live as long as the recorder, which the replay holds.
        return None if recording.problem else partial(self._replay, steps)

    def _replay(self, steps: list[Work]) -> None:
        for step in steps:
            step()

    def lend(self, like: Tensor) -> Tensor:
        """A buffer is lent again once its tensor is gone, and replays use it in the same order."""
        size = max(SMALLEST_BUFFER, 1 << math.ceil(math.log2(like.nbytes)))
        free = self._free[size]
        self.held += 0 if free else size
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        with torch._C.DisableTorchFunction():
            memory = buffer.numpy()[: like.nbytes]
        weakref.finalize(memory, free.append, buffer).atexit = False
        return torch.from_numpy(memory).view(like.dtype).view(like.shape)


class _Recording(Watcher):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(torch.device("cpu"))
        self._recorder = recorder
        self._steps: list[Work] = []
        self._calls: list[tuple[Library, bytes]] = []  # since the last step

    def note_call(self, library: Library, record: bytes) -> None:
        self._calls.append((library, record))

    def finish(self) -> list[Work]:
        if self._calls:
            self._steps.append(self._calls[0][0].bind([record for _, record in self._calls]))
            self._calls = []
        return self._steps

    def observe(self, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if self._recorder.held > MOST_BYTES:
            self.note("holds too much memory")
        elif func.overloadpacket in ALLOCATIONS and result.is_contiguous():
            return self._recorder.lend(result) if result.nbytes else result
        elif UNREPEATABLE.intersection(func.tags):
            self.note(f"cannot be repeated ({func.overloadpacket.__name__})")
        elif func._schema.is_mutable:
            self.finish().append(partial(func, *args, **kwargs))
        elif not func.is_view:
            self._recorder.held += sum(each.nbytes for each in tensors_in(result))
            self.finish().append(partial(_recompute, result, func, args, kwargs))
        return result


def _recompute(result: Any, func: Any, args: Any, kwargs: Any) -> None:
    """Later calls read the result at its first address."""
    again = func(*args, **kwargs)
    if isinstance(result, Tensor):
        result.copy_(again)
        return
    for first, latest in zip(tensors_in(result), tensors_in(again), strict=True):
        first.copy_(latest)
