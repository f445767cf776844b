"""Grouped LoRA: rows are sorted by adapter into tiles, and each layer takes two kernels.

`shrink` multiplies by A. A decode step has few tiles, so the inputs are cut into spans to fill the
device, and `expand` adds the spans' sums in order before it multiplies by B. Tiles and spans do not
follow the batch, so a row's delta is the same to the bit in any batch.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.lora import ALIGNMENT, LoraWeights
from headrace.platforms.gpu.chaining import await_inputs, chain
from headrace.platforms.gpu.experts.grouped import FIELDS, sort_pairs

ROWS = tl.constexpr(16)  # in a tile
RANKS = tl.constexpr(16)  # taken at a time
MOST_SPANS = 16


class Tiling(NamedTuple):
    """benchmarks/lora.py sweeps these."""

    span: int = 512  # the fewest inputs for one program of `shrink`
    depth: int = 128  # of which it takes this many at a time
    shrink_warps: int = 2
    columns: int = 256  # outputs for one program of `expand`
    expand_warps: int = 4


TILING = Tiling()


@triton.jit
def _part_of(index: tl.tensor, EDGES: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """Each part has blocks of COLUMNS. Returns a block's part, its number there, and the edges."""
    part, block, left, right = index * 0, index, index * 0, index * 0 + EDGES[1]
    before = 0
    for each in tl.static_range(1, len(EDGES) - 1):
        before += (EDGES[each] - EDGES[each - 1] + COLUMNS - 1) // COLUMNS
        past = index >= before
        part, block = tl.where(past, each, part), tl.where(past, index - before, block)
        left, right = tl.where(past, EDGES[each], left), tl.where(past, EDGES[each + 1], right)
    return part, block, left, right


