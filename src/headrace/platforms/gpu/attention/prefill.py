"""Attention for rows of several tokens."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.batch import Batch, KVCache
from headrace.platforms.gpu.attention.geometry import oldest_seen
from headrace.platforms.gpu.attention.plan import FIELDS, PREFILL_ROWS, Plan
from headrace.platforms.gpu.attention.softmax import (
    attend_tiles,
    first_pages,
    load_parts,
    start_softmax,
)
from headrace.platforms.gpu.attention.tiling import Tile


@triton.jit
def prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    page_table: tl.tensor,
    work: tl.tensor,
    output: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    G: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program a (piece, tile of it, KV head).

    A request's tokens times the heads that share the KV head make one list of query rows, and a
    piece is one part of that list: (token count or 0, slot, first token, its position, part).
    """
    TILES: tl.constexpr = PREFILL_ROWS // ROWS
    kv_head, index = tl.program_id(0) % G.kv_heads, tl.program_id(0) // G.kv_heads
    piece = work + index // TILES * FIELDS
    count, slot, start = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    position, tile = tl.load(piece + 3), tl.load(piece + 4) * TILES + index % TILES
    if tile * ROWS >= count * G.group:
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    real, heads = row < count * G.group, kv_head * G.group + row % G.group
    token = (start + row // G.group).to(tl.int64)
    source = queries + (token * query_stride + heads * G.key_dim)[:, None]
    query = load_parts(source, real[:, None], G)

    pages = page_table + slot * table_stride
    cache = keys, values, kv_head, pages
    newest = (position + row // G.group)[:, None]
    bounds = oldest_seen(newest, G), newest
    earliest = position + tile * ROWS // G.group  # the positions of the tile's first and last token
    latest = position + tl.minimum((tile * ROWS + ROWS - 1) // G.group, count - 1)
    # Keys come in three runs: at the window's edge, seen by every row, and on the diagonal.
    diagonal = (earliest + 1) // KEYS * KEYS
    shared = tl.minimum(tl.cdiv(oldest_seen(latest, G), KEYS) * KEYS, diagonal)
    edges = oldest_seen(earliest, G) // KEYS * KEYS, shared, diagonal, latest + 1
    state = start_softmax(sinks, heads, real, G)
    for run in tl.static_range(0 if G.window else 1, 3):
        page = first_pages(pages, edges[run], edges[run + 1], G, KEYS)
        state = attend_tiles(
            state, query, bounds, cache, page, edges[run], edges[run + 1], G, MASKED=run != 1
        )

    columns = tl.arange(0, G.value_block)[None, :]
    target = output + ((token * G.kv_heads * G.group + heads) * G.value_dim)[:, None] + columns
    tl.store(target, state[0] * (1 / state[1])[:, None], real[:, None] & (columns < G.value_dim))


def prefill(
    query: Tensor,
    cache: KVCache,
    batch: Batch,
    plan: Plan,
    sinks: Tensor | None,
    output: Tensor,
    tile: Tile | None = None,
) -> None:
    """Write the rows of several tokens to `output`."""
    tile = tile or plan.tiles(query, cache)[0]
    tiles = len(plan.prefill_work) * PREFILL_ROWS.value // tile.rows
    prefill_kernel[(tiles * plan.heads.kv_heads,)](
        query, *cache, sinks, batch.page_table, plan.prefill_work, output,
        query.stride(0), batch.page_table.stride(0), plan.heads, **tile.options(),
        enable_fp_fusion=not plan.uniform,
    )  # fmt: skip
