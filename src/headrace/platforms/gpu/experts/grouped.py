"""Experts for many tokens: sort, two grouped matrix products, and a weighted sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.experts import ExpertWeights, Routes
from headrace.platforms.gpu.chaining import await_inputs, chain
from headrace.platforms.gpu.experts.product import activate, below, multiply
from headrace.platforms.gpu.experts.tiling import Tile, expert_tile

FIELDS = tl.constexpr(4)  # int32s in a tile's entry: expert, first sorted pair, the expert's end
SORTED_PAIRS = tl.constexpr(4096)  # read at a time
LISTED_TILES = tl.constexpr(256)  # written at a time
SUMMED_COLUMNS = 1024


@triton.jit
def _tiles_before(expert: tl.tensor, pairs: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """A bound on the tiles of the experts before this one, which have `pairs` among them.

    From one expert to the next it grows by at least that expert's tiles. So each finds its place in
    the list with no word from the others, at the price of some empty entries.
    """
    return tl.minimum(pairs, pairs // rows + expert)


@triton.jit(do_not_specialize=["tokens", "rows", "capacity"])
def sort_kernel(
    experts: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    TOP_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program an expert. It puts its pairs in `order`, and lists its tiles of `rows` pairs."""
    expert, pairs, lane = tl.program_id(0), tokens * TOP_K, tl.arange(0, SORTED_PAIRS)
    await_inputs(CHAINED)
    earlier = tl.zeros([SORTED_PAIRS], tl.int32)
    for first in range(0, pairs, SORTED_PAIRS):
        chosen = tl.load(experts + first + lane, first + lane < pairs, -1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, pairs, SORTED_PAIRS):
        own = tl.load(experts + first + lane, first + lane < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32)) - 1, first + lane, own)
        end += tl.sum(own.to(tl.int32))

    base, stop = _tiles_before(expert, start, rows), _tiles_before(expert + 1, end, rows)
    stop = tl.where(expert == tl.num_programs(0) - 1, capacity, stop)
    for first in range(base, stop, LISTED_TILES):
        tile = first + tl.arange(0, LISTED_TILES)
        tl.store(tiles + tile * FIELDS, expert, tile < stop)
        tl.store(tiles + tile * FIELDS + 1, start + (tile - base) * rows, tile < stop)
        tl.store(tiles + tile * FIELDS + 2, end, tile < stop)


@triton.jit
def grouped_kernel(
    x: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    GATING: tl.constexpr,
    SORTED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program a tile of pairs and COLUMNS of the WIDTH rows of their expert's matrix.

    With a GATING, it goes from tokens to sorted pairs, and takes gate and up rows by turns, so that
    the two meet in one thread. Without, it goes to pairs in the order of tokens. It reads sorted
    pairs if SORTED, and otherwise a row of `x` for each TOP_K pairs.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    entry, block = tiles + tl.program_id(0) // ACROSS * FIELDS, tl.program_id(0) % ACROSS
    await_inputs(CHAINED)
    expert, first, end = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if first >= end:
        return

    place, column = first + tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)
    real, inside = place < end, below(column, WIDTH, COLUMNS)
    pair = tl.load(order + place, real, 0)
    source = place if SORTED else pair // TOP_K
    if GATING is not None:
        row = expert * WIDTH + column % 2 * (WIDTH // 2) + column // 2
    else:
        row = expert * WIDTH + column
    x += source.to(tl.int64) * INPUTS
    total = multiply(x, real, matrices + row * INPUTS, inside, INPUTS, DEPTH)
    if biases is not None:
        total += tl.load(biases + row, inside).to(tl.float32)[None, :]
    if GATING is not None:
        gate, up = tl.split(tl.reshape(total, [ROWS, COLUMNS // 2, 2]))
        _store_rows(output, place, real, block, activate(gate, up, GATING), WIDTH // 2)
    else:
        _store_rows(output, pair, real, block, total, WIDTH)


@triton.jit
def _store_rows(
    output: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    block: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = values.shape[1]
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    target = output + row.to(tl.int64)[:, None] * WIDTH + column[None, :]
    tl.store(target, values, real[:, None] & below(column, WIDTH, COLUMNS)[None, :])


@triton.jit
def sum_kernel(
    outputs: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    shared: tl.tensor,
    result: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program a block of one token's columns. The order of the sum is fixed."""
    ACROSS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // ACROSS).to(tl.int64)
    column = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    inside, total = column < HIDDEN, tl.zeros([BLOCK], tl.float32)
    await_inputs(CHAINED)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        output = tl.load(outputs + pair * HIDDEN + column, inside).to(tl.float32)
        output = tl.where(tl.load(experts + pair) < EXPERTS, output, 0.0)  # or nothing wrote it
        total += output * tl.load(shares + pair).to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * HIDDEN + column, inside).to(tl.float32)
    tl.store(result + token * HIDDEN + column, total, inside)


def sort_pairs(experts: Tensor, count: int, rows: int, chained: bool) -> tuple[Tensor, Tensor]:
    """The pairs in order, and their tiles of `rows`. Experts outside `count` are left out."""
    (tokens, top_k), pairs = experts.shape, experts.numel()
    capacity = min(pairs, pairs // rows + count)  # as `_tiles_before`, for all experts
    order = experts.new_empty(pairs, dtype=torch.int32)
    tiles = order.new_empty(capacity, FIELDS.value)
    sort_kernel[(count,)](
        experts, order, tiles, tokens, rows, capacity, top_k, num_warps=8, **chain(chained)
    )
    return order, tiles


def project_experts(
    x: Tensor, experts: Tensor, weights: Any, down: bool, chained: bool = False
) -> Tensor:
    matrices = weights.down if down else weights.gate_up
    (count, width, inputs), pairs = matrices.shape, experts.numel()
    tile, output = expert_tile(x, pairs / count), x.new_empty(pairs, width)
    order, tiles = sort_pairs(experts, count, tile.rows, chained)
    grouped_kernel[(len(tiles) * triton.cdiv(width, tile.columns),)](
        x, matrices, weights.down_bias if down else weights.gate_up_bias, output, order, tiles,
        pairs // len(x), width, inputs, None, False, **tile.options(), **chain(chained),
    )  # fmt: skip
    return output


def run_grouped(
    x: Tensor,
    routes: Routes,
    weights: ExpertWeights,
    shared: Tensor | None,
    chained: bool,
    tile: Tile | None = None,
) -> Tensor:
    (tokens, top_k), (count, hidden, inner) = routes.experts.shape, weights.down.shape
    pairs, launch = tokens * top_k, chain(chained)
    tile = tile or expert_tile(x, pairs / count)
    order, tiles = sort_pairs(routes.experts, count, tile.rows, chained)

    gated, outputs = x.new_empty(pairs, inner), x.new_empty(pairs, hidden)
    for source, matrices, biases, target, gating in (
        (x, weights.gate_up, weights.gate_up_bias, gated, weights.gating),
        (gated, weights.down, weights.down_bias, outputs, None),
    ):
        _, width, inputs = matrices.shape
        grouped_kernel[(len(tiles) * triton.cdiv(width, tile.columns),)](
            source, matrices, biases, target, order, tiles,
            top_k, width, inputs, gating, gating is None, **tile.options(), **launch,
        )  # fmt: skip

    result = torch.empty_like(x)
    sum_kernel[(tokens * triton.cdiv(hidden, SUMMED_COLUMNS),)](
        outputs, *routes, shared, result, count, top_k, hidden, SUMMED_COLUMNS, **launch
    )
    return result
