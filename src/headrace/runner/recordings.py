"""Recorded forward passes, by the shape of their batch."""

import bisect
from collections.abc import Callable
from functools import partial

from headrace.ops.batch import BatchShape
from headrace.platforms.base import Platform

Pass = Callable[[BatchShape], None]
"""Runs a batch whose inputs and outputs are at fixed addresses."""

MOST_VERIFYING_ROWS = 4  # in a replay. With more, there are thousands of shapes, each seldom met


class Recordings:
    """A *graph* is recorded at start-up, and smaller batches are padded to it.

    A *replay* is recorded as its exact shape first runs, on a platform where that costs little.
    """

    def __init__(self, platform: Platform, recordable: bool) -> None:
        self._platform = platform
        self._graphs: dict[BatchShape, Callable[[], None]] = {}
        self._shapes: dict[tuple[bool, int], list[BatchShape]] = {}  # by has chunks, longest
        self._records_steps = recordable and platform.records_steps
        self.replays: dict[BatchShape, Callable[[], None]] = {}

    def record(self, work: Pass, shapes: list[BatchShape]) -> None:
        """`shapes` are smallest first."""
        for shape in reversed(shapes):  # the small ones then fit in the memory of the large
            self._graphs[shape] = self._platform.record(partial(work, shape))
            self._shapes.setdefault((shape.chunks > 0, shape.longest), []).insert(0, shape)

    def run(self, work: Pass, shape: BatchShape) -> bool:
        """False, with nothing done, if no recording serves this shape and none can be made."""
        if replay := self.replays.get(shape):
            replay()
        elif self._records_steps and _recurs(shape):
            if replay := self._platform.run_and_record(partial(work, shape)):
                self.replays[shape] = replay
            else:
                self._records_steps = False
        elif padded := self._padded(shape):
            self._graphs[padded]()
        else:
            return False
        return True

    def _padded(self, shape: BatchShape) -> BatchShape | None:
        """The smallest recorded shape that holds this one."""
        recorded = self._shapes.get((shape.chunks > 0, shape.longest), ())
        index = bisect.bisect_left(recorded, shape.tokens, key=lambda padded: padded.tokens)
        if index == len(recorded) or shape.chunks > recorded[index].chunks:
            return None
        return recorded[index]


def _recurs(shape: BatchShape) -> bool:
    """Whether later steps are likely to have exactly this shape."""
    return shape.rows <= MOST_VERIFYING_ROWS if shape.longest else not shape.chunks
