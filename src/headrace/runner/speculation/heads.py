"""Drafters that run a head on the target's hidden states.

After each step a head caches the tokens that the target computed, which takes little more than its
projections. Everything else waits until drafts are wanted. Both halves run through a `Forward`, and
so from graphs.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

import torch
from torch import Tensor

from headrace.config.engine import EngineConfig
from headrace.config.speculation import MOST_DRAFTS, Speculation
from headrace.errors import StartupError
from headrace.layers.attention import CachedAttention
from headrace.models.base import Model
from headrace.models.heads.base import ChainHead, Head
from headrace.models.heads.dflash import DFlash
from headrace.models.heads.load import load_head
from headrace.models.heads.target import describe_target
from headrace.models.loader import LoadedModel
from headrace.ops.batch import Batch, BatchShape
from headrace.ops.sampling import SamplingTable
from headrace.ops.slots import SlotTable
from headrace.platforms.base import Platform
from headrace.runner.forward import Forward, graph_shapes, verifying_shapes
from headrace.runner.speculation.drafter import Drafter, Stage, Step


class _Pass(Model):
    """Part of a drafter's work, as the model that a `Forward` runs. `layers` get their plans."""

    def __init__(
        self, run: Callable[[Batch], Tensor], width: int, layers: list[CachedAttention]
    ) -> None:
        super().__init__()
        self._run, self.hidden_size, self._layers = run, width, layers

    def forward(self, batch: Batch, keep: Tensor | None) -> Tensor:
        output = self._run(batch)
        return output if keep is None else output.index_select(0, keep)

    def attention_layers(self) -> list[CachedAttention]:
        return self._layers


class HeadDrafter(Drafter):
    _drafting: Forward  # takes rows of one token
    _most_rows: int

    def __init__(self, head: Head, target: LoadedModel) -> None:
        super().__init__()
        self.head, self._target = head, target
        self.tapped_layers, self.reads_hidden = head.tapped_layers, not head.tapped_layers

    def _attach(self, stage: Stage, tables: list[SlotTable]) -> None:
        """`tables` give the tokens of a step as the head takes them."""
        self._stage, self._slots = stage, len(stage.tables[0].lengths)
        self._fused = self._buffer(max(stage.max_tokens, self._slots))
        self._following = self._forward(self._store, 0, self.head.attending_to_store(), tables)

    def _buffer(self, rows: int) -> Tensor:
        device = self._stage.platform.device
        return torch.zeros(rows, self.head.hidden_size, dtype=self._target.dtype, device=device)

    def _forward(
        self,
        run: Callable[[Batch], Tensor],
        width: int,
        layers: list[CachedAttention],
        tables: list[SlotTable],
    ) -> Forward:
        model = replace(self._target, module=_Pass(run, width, layers))
        return Forward(self._stage.platform, model, tables, drafts=not width)

    def record(self) -> None:
        tokens, drafts = self._stage.max_tokens, self._stage.most_drafts
        shapes = graph_shapes(self._slots, tokens) + verifying_shapes(self._slots, tokens, drafts)
        self._following.record(shapes)
        self._drafting.record([s for s in graph_shapes(self._most_rows, tokens) if not s.chunks])

    def follow(self, step: Step) -> None:
        features = step.hidden if self.reads_hidden else step.taps
        assert features is not None
        self._fused[: len(features)] = self.head.fuse(features)
        self._following.copy_rows(step.slots, step.query_starts)
        if step.longest:
            self._following.all_hidden(step.counts, [], step.longest)
        else:
            self._following.last_hidden(step.counts, [])

    def _store(self, batch: Batch) -> Tensor:
        states = self._fused[: batch.shape.tokens]
        self.head.store(batch, states)
        return states[:, :0]


