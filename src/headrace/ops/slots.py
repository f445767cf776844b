"""The state of running requests, which the device owns, and the ops that step it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.ops.batch import Batch, BatchShape


@dataclass(frozen=True)
class SlotTable:
    """Indexed by slot. All int32."""

    tokens: Tensor  # [slots, max_model_len]
    pages: Tensor  # [slots, max pages]
    lengths: Tensor  # [slots] tokens known
    computed: Tensor  # [slots] tokens whose keys and values are in the cache
    prompt_lens: Tensor  # [slots]
    page_size: int


def gather_batch(table: SlotTable, slots: Tensor, query_starts: Tensor, shape: BatchShape) -> Batch:
    """Build the batch in which each row takes its slot's next uncomputed tokens."""
    counts = query_starts.diff()
    context_lens = torch.where(counts > 0, table.computed[slots] + counts, 0)
    index = torch.arange(shape.tokens, dtype=torch.int32, device=slots.device)
    real = index < query_starts[-1]
    row = torch.searchsorted(query_starts[1:], index, right=True).clamp_(max=shape.rows - 1)
    slot = slots[row]
    positions = torch.where(real, table.computed[slot] + index - query_starts[row], 0)
    pages = table.pages[slot, positions // table.page_size]
    return Batch(
        shape=shape,
        token_ids=torch.where(real, table.tokens[slot, positions], 0),
        positions=positions,
        cache_indices=torch.where(real, pages * table.page_size + positions % table.page_size, -1),
        slots=slots,
        query_starts=query_starts,
        context_lens=context_lens,
        last_tokens=(query_starts[1:] - 1).clamp_(min=0),
        page_table=table.pages,
        page_size=table.page_size,
    )


def advance(table: SlotTable, slots: Tensor, query_starts: Tensor, sampled: Tensor) -> Tensor:
    """Count each row's tokens as computed; where that closes its gap, append its sampled token.

    Takes no padding rows. A negative token is stored as 0, so that a step already queued behind
    this one stays in bounds. Returns [rows] int32: how many tokens each row appended.
    """
    computed = table.computed[slots] + query_starts.diff()
    lengths = table.lengths[slots]
    appended = computed == lengths
    table.tokens[slots, lengths] = sampled.clamp(min=0)  # past the end, unless it is appended
    table.computed[slots] = computed
    table.lengths[slots] = lengths + appended
    return appended.int()


def write_drafts(table: SlotTable, drafts: Tensor) -> None:
    """Store each (slot, position, token) of `drafts`, [n, 3] int32, unless that token is known."""
    slots, positions, tokens = drafts.T
    known = positions < table.lengths[slots]
    table.tokens[slots, positions] = torch.where(known, table.tokens[slots, positions], tokens)


def accept_drafts(
    table: SlotTable, slots: Tensor, query_starts: Tensor, drawn: Tensor, limits: Tensor
) -> Tensor:
    """Append each row's `drawn` tokens, up to and with the first that differs from its draft.

    A row's drafts lie in the table from its length on. It keeps no more tokens than it has, nor
    than the least of its `limits`, which like `drawn` are [tokens] int32. Those kept count as
    computed, and what lies past them is undefined. Takes no padding rows, and stores a negative
    token as 0. Returns [rows] int32: how many tokens each row appended.
    """
    index = torch.arange(len(drawn), dtype=torch.int32, device=slots.device)
    row = torch.searchsorted(query_starts[1:], index, right=True)
    slot, ahead = slots[row], index - query_starts[row]
    positions = table.lengths[slot] + ahead
    agreed = drawn == table.tokens[slot, positions]
    bounds = torch.where(agreed, limits, limits.minimum(ahead + 1))
    kept = query_starts.diff().scatter_reduce_(0, row, bounds, "amin")
    table.tokens[slot, positions] = drawn.clamp(min=0)
    table.lengths.index_add_(0, slots, kept)
    table.computed.index_add_(0, slots, kept)
    return kept