@triton.jit(do_not_specialize=["table_stride"])
def shrink_kernel(
    x: tl.tensor,
    sums: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    pool_stride: tl.tensor,
    table_stride: tl.tensor,
    EDGES: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARING: tl.constexpr,
    RANK_BLOCKS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program a tile, a block of one part's ranks, and a span of the inputs.

    `sums` is float32 [sorted rows, parts, RANK_BLOCKS, spans, RANKS].
    """
    SPANS: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    ACROSS: tl.constexpr = (len(EDGES) - 1) * RANK_BLOCKS * SPANS
    entry, cell = tiles + tl.program_id(0) // ACROSS * FIELDS, tl.program_id(0) % ACROSS
    part, lowest = cell // (RANK_BLOCKS * SPANS), cell // SPANS % RANK_BLOCKS * RANKS
    await_inputs(CHAINED)
    group, first, end = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if first >= end:
        return
    sorted_row = first + tl.arange(0, ROWS)
    real = sorted_row < end
    source = tl.load(order + sorted_row, real, 0).to(tl.int64) // SHARING
    listed = table + group // EXPERTS * table_stride + part * 2
    offset, rank = tl.load(listed), tl.load(listed + 1).to(tl.int32)
    if lowest >= rank:
        return

    width = EDGES[1]
    for each in tl.static_range(1, len(EDGES) - 1):
        width = tl.where(part == each, EDGES[each + 1] - EDGES[each], width)
    offset += group // EXPERTS * pool_stride + group % EXPERTS * rank * (INPUTS + width)
    unit = lowest + tl.arange(0, RANKS)
    factor = pool + tl.multiple_of(offset, ALIGNED) + unit[None, :] * INPUTS
    total = tl.zeros([ROWS, RANKS], tl.float32)
    for step in range(0, SPAN, DEPTH):
        at = cell % SPANS * SPAN + step + tl.arange(0, DEPTH)
        inside = at < INPUTS
        given = tl.load(x + source[:, None] * INPUTS + at[None, :], real[:, None] & inside, 0.0)
        a = tl.load(factor + at[:, None], inside[:, None] & (unit < rank), 0.0)
        total = tl.dot(given, a, total, input_precision="ieee")
    target = sums + (sorted_row.to(tl.int64) * ACROSS + cell) * RANKS
    tl.store(target[:, None] + tl.arange(0, RANKS), total, real[:, None])


@triton.jit(do_not_specialize=["table_stride"])
def expand_kernel(
    y: tl.tensor,
    sums: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    pool_stride: tl.tensor,
    table_stride: tl.tensor,
    EDGES: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANK_BLOCKS: tl.constexpr,
    SPANS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program a tile and one of the ACROSS blocks of outputs."""
    PARTS: tl.constexpr = len(EDGES) - 1
    entry = tiles + tl.program_id(0) // ACROSS * FIELDS
    part, block, left, right = _part_of(tl.program_id(0) % ACROSS, EDGES, COLUMNS)
    left, width = tl.multiple_of(left, ALIGNED), tl.multiple_of(right - left, ALIGNED)
    await_inputs(CHAINED)
    group, first, end = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if first >= end:
        return
    sorted_row = first + tl.arange(0, ROWS)
    real = sorted_row < end
    row = tl.load(order + sorted_row, real, 0).to(tl.int64)
    listed = table + group // EXPERTS * table_stride + part * 2
    offset, rank = tl.load(listed), tl.load(listed + 1).to(tl.int32)
    if rank == 0:
        return

    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    outputs, wanted = y + row[:, None] * EDGES[PARTS] + left + column, column < width
    before = tl.load(outputs, real[:, None] & wanted, 0.0)
    offset += group // EXPERTS * pool_stride + group % EXPERTS * rank * (INPUTS + width)
    factor = pool + tl.multiple_of(offset, ALIGNED) + rank * INPUTS + column
    cells = sums + (sorted_row.to(tl.int64) * PARTS + part) * (RANK_BLOCKS * SPANS * RANKS)
    cells = cells[:, None] + tl.arange(0, RANKS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for lowest in range(0, RANKS if RANK_BLOCKS == 1 else rank, RANKS):
        unit = lowest + tl.arange(0, RANKS)[:, None]
        b = tl.load(factor + unit * width, (unit < rank) & wanted, 0.0)
        narrow = tl.zeros([ROWS, RANKS], tl.float32)
        for span in tl.static_range(SPANS):
            narrow += tl.load(cells + lowest * SPANS + span * RANKS, real[:, None], 0.0)
        total = tl.dot(narrow.to(b.dtype), b, total, input_precision="ieee")
    tl.store(outputs, before.to(tl.float32) + total, real[:, None] & wanted)


def plan_lora(groups: Tensor, count: int, chained: bool = False) -> Any:
    return sort_pairs(groups[:, None], count, ROWS.value, chained)


def add_lora(
    y: Tensor,
    x: Tensor,
    plan: Any,
    weights: LoraWeights,
    chained: bool = False,
    tiling: Tiling = TILING,
) -> Tensor:
    (order, tiles), (pool, table, edges, max_rank, experts), inputs = plan, weights, x.shape[1]
    span = max(tiling.span, triton.next_power_of_2(triton.cdiv(inputs, MOST_SPANS)))
    span = min(span, triton.cdiv(inputs, tiling.depth) * tiling.depth)
    spans, rank_blocks = triton.cdiv(inputs, span), triton.cdiv(max_rank, RANKS.value)
    cells, aligned = (len(edges) - 1) * rank_blocks * spans, math.gcd(ALIGNMENT, inputs, *edges)
    across = sum(triton.cdiv(right - left, tiling.columns) for left, right in pairwise(edges))
    sums = x.new_empty(len(y), cells, RANKS.value, dtype=torch.float32)
    shared = (
        sums,
        order,
        tiles,
        pool,
        table,
        pool.stride(0),
        table.stride(0),
        edges,
        inputs,
        experts,
    )
    shrink_kernel[(len(tiles) * cells,)](
        x, *shared, len(y) // len(x), rank_blocks, span, tiling.depth, aligned,
        num_warps=tiling.shrink_warps, num_stages=4 if x.element_size() == 2 else 2,
        **chain(chained),
    )  # fmt: skip
    expand_kernel[(len(tiles) * across,)](
        y, *shared, rank_blocks, spans, tiling.columns, across, aligned,
        num_warps=tiling.expand_warps, num_stages=1, **chain(chained),
    )  # fmt: skip
    return y
