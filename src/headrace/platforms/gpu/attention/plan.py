"""Lists a step's pieces of attention work, on the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.batch import AttentionSpec, Batch, KVCache
from headrace.platforms.gpu.attention.geometry import Geometry, geometry_of, oldest_seen
from headrace.platforms.gpu.attention.tiling import Tile, choose_split, choose_tiles, merged_entries

FIELDS = tl.constexpr(8)  # int32s in one piece of work; the kernels say what they are
PIECES = tl.constexpr(8)  # listed by one program
# Multiples of every tile size, so that one plan serves any of them.
PREFILL_ROWS = tl.constexpr(128)
DECODE_KEYS = tl.constexpr(64)
MOST_DECODED = 8  # tokens in a row that the decode kernel takes
UNSPLIT = 1 << 30  # a span that no context reaches


class Plan(NamedTuple):
    heads: Geometry
    longest: int  # rows of up to this many tokens go to the decode kernel
    uniform: bool  # a token gets the same bits from either kernel, whatever the batch
    prefill_work: Tensor  # [pieces, FIELDS]; empty if no row can be longer
    decode_work: Tensor
    partials: Tensor  # [decode pieces, longest, heads, value_dim] float32: a piece's attention
    log_totals: Tensor  # [decode pieces, longest, heads]: log2 of its softmax denominator
    arrivals: Tensor  # [decode pieces, longest, kv_heads]: finished pieces, at a row's first

    def tiles(self, query: Tensor, cache: KVCache) -> tuple[Tile, Tile]:
        """For prefill and for decode."""
        sizes = query.element_size(), cache.keys.element_size()
        return choose_tiles(self.heads, self.longest, self.uniform, *sizes, query.device)


@triton.jit
def _read_rows(batch: tl.tuple, row: tl.tensor) -> tl.tuple:
    """Each row's slot, first token, token count and context length: zeros past the last row."""
    slots, query_starts, context_lens, num_rows = batch
    real = row < num_rows
    start = tl.load(query_starts + row, real, 0)
    count = tl.load(query_starts + row + 1, real, 0) - start
    return tl.load(slots + row, real, 0), start, count, tl.load(context_lens + row, real, 0)


