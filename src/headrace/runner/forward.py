"""The model's forward pass over a plan's rows, replayed from a graph where one fits."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from headrace.models.loader import LoadedModel
from headrace.ops.batch import BatchShape
from headrace.ops.rows import MediaRow
from headrace.ops.slots import SlotTable
from headrace.platforms.base import Platform
from headrace.protocol.speculation import MOST_VERIFIED
from headrace.runner.recordings import Recordings

# A batch is padded to the next of these. Past the last, launches hide behind the device's work.
DECODE_SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))
MIXED_SIZES = (32, 64, 128, 192, *range(256, 1025, 128))
GRAPH_CHUNKS = 8  # prompts that one mixed graph can hold beside its decoding rows
VERIFYING_SIZES = (2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, MOST_VERIFIED)
SHORT_ROW = 8  # kernels take rows of up to this many tokens as they take decoding rows


def graph_shapes(max_rows: int, max_tokens: int) -> list[BatchShape]:
    """The shapes to record, smallest first."""
    decode = {min(size, max_rows) for size in DECODE_SIZES}
    mixed = {min(size, max_tokens) for size in MIXED_SIZES}
    shapes = [BatchShape(size, size, 0) for size in decode]
    return sorted(shapes + [BatchShape(size, min(size, max_rows), GRAPH_CHUNKS) for size in mixed])


def row_bound(longest: int, most_drafts: int) -> int:
    """`BatchShape.longest` for a verifying step, as one of two values so that graphs are few."""
    return min(most_drafts + 1, SHORT_ROW) if longest <= SHORT_ROW else most_drafts + 1


def verifying_shapes(max_rows: int, max_tokens: int, most_drafts: int) -> list[BatchShape]:
    """The shapes to record for verifying steps, smallest first."""
    shapes = set()
    for size in VERIFYING_SIZES:
        tokens = min(size, max_tokens, max_rows * (most_drafts + 1))
        rows = min(tokens, max_rows)
        for longest in (1, tokens):
            shapes.add(BatchShape(tokens, rows, rows, row_bound(longest, most_drafts)))
    return sorted(shapes)


class Forward:
    def __init__(
        self,
        platform: Platform,
        model: LoadedModel,
        tables: list[SlotTable],
        drafts: bool = False,
        keeps_all: bool = False,
    ) -> None:
        """With `drafts` it runs verifying steps. With `keeps_all`, only `all_hidden` is used."""
        self._keeps_all = keeps_all
        self._platform, self._model, self._tables = platform, model.module, tables
        layers = self._model.attention_layers()
        self._specs = {(layer.group, layer.spec) for layer in layers if layer.attends}

        # Graphs read and write at fixed addresses.
        max_rows, device = len(tables[0].lengths), platform.device
        self._rows = torch.zeros(2, max_rows + 1, dtype=torch.int32, device=device)
        self._slots, self._query_starts = self._rows
        kept = max(max_rows, MOST_VERIFIED * drafts, MIXED_SIZES[-1] * keeps_all)
        self._hidden = torch.empty(kept, self._model.hidden_size, dtype=model.dtype, device=device)
        self._recordings = Recordings(platform, self._model.recordable)

    def load_rows(self, slots: list[int], counts: list[int]) -> tuple[Tensor, Tensor]:
        """Send the next batch's rows to the device. Returns its slots and query starts there."""
        rows = np.zeros(self._rows.shape, np.int32)
        rows[0, : len(slots)] = slots
        rows[1, 1 : len(slots) + 1] = counts
        rows[1].cumsum(out=rows[1])
        self._platform.upload(rows, into=self._rows)
        return self._slots[: len(slots)], self._query_starts[: len(slots) + 1]

    def copy_rows(self, slots: Tensor, query_starts: Tensor) -> None:
        """Load the rows that another has loaded."""
        self._slots[: len(slots)] = slots
        self._query_starts[: len(slots)] = query_starts[:-1]
        self._query_starts[len(slots) :] = query_starts[-1]

    def last_hidden(self, counts: list[int], media: list[MediaRow]) -> Tensor:
        """Run the loaded rows. Returns the hidden state of each one's last token."""
        shape = _shape_of(counts)
        if not media and self._replay(shape):
            return self._hidden[: shape.rows]
        return self._run(shape, media, every_token=False)

    def all_hidden(self, counts: list[int], media: list[MediaRow], longest: int = 0) -> Tensor:
        """Run the loaded rows. Returns the hidden state of every token.

        `longest` is the `row_bound` of a verifying step.
        """
        rows = len(counts)
        shape = BatchShape(sum(counts), rows, rows, longest) if longest else _shape_of(counts)
        if (longest or self._keeps_all) and not media and self._replay(shape):
            return self._hidden[: shape.tokens]
        return self._run(shape, media, every_token=True)

    def record(self, shapes: list[BatchShape]) -> None:
        self.load_rows([], [])  # all padding, so that nothing is written to the cache
        self._recordings.record(self._run_in_place, shapes)

    def _replay(self, shape: BatchShape) -> bool:
        """Run the loaded rows into `_hidden`, if a recording serves them or one can be made."""
        return self._recordings.run(self._run_in_place, shape)

    def _run_in_place(self, shape: BatchShape) -> None:
        every_token = self._keeps_all or shape.longest > 0
        self._hidden[: shape.tokens if every_token else shape.rows] = self._run(
            shape, [], every_token
        )

    def _run(self, shape: BatchShape, media: list[MediaRow], every_token: bool) -> Tensor:
        ops = self._platform.ops
        slots, query_starts = self._slots[: shape.rows], self._query_starts[: shape.rows + 1]
        groups = [ops.gather_batch(table, slots, query_starts, shape) for table in self._tables]
        for group, spec in self._specs:
            groups[group].plans[spec] = ops.plan_attention(groups[group], spec)
        batch = replace(groups[0], groups=groups if len(groups) > 1 else [], media=media)
        return self._model(batch, None if every_token or not shape.chunks else batch.last_tokens)


def _shape_of(counts: list[int]) -> BatchShape:
    return BatchShape(sum(counts), len(counts), len(counts) - counts.count(1))