class ChainDrafter(HeadDrafter):
    """EAGLE, EAGLE-3 and MTP.

    An entry of its cache depends on the token after it. So the last entry of a shared prefix may
    have been made with another request's next token, which can only make a draft less apt.
    """

    head: ChainHead

    def attach(self, stage: Stage) -> None:
        ahead = [replace(table, tokens=table.tokens[:, 1:]) for table in stage.before]
        self._attach(stage, ahead)
        self._most_rows = self._slots
        self._states = self._buffer(self._slots + 1)  # the last is for padding rows to write
        # A draft starts from the last position that the target computed, which is one back.
        self._positions = torch.zeros_like(stage.before[0].computed)
        back = [replace(table, computed=self._positions) for table in ahead]
        width = self.head.hidden_size
        self._drafting = self._forward(self._extend, width, self.attention_layers(), back)

    def propose(self, slots: list[int], count: int) -> None:
        ops, table, ones = self._stage.platform.ops, self._stage.before[0], [1] * len(slots)
        rows, query_starts = self._drafting.load_rows(slots, ones)
        for _ in range(count):
            torch.sub(table.computed, 1, out=self._positions)
            logits = self.head.vocabulary.logits(self._drafting.last_hidden(ones, []))
            drawn = ops.sample(logits, self._stage.sampling, rows, table.lengths)
            ops.advance(table, rows, query_starts, drawn)

    def _store(self, batch: Batch) -> Tensor:
        rejected = batch.context_lens - self._stage.tables[0].computed.index_select(0, batch.slots)
        last_kept = (batch.last_tokens - rejected).clamp_(0, batch.shape.tokens - 1)
        self._remember(batch, self._fused.index_select(0, last_kept))
        return super()._store(batch)

    def _extend(self, batch: Batch) -> Tensor:
        output, states = self.head(batch, self._states.index_select(0, batch.slots))
        self._remember(batch, states)
        return output

    def _remember(self, batch: Batch, states: Tensor) -> None:
        self._states[batch.slots.masked_fill(batch.context_lens == 0, self._slots)] = states


class BlockDrafter(HeadDrafter):
    """DFlash. Its block keeps one size however few drafts are wanted, as masks see each other."""

    head: DFlash

    def __init__(self, head: DFlash, target: LoadedModel, drafts: int | None) -> None:
        """With no `drafts` it fills in the block that it was trained on."""
        super().__init__(head, target)
        most = head.block_size - head.first_draft
        drafts = drafts or min(most, MOST_DRAFTS)
        if drafts > most:
            raise StartupError(
                f"It drafts blocks of {most} tokens, and num_speculative_tokens is {drafts}. "
                f"Set that to {most} or less."
            )
        self._size, self.reach = head.first_draft + drafts, drafts

    def attach(self, stage: Stage) -> None:
        self._attach(stage, stage.before)
        # Memory is planned for steps of `max_tokens`, so more blocks than that go in turns.
        self._most_rows = min(self._slots, stage.max_tokens // self._size)
        width = stage.most_drafts * self.head.hidden_size
        self._drafting = self._forward(self._fill, width, [], stage.before)
        self._ahead = torch.arange(
            stage.most_drafts, dtype=torch.int32, device=stage.platform.device
        )

    def propose(self, slots: list[int], count: int) -> None:
        for first in range(0, len(slots), self._most_rows):
            self._propose(slots[first : first + self._most_rows], count)

    def _propose(self, slots: list[int], count: int) -> None:
        stage, ones = self._stage, [1] * len(slots)
        rows, _ = self._drafting.load_rows(slots, ones)
        hidden = self._drafting.last_hidden(ones, []).unflatten(1, (stage.most_drafts, -1))
        logits = self.head.vocabulary.logits(hidden[:, :count].flatten(0, 1).contiguous())
        # Each draft is sampled as if it had a slot of its own.
        owners = rows[:, None].expand(-1, count).flatten()
        positions = (stage.before[0].lengths[rows, None] + self._ahead[:count]).flatten()
        columns = (getattr(stage.sampling, field.name) for field in fields(SamplingTable))
        sampling = SamplingTable(*(column.index_select(0, owners) for column in columns))
        each = torch.arange(len(owners), dtype=torch.int32, device=owners.device)
        drawn = stage.platform.ops.sample(logits, sampling, each, positions)
        stage.before[0].tokens[owners, positions] = drawn.clamp_(min=0)

    def _fill(self, anchors: Batch) -> Tensor:
        ops, rows, starts = self._stage.platform.ops, anchors.shape.rows, anchors.query_starts
        shape, spans = BatchShape(rows * self._size, rows, rows, self._size), starts * self._size
        blocks = [ops.gather_batch(t, anchors.slots, spans, shape) for t in self._stage.before]
        ends = [
            replace(anchors.of(group), context_lens=block.context_lens, plans={}, groups=[])
            for group, block in enumerate(blocks)
        ]
        batch, last = (replace(groups[0], groups=groups) for groups in (blocks, ends))
        return self.head(anchors.token_ids, batch, last).flatten(1)


def load_head_drafter(
    settings: Speculation,
    config: EngineConfig,
    folder: Path,
    platform: Platform,
    target: LoadedModel,
) -> HeadDrafter:
    """`config` and `folder` are those of the checkpoint that holds the head."""
    described = describe_target(target.module, target.max_length)
    head = load_head(settings.method, config, folder, platform, described, target.dtype)
    if isinstance(head, DFlash):
        return BlockDrafter(head, target, config.speculative_config.get("num_speculative_tokens"))
    return ChainDrafter(head, target)
