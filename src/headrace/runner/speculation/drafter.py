"""What the verifier asks of a drafter that runs on the device.

The verifier draws the target's own token at every position, and accepts a draft while the two are
equal. So a drafter reports no probabilities, and cannot change an answer. It is accepted most often
if it draws with `ops.sample`, which gives it the target's own noise.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from headrace.layers.attention import CachedAttention
from headrace.ops.sampling import SamplingTable
from headrace.ops.slots import SlotTable
from headrace.platforms.base import Platform


class Stage(NamedTuple):
    """What a drafter works with."""

    platform: Platform
    tables: list[SlotTable]  # one for each group of layers
    # The same, with copies of `computed` and `lengths`. In `follow` they are as they stood before
    # the step. `propose` finds them up to date, and may advance them.
    before: list[SlotTable]
    sampling: SamplingTable
    max_tokens: int  # in one step
    most_drafts: int
    keeps_pages: bool = False  # no layer has a window, so a request holds its pages to its end


class Step(NamedTuple):
    """A step that the target has finished.

    A row has kept as many of its tokens as `computed` has grown by, and the slot table holds the
    true successor of each. What is cached for the others is overwritten later.
    """

    slots: Tensor  # [rows], at a fixed address
    query_starts: Tensor  # [rows + 1], at a fixed address
    counts: list[int]  # with the drafts that were rejected
    longest: int  # as in `BatchShape`
    hidden: Tensor | None  # [tokens, hidden] after the final norm, if the drafter reads it
    taps: Tensor | None  # [tokens, tapped layers * hidden], at a fixed address
    plain: Sequence[int] = ()  # the slots, if each row is one token of a request already seated


class Drafter(nn.Module, ABC):
    """None of its methods waits for the device."""

    reads_hidden = False
    tapped_layers: tuple[int, ...] = ()
    """It reads the residual stream as that enters each of these blocks of the target."""
    reach = 0
    """`propose` may cache this many positions past a row's last token, or `count` if more."""
    grouped = True
    """Each of its attention layers uses `batch.of(layer.group)`."""

    def attention_layers(self) -> list[CachedAttention]:
        """They share the target's pages, so preemption and the prefix cache cover them too."""
        return [module for module in self.modules() if isinstance(module, CachedAttention)]

    @abstractmethod
    def attach(self, stage: Stage) -> None:
        """Called once, before memory is planned."""

    def record(self) -> None:
        """Called once where graphs are wanted, after the cache has its final place."""

    def release(self, slot: int) -> None:
        """Its request has gone. No step has yet been launched that reuses its pages."""

    @abstractmethod
    def follow(self, step: Step) -> None:
        """Called after every step, once its drafts have been accepted or rejected."""

    @abstractmethod
    def propose(self, slots: list[int], count: int) -> None:
        """Write `count` tokens of the target's vocabulary past each slot's length."""
