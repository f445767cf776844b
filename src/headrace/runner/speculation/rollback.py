"""Recurrent state under drafts, which may have to be taken back.

A verifying step runs its mixers on a copy of the state, and keeps their projected inputs. Those of
the accepted tokens are then run on the real state. That repeats the convolution and the scan but no
large matrix product, and needs one spare state a row where a state for each draft would need k.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from headrace.layers.recurrent import Mixer, Trial
from headrace.layers.state import allocate_state
from headrace.ops.batch import Batch, BatchShape
from headrace.ops.slots import SlotTable
from headrace.platforms.base import Platform

# Each row costs a state and each token its inputs, and a scan's work grows with both.
MOST_ROWS, MOST_TOKENS = 16, 128
FAR_ALONG = 1 << 30  # a context that says only that a row does not start afresh


class Rollback:
    def __init__(
        self,
        platform: Platform,
        mixers: list[Mixer],
        stacks: list[Tensor],
        table: SlotTable,
        most: BatchShape,
    ) -> None:
        """`stacks` are those of `allocate_state`, and `most` bounds a verifying step."""
        self._platform, self._mixers, self._stacks = platform, mixers, stacks
        self._table, self._most, device = table, most, platform.device
        self._states = [mixer.state for mixer in mixers]
        self._spare_stacks = allocate_state(mixers, most.rows, device)
        self._spare_states = [mixer.state for mixer in mixers]
        entries = torch.arange(most.rows, dtype=torch.int32, device=device)
        self._trials = [
            Trial(entries, mixer.frame.taps.new_zeros(most.tokens, mixer.projected_width))
            for mixer in mixers
        ]
        self._switch(trying=False)

        self._order = entries.new_zeros(most.tokens)
        self._slots, self._starts = entries.new_zeros(most.rows), entries.new_zeros(most.rows + 1)
        self._contexts = entries.new_full([most.rows], FAR_ALONG)
        self._graph: Callable[[], None] | None = None

    @contextmanager
    def trying(self, slots: Tensor | None) -> Iterator[None]:
        """Forward passes in here leave the state of `slots` as it is."""
        if slots is not None:
            for real, spare in zip(self._stacks, self._spare_stacks, strict=True):
                spare[:, : len(slots)] = real[:, slots]
        self._switch(trying=True)
        try:
            yield
        finally:
            self._switch(trying=False)

    def commit(self, slots: Tensor, counts: Tensor, kept: Tensor) -> None:
        """Move the state on by each row's first `counts` tokens, which `kept` marks, [tokens]."""
        rows, tokens = len(slots), len(kept)
        self._order[:tokens] = (~kept).int().argsort(stable=True)
        self._slots[:rows] = slots
        self._starts[1:] = 0
        self._starts[1 : rows + 1] = counts
        self._starts.cumsum_(0)
        if self._graph:
            self._graph()
        else:
            self._scan(self._most._replace(tokens=tokens, rows=rows, chunks=rows))

    def record(self) -> None:
        self._starts.zero_()  # all padding
        self._scan(self._most)  # no kernel may be compiled within a recording
        self._graph = self._platform.record(lambda: self._scan(self._most))

    def _scan(self, shape: BatchShape) -> None:
        order, slots = self._order[: shape.tokens], self._slots[: shape.rows]
        starts, contexts = self._starts[: shape.rows + 1], self._contexts[: shape.rows]
        # A mixer reads only the rows of a batch.
        unused, table = order[:0], self._table
        batch = Batch(
            shape, unused, unused, unused, slots, starts, contexts, unused,
            table.pages, table.page_size,
        )  # fmt: skip
        for mixer, trial in zip(self._mixers, self._trials, strict=True):
            mixer.mix(trial.inputs.index_select(0, order), batch)

    def _switch(self, trying: bool) -> None:
        states = self._spare_states if trying else self._states
        for mixer, state, trial in zip(self._mixers, states, self._trials, strict=True):
            mixer.state, mixer.trial = state, trial if trying else None
