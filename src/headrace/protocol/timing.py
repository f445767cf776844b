"""What only the engine knows of where the time went."""

from msgspec import Struct

STEP_SIZE_BUCKETS = 18


class Timing(Struct, frozen=True, array_like=True, gc=False):
    """A request's seconds in the engine, up to its first token."""

    queue: float  # until it first had a slot
    prefill: float


class Steps(Struct, frozen=True, array_like=True, gc=False):
    """The steps planned since the engine's start."""

    tokens: int = 0
    by_size: tuple[int, ...] = (0,) * STEP_SIZE_BUCKETS  # up to 1, 2, 4 ... tokens, then the rest

    def plus(self, tokens: int) -> "Steps":
        by_size = list(self.by_size)
        by_size[min((tokens - 1).bit_length(), STEP_SIZE_BUCKETS - 1)] += 1
        return Steps(self.tokens + tokens, tuple(by_size))
