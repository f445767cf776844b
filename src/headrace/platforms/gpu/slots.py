"""Builds a batch from the slot table, and writes a step's outcome back to it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.batch import Batch, BatchShape
from headrace.ops.slots import SlotTable

BLOCK = tl.constexpr(512)
DRAFTS = tl.constexpr(64)  # at least a warp wide, so that no two threads hold the same one


@triton.jit(do_not_specialize=["num_rows", "num_tokens"])
def gather_kernel(
    slots: tl.tensor,
    query_starts: tl.tensor,
    computed: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    cache_indices: tl.tensor,
    context_lens: tl.tensor,
    last_tokens: tl.tensor,
    num_rows: tl.tensor,
    num_tokens: tl.tensor,
    tokens_stride: tl.tensor,
    pages_stride: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    """One program a row, and one more for the padding tokens that follow the last."""
    row = tl.program_id(0)
    real = row < num_rows
    start = tl.load(query_starts + row)
    end = tl.load(query_starts + row + 1, real, num_tokens)
    slot = tl.load(slots + row, real, 0).to(tl.int64)
    done = tl.load(computed + slot)
    tl.store(context_lens + row, tl.where(end > start, done + end - start, 0), real)
    tl.store(last_tokens + row, tl.maximum(end - 1, 0), real)
    for first in range(start, end, BLOCK):
        index = first + tl.arange(0, BLOCK)
        inside = index < end
        position = tl.where(real, done + index - start, 0)
        token = tl.load(tokens + slot * tokens_stride + position, inside & real, 0)
        page = tl.load(pages + slot * pages_stride + position // PAGE, inside & real, 0)
        tl.store(token_ids + index, token, inside)
        tl.store(positions + index, position, inside)
        tl.store(cache_indices + index, tl.where(real, page * PAGE + position % PAGE, -1), inside)


def gather_batch(table: SlotTable, slots: Tensor, query_starts: Tensor, shape: BatchShape) -> Batch:
    token_ids, positions, cache_indices = (slots.new_empty(shape.tokens) for _ in range(3))
    context_lens, last_tokens = slots.new_empty(shape.rows), slots.new_empty(shape.rows)
    gather_kernel[(shape.rows + 1,)](
        slots, query_starts, table.computed, table.tokens, table.pages,
        token_ids, positions, cache_indices, context_lens, last_tokens,
        shape.rows, shape.tokens, table.tokens.stride(0), table.pages.stride(0), table.page_size,
    )  # fmt: skip
    return Batch(
        shape, token_ids, positions, cache_indices,
        slots, query_starts, context_lens, last_tokens, table.pages, table.page_size,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def advance_kernel(
    slots: tl.tensor,
    query_starts: tl.tensor,
    sampled: tl.tensor,
    computed: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    appended: tl.tensor,
    num_rows: tl.tensor,
    tokens_stride: tl.tensor,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = row < num_rows
    slot = tl.load(slots + row, real, 0).to(tl.int64)
    count = tl.load(query_starts + row + 1, real) - tl.load(query_starts + row, real)
    token = tl.maximum(tl.load(sampled + row, real), 0)
    done = tl.load(computed + slot, real) + count
    length = tl.load(lengths + slot, real)
    closed = real & (done == length)
    tl.store(computed + slot, done, real)
    tl.store(tokens + slot * tokens_stride + length, token, closed)
    tl.store(lengths + slot, length + 1, closed)
    tl.store(appended + row, closed.to(tl.int32), real)


def advance(table: SlotTable, slots: Tensor, query_starts: Tensor, sampled: Tensor) -> Tensor:
    rows, appended = len(slots), torch.empty_like(sampled)
    advance_kernel[(triton.cdiv(rows, BLOCK.value),)](
        slots, query_starts, sampled, table.computed, table.lengths, table.tokens, appended,
        rows, table.tokens.stride(0),
    )  # fmt: skip
    return appended


@triton.jit(do_not_specialize=["count"])
def write_drafts_kernel(
    drafts: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    tokens_stride: tl.tensor,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real, draft = index < count, drafts + 3 * index
    slot, position = tl.load(draft, real, 0).to(tl.int64), tl.load(draft + 1, real, 0)
    unknown = real & (position >= tl.load(lengths + slot))
    tl.store(tokens + slot * tokens_stride + position, tl.load(draft + 2, real), unknown)


def write_drafts(table: SlotTable, drafts: Tensor) -> None:
    write_drafts_kernel[(triton.cdiv(len(drafts), BLOCK.value),)](
        drafts.contiguous(), table.lengths, table.tokens, len(drafts), table.tokens.stride(0)
    )


@triton.jit(do_not_specialize_on_alignment=["drawn", "limits"])
def accept_drafts_kernel(
    slots: tl.tensor,
    query_starts: tl.tensor,
    drawn: tl.tensor,
    limits: tl.tensor,
    computed: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    appended: tl.tensor,
    tokens_stride: tl.tensor,
) -> None:
    """One program a row."""
    row = tl.program_id(0)
    slot, start = tl.load(slots + row).to(tl.int64), tl.load(query_starts + row)
    count = tl.load(query_starts + row + 1) - start
    length, done = tl.load(lengths + slot), tl.load(computed + slot)
    kept = count
    for first in range(0, count, DRAFTS):
        ahead = first + tl.arange(0, DRAFTS)
        inside, place = ahead < count, tokens + slot * tokens_stride + length + ahead
        token = tl.load(drawn + start + ahead, inside)
        limit = tl.load(limits + start + ahead, inside, count)
        bound = tl.where(token == tl.load(place, inside), limit, tl.minimum(limit, ahead + 1))
        kept = tl.minimum(kept, tl.min(bound))
        tl.store(place, tl.maximum(token, 0), inside)
    tl.store(lengths + slot, length + kept)
    tl.store(computed + slot, done + kept)
    tl.store(appended + row, kept)


def accept_drafts(
    table: SlotTable, slots: Tensor, query_starts: Tensor, drawn: Tensor, limits: Tensor
) -> Tensor:
    appended = torch.empty_like(slots)
    accept_drafts_kernel[(len(slots),)](
        slots, query_starts, drawn, limits, table.computed, table.lengths, table.tokens, appended,
        table.tokens.stride(0), num_warps=1,
    )  # fmt: skip
    return appended