@triton.jit
def _longest_first(batch: tl.tuple, MAX_ROWS: tl.constexpr) -> tl.tensor:
    """The rows in falling order of context, so that a kernel's last programs are its shortest."""
    rows = tl.arange(0, MAX_ROWS)
    if batch[3] > 1:
        lengths = tl.minimum(_read_rows(batch, rows)[3], (1 << 30) // MAX_ROWS)
        rows = tl.sort(lengths * MAX_ROWS + rows, descending=True) % MAX_ROWS
    return rows


@triton.jit
def _locate(rows: tl.tensor, pieces: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Given how many pieces each of `rows` has: each `piece`'s row, and that row's first piece."""
    ends = tl.cumsum(pieces)
    owns = ((ends - pieces)[None, :] <= piece[:, None]) & (piece[:, None] < ends[None, :])
    nobody = rows.shape[0]
    row = tl.min(tl.where(owns, rows[None, :], nobody), 1)
    return row, tl.sum(tl.where(owns, (ends - pieces)[None, :], 0), 1)


@triton.jit
def _cut(length: tl.tensor, count: tl.tensor, span: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The first position that the last `count` of `length` tokens see, and how many spans."""
    oldest = oldest_seen(length - count, G)
    return oldest, tl.cdiv(length, span) - oldest // span


@triton.jit
def _write(work: tl.tensor, piece: tl.tensor, capacity: tl.tensor, fields: tl.tuple) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(work + piece * FIELDS + field, fields[field], piece < capacity)


@triton.jit(do_not_specialize=["num_rows", "prefill_capacity", "decode_capacity", "longest_row"])
def plan_kernel(
    slots: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    prefill_work: tl.tensor,
    decode_work: tl.tensor,
    arrivals: tl.tensor,
    num_rows: tl.tensor,
    prefill_capacity: tl.tensor,
    decode_capacity: tl.tensor,
    decode_pieces: tl.tensor,
    shortest_piece: tl.tensor,
    longest_row: tl.tensor,
    entries: tl.tensor,
    G: tl.constexpr,
    MAX_ROWS: tl.constexpr,
) -> None:
    """Every program counts the pieces of all rows, then fills in its own share of both lists."""
    batch = slots, query_starts, context_lens, num_rows
    piece = tl.program_id(0) * PIECES + tl.arange(0, PIECES)
    rows = _longest_first(batch, MAX_ROWS)
    _, _, counts, lengths = _read_rows(batch, rows)

    # Cuts fall on multiples of `span`, so tiles sit at the same positions whatever the batch.
    decodes = (counts > 0) & (counts <= longest_row)
    seen = tl.sum(tl.where(decodes, _cut(lengths, counts, 1, G)[1], 0))
    span = tl.maximum(tl.cdiv(seen, decode_pieces), shortest_piece)
    if longest_row > (0 if G.latent else 1):
        # One program merges a row, and a piece's result is as large as `entries` of the cache. At
        # this span, merging the longest row takes as long as reading one piece of it.
        longest = tl.max(tl.where(decodes, _cut(lengths, counts, 1, G)[1], 0)).to(tl.float32)
        span = tl.maximum(span, tl.sqrt(longest * entries).to(tl.int32))
    span = tl.cdiv(span, DECODE_KEYS) * DECODE_KEYS
    row, leader = _locate(rows, tl.where(decodes, _cut(lengths, counts, span, G)[1], 0), piece)
    slot, start, count, length = _read_rows(batch, row)
    oldest, siblings = _cut(length, count, span, G)
    cut = (oldest // span + piece - leader) * span
    first, end = tl.maximum(cut, oldest), tl.minimum(cut + span, length)
    fields = siblings, slot, start, first, end, leader, count, length
    _write(decode_work, piece, decode_capacity, fields)
    counters = longest_row * G.kv_heads
    for counter in range(counters):
        tl.store(arrivals + piece * counters + counter, 0, piece < decode_capacity)

    if tl.program_id(0) * PIECES < prefill_capacity:
        parts = tl.where(counts > longest_row, tl.cdiv(counts * G.group, PREFILL_ROWS), 0)
        row, leader = _locate(rows, parts, piece)
        slot, start, count, length = _read_rows(batch, row)
        # A row's last part has the most keys to read, so it goes first.
        part = tl.maximum(tl.cdiv(count * G.group, PREFILL_ROWS) - 1 - (piece - leader), 0)
        _write(prefill_work, piece, prefill_capacity, (count, slot, start, length - count, part))


def make_plan(batch: Batch, spec: AttentionSpec, uniform: bool = False) -> Plan:
    heads, shape = geometry_of(spec, batch.page_size), batch.shape
    split = choose_split(heads.kv_heads, batch.slots.device)
    # Each row may end in a short piece, and under a window it may begin with one too.
    decode = split.pieces + shape.rows * (2 if heads.window else 1)
    if uniform:
        split, decode = split._replace(shortest=UNSPLIT), shape.rows
    longest, prefill = 1, 0
    if shape.chunks and 0 < shape.longest <= MOST_DECODED:
        longest = shape.longest
    elif shape.chunks:
        prefill = shape.tokens * heads.group // PREFILL_ROWS.value + shape.chunks
    empty = batch.slots.new_empty
    plan = Plan(
        heads,
        longest,
        uniform,
        prefill_work=empty(prefill, FIELDS.value),
        decode_work=empty(decode, FIELDS.value),
        partials=empty(decode, longest, spec.heads, heads.value_dim, dtype=torch.float32),
        log_totals=empty(decode, longest, spec.heads, dtype=torch.float32),
        arrivals=empty(decode, longest, heads.kv_heads),
    )
    plan_kernel[(triton.cdiv(max(prefill, decode), PIECES.value),)](
        batch.slots, batch.query_starts, batch.context_lens,
        plan.prefill_work, plan.decode_work, plan.arrivals,
        shape.rows, prefill, decode, split.pieces, split.shortest, longest,
        merged_entries(heads, longest),
        heads, max(2, triton.next_power_of_2(len(batch.page_table))),
    )  # fmt: skip
    return plan
