"""A process's place among those that split one model. The defaults are those of a lone device.

Every rank of a group calls its collectives in the same order, with tensors of the same shape.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from headrace.errors import StartupError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Shard:
    """This process's place among those that split each layer."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x
    """The sum over ranks, which may take the place of its argument."""
    all_gather: Callable[[Tensor], Tensor] = lambda x: x[None]
    """Each rank's tensor, stacked in their order."""
    whole_experts: bool = False
    """A rank holds some experts whole, and not a part of each."""

    def part(self, units: int, width: int = 1) -> slice:
        """This rank's share of `units` things of `width`, replicated if fewer than the ranks."""
        if max(units, self.size) % min(units, self.size):
            raise StartupError(f"{units} heads or columns cannot be split among {self.size} ranks.")
        share = max(1, units // self.size)
        first = self.rank * units // self.size
        return slice(first * width, (first + share) * width)

    def of_experts(self, count: int, inner: int) -> tuple[slice, slice]:
        """Which experts this rank holds, and which part of the inner width of each."""
        if self.whole_experts:  # as evenly as they go
            first, stop = (count * rank // self.size for rank in (self.rank, self.rank + 1))
            return slice(first, stop), slice(0, inner)
        return slice(0, count), self.part(inner)


@dataclass(frozen=True)
class Stage:
    """This process's place in a pipeline. Each stage holds a run of the layers."""

    index: int = 0
    count: int = 1
    receive: Callable[[Tensor], Tensor] = lambda x: x
    """Fills a contiguous tensor with what the stage before has sent, and returns it."""
    send: Callable[[Tensor], object] = lambda x: None

    @property
    def first(self) -> bool:
        return self.index == 0

    @property
    def last(self) -> bool:
        return self.index == self.count - 1

    def layers(self, depth: int) -> range:
        """Odd layers go to the early stages, since the last has the head and the sampling too."""
        share, odd = divmod(depth, self.count)
        start = self.index * share + min(self.index, odd)
        return range(start, start + share + (self.index < odd))


@dataclass(frozen=True)
class Mesh:
    """All the ranks of a model."""

    shard: Shard = field(default_factory=Shard)
    stage: Stage = field(default_factory=Stage)
    exchange: Callable[[Any, Any], list[Any]] = lambda value, kind: [value]
    """From this rank's value and its type, that of every rank. It waits, so it is for start-up."""
    tenants: int = 1
    """How many ranks share this one's device."""

    @property
    def ranks(self) -> int:
        return self.shard.size * self.stage.count

    def least(self, number: int) -> int:
        return min(self.exchange(number, int))

    def alike(self, value: Value, kind: Any, otherwise: Value) -> Value:
        """`value` if it is every rank's, and if not, `otherwise`."""
        first, *others = self.exchange(value, kind)
        return value if all(other == first for other in others) else otherwise
