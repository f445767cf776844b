"""Attention for rows of one token or a few, split over their contexts."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.batch import Batch, KVCache
from headrace.platforms.gpu.attention.geometry import oldest_seen
from headrace.platforms.gpu.attention.plan import FIELDS, Plan
from headrace.platforms.gpu.attention.softmax import (
    HIDDEN,
    NO_SCORE,
    attend_tiles,
    first_pages,
    load_parts,
    start_softmax,
)
from headrace.platforms.gpu.attention.tiling import Tile
from headrace.platforms.gpu.chaining import await_inputs, chain

MERGE_PAIRS = tl.constexpr(32)  # (piece, head) pairs read at a time; twice that of several tokens
MERGE_PIECES = tl.constexpr(8)


@triton.jit
def decode_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    page_table: tl.tensor,
    work: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    arrivals: tl.tensor,
    output: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    G: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LONGEST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program a (piece, KV head), and as many of the row's tokens as ROWS has room for.

    A piece is (pieces in its row or 0, slot, first token, first position, end, the row's first
    piece, token count, context length). A row has at most LONGEST tokens. Whichever of its pieces
    finishes last merges them all, so no second launch is needed.
    If CHAINED, the plan is read early: a fence must stand between its kernel and this one.
    """
    kv_head, index = tl.program_id(0) % G.kv_heads, tl.program_id(0) // G.kv_heads
    piece = work + index * FIELDS
    siblings, slot, token = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2).to(tl.int64)
    first, end, leader = tl.load(piece + 3), tl.load(piece + 4), tl.load(piece + 5)
    TOKENS: tl.constexpr = min(LONGEST, ROWS // G.group)
    if LONGEST == 1:
        count, length, before = 1, end, 0
    else:
        count, length, before = tl.load(piece + 6), tl.load(piece + 7), tl.program_id(1) * TOKENS
    if siblings == 0 and index > 0:
        return
    pages, start = page_table + slot * table_stride, first // KEYS * KEYS
    page = first_pages(pages, start, end, G, KEYS)
    await_inputs(CHAINED)  # some program always waits, or the next kernel's wait would be short
    if siblings == 0 or before >= count:
        return

    HEADS: tl.constexpr = G.kv_heads * G.group
    share = kv_head, before, tl.minimum(count - before, TOKENS)
    offset, heads, real = _pairs(tl.arange(0, ROWS), share, TOKENS, G)
    source = queries + (token + offset) * query_stride + heads * G.key_dim
    query = load_parts(source[:, None], real[:, None], G)
    if LONGEST == 1:
        bounds = first, end - 1
    else:
        newest = tl.minimum(length - count + offset, length - 1)[:, None]
        bounds = oldest_seen(newest, G), newest
    state = start_softmax(sinks, heads, real & (index == leader), G)
    weighted, total, best = attend_tiles(
        state, query, bounds, (keys, values, kv_head, pages), page, start, end, G, True
    )

    # A piece may hold no key that one of the row's tokens sees.
    attended = weighted * (1 / tl.where(total == 0, 1.0, total))[:, None]
    columns, pair = tl.arange(0, G.value_block)[None, :], offset * HEADS + heads
    inside, in_row = real[:, None] & (columns < G.value_dim), pair[:, None] * G.value_dim + columns
    output += token * HEADS * G.value_dim
    if siblings == 1:
        tl.store(output + in_row, attended, inside)
        return

    tl.store(partials + index * LONGEST * HEADS * G.value_dim + in_row, attended, inside)
    tl.store(log_totals + index * LONGEST * HEADS + pair, best + tl.log2(total), real)
    tl.debug_barrier()  # every thread's stores come before the one thread's release
    counter = arrivals + (leader * LONGEST + before) * G.kv_heads + kv_head
    if tl.atomic_add(counter, 1, sem="acq_rel") == siblings - 1:
        tl.store(counter, 0)  # for the next layer
        _merge(output, partials, log_totals, share, leader, leader + siblings, TOKENS, LONGEST, G)


@triton.jit
def _pairs(row: tl.tensor, share: tl.tuple, TOKENS: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    """Each row of a tile's token within the request's row, its head, and whether it exists.

    A program's `share` is a KV head, its first token and its count of tokens.
    """
    kv_head, before, count = share
    if TOKENS == 1:
        return before, kv_head * G.group + row, row < G.group
    else:
        return before + row // G.group, kv_head * G.group + row % G.group, row < count * G.group


@triton.jit
def _merge(
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    share: tl.tuple,
    leader: tl.tensor,
    end: tl.tensor,
    TOKENS: tl.constexpr,
    LONGEST: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Weigh each piece's attention by its softmax denominator. The order is fixed."""
    HEADS: tl.constexpr = G.kv_heads * G.group
    PAIRS: tl.constexpr = triton.next_power_of_2(TOKENS * G.group)
    STEP: tl.constexpr = min(MERGE_PIECES, (MERGE_PAIRS * min(TOKENS, 2) + PAIRS - 1) // PAIRS)
    offset, heads, exists = _pairs(tl.arange(0, PAIRS)[:, None], share, TOKENS, G)
    pair, columns = offset * HEADS + heads, tl.arange(0, G.value_block)[None, :]
    weighted = tl.zeros([PAIRS, columns.shape[1]], tl.float32)
    total, best = tl.zeros([PAIRS, 1], tl.float32), tl.full([PAIRS, 1], NO_SCORE, tl.float32)
    for first in range(leader, end, STEP):
        logs: tl.tuple = ()
        parts: tl.tuple = ()
        new_best = best
        for step in tl.static_range(STEP):  # unrolled, so that the loads are in flight together
            real = exists & (first + step < end)
            entry = (first + step) * LONGEST * HEADS + pair
            part = partials + entry * G.value_dim + columns
            # ".cg" reads past this processor's own cache: other programs wrote these.
            parts += (tl.load(part, real & (columns < G.value_dim), 0.0, cache_modifier=".cg"),)
            logs += (tl.load(log_totals + entry, real, HIDDEN, cache_modifier=".cg"),)
            new_best = tl.maximum(new_best, logs[step])
        decay, best = tl.exp2(best - new_best), new_best
        weighted, total = weighted * decay, total * decay
        for step in tl.static_range(STEP):
            weight = tl.exp2(logs[step] - best)
            weighted, total = weighted + parts[step] * weight, total + weight
    inside = exists & (columns < G.value_dim)
    tl.store(output + pair * G.value_dim + columns, weighted / total, inside)


def decode(
    query: Tensor,
    cache: KVCache,
    batch: Batch,
    plan: Plan,
    sinks: Tensor | None,
    output: Tensor,
    chained: bool = False,
    tile: Tile | None = None,
) -> None:
    """Write the rows of up to `plan.longest` tokens to `output`."""
    tile, heads = tile or plan.tiles(query, cache)[1], plan.heads
    shares = triton.cdiv(plan.longest, tile.rows // heads.group)
    decode_kernel[len(plan.decode_work) * heads.kv_heads, shares](
        query, *cache, sinks, batch.page_table,
        plan.decode_work, plan.partials, plan.log_totals, plan.arrivals, output,
        query.stride(0), batch.page_table.stride(0), heads, **tile.options(), LONGEST=plan.longest,
        **chain(chained), enable_fp_fusion=not plan.uniform,
    )  # fmt: skip
