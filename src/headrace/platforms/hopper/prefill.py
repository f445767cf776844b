"""Causal attention for rows of several tokens, written in Gluon for Hopper's asynchronous units.

One program stays on each processor and works through the plan's pieces. In it, two warps copy
pages of keys and values into rings in shared memory, and two warp groups each take half of a
piece's query rows. A group exponentiates one tile's scores while the tensor cores sum the values of
the tile before.

Tiles are visited newest first, so that only the first one or two need a mask. What follows a
request's last token in its page may be NaN, so that page is copied shifted to its end: the copy
engine fills the rows before it with zeros.

An FP8 cache lands in rings of its own. The copying warps, now two for each ring, widen it from
there to float16, in which the queries are then multiplied too.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from headrace.ops.batch import Batch, KVCache
from headrace.platforms.gpu.attention.geometry import Geometry
from headrace.platforms.gpu.attention.plan import FIELDS, PREFILL_ROWS, Plan
from headrace.platforms.gpu.attention.softmax import HIDDEN, NO_SCORE
from headrace.platforms.gpu.attention.tiling import device_size
from headrace.platforms.hopper.ring import (
    COPIER_REGISTERS,
    LAUNCH,
    READER_REGISTERS,
    TILE_LAYOUT,
    await_slot,
    await_vacancy,
    claim,
    make_ring,
    publish,
    release,
    slot_of,
    stage_of,
    sync_group,
)

ROWS = gl.constexpr(PREFILL_ROWS.value // 2)  # of one warp group
KEYS = gl.constexpr(128)
STAGES = gl.constexpr(2)
WIDENED_ROWS, WIDENING_WARPS = gl.constexpr(16), gl.constexpr(2)  # at a time; for each ring
ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SCORE_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS.value, 16]))


@gluon.constexpr_function
def _layout(bits: int, dims: int, rank: int) -> gl.NVMMASharedLayout:
    """Of cache entries in shared memory. A copy is as wide as the swizzle."""
    return gl.NVMMASharedLayout(min(128, dims * bits // 8), bits, rank=rank)


@gluon.jit
def _read_piece(work: gl.tensor, items: gl.tensor, lap: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """This program's piece in a lap, and its number of key tiles: 0 if it has none.

    Pieces grow shorter down the list, so every other lap is dealt backwards.
    """
    place = gl.where(lap % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    item = lap * gl.num_programs(0) + place
    piece = work + gl.minimum(item, items - 1) // G.kv_heads * FIELDS
    count, slot, start = gl.load(piece), gl.load(piece + 1), gl.load(piece + 2)
    position, first_row = gl.load(piece + 3), gl.load(piece + 4) * PREFILL_ROWS
    latest = position + gl.minimum((first_row + PREFILL_ROWS - 1) // G.group, count - 1)
    tiles = gl.where((item < items) & (count > 0), latest // KEYS + 1, 0)
    return tiles, item % G.kv_heads, slot, start, count, position, first_row


@gluon.jit
def _widen(narrow: gl.tuple, ring: gl.tuple, step: gl.tensor) -> None:
    """Move a tile that is landing in the `narrow` ring to the one that the warp groups read."""
    ACROSS: gl.constexpr = ring[0].shape[2] // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 8], [32 // ACROSS, ACROSS], [WIDENING_WARPS, 1], [1, 0]
    )
    await_slot(narrow, step)
    await_vacancy(ring, step)
    source, target = slot_of(narrow, step), slot_of(ring, step)
    part = source.slice(0, WIDENED_ROWS).load(LAYOUT)
    for end in gl.static_range(WIDENED_ROWS, KEYS + WIDENED_ROWS, WIDENED_ROWS):
        wide = part.to(target.dtype)
        if end < KEYS:
            part = source.slice(end, WIDENED_ROWS).load(LAYOUT)
        target.slice(end - WIDENED_ROWS, WIDENED_ROWS).store(wide)
    fence_async_shared()
    sync_group()
    release(narrow, step)
    publish(ring, step)


@gluon.jit
def _copy_pages(
    cache: gl.tensor,
    landing: gl.tuple,
    ring: gl.tuple,
    pieces: gl.tuple,
    table: gl.tuple,
    G: gl.constexpr,
) -> None:
    """Keep one ring full, of keys or of values. `landing` is that ring, unless the cache is FP8."""
    work, items = pieces
    BYTES: gl.constexpr = cache.dtype.primitive_bitwidth // 8
    PAGE: gl.constexpr = G.page
    PAGES: gl.constexpr = KEYS // PAGE
    WIDTH: gl.constexpr = cache.block_shape[2]
    PANELS: gl.constexpr = G.key_dim // WIDTH
    # A tile is laid out as whole panels, one after the other.
    boxes = landing[0]._reinterpret(
        cache.dtype, [STAGES * PANELS * PAGES, 1, PAGE, WIDTH], cache.layout
    )
    step = 0
    for lap in range(gl.cdiv(items, gl.num_programs(0))):
        tiles, kv_head, slot, _start, count, position, _row = _read_piece(work, items, lap, G)
        pages, length = table[0] + slot * table[1], position + count
        for done in range(tiles):
            first = (tiles - 1 - done) * PAGES
            numbers: gl.tuple = ()
            for page in gl.static_range(PAGES):
                numbers += (gl.load(pages + gl.minimum(first + page, (length - 1) // PAGE)),)
            stage, landed = stage_of(ring, step), claim(landing, step, KEYS * G.key_dim * BYTES)
            for page in gl.static_range(PAGES):
                shift = gl.minimum(length - (first + page + 1) * PAGE, 0)
                for panel in gl.static_range(PANELS):
                    corner = [numbers[page] * G.kv_heads + kv_head, shift, panel * WIDTH]
                    box = boxes.index((stage * PANELS + panel) * PAGES + page)
                    tma.async_copy_global_to_shared(cache, corner, landed, box)
            if BYTES == 1:  # noqa: SIM102
                if step > 0:
                    _widen(landing, ring, step - 1)
            step += 1
    if BYTES == 1:  # noqa: SIM102
        if step > 0:
            _widen(landing, ring, step - 1)


@gluon.jit
def _hide_future(
    scores: gl.tensor, tile: gl.tensor, newest: gl.tensor, length: gl.tensor, G: gl.constexpr
) -> gl.tensor:
    column = tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, SCORE_LAYOUT))
    last_page = length // G.page * G.page
    shifted = column - (last_page + G.page - length)
    position = gl.where(column < last_page, column, gl.where(shifted < last_page, length, shifted))
    return gl.where(position[None, :] <= newest[:, None], scores, HIDDEN)


@gluon.jit
def _exponentiate(
    scores: gl.tensor, best: gl.tensor, total: gl.tensor, G: gl.constexpr
) -> gl.tuple:
    new_best = gl.maximum(best, gl.max(scores, 1) * G.scale)
    weights = gl.exp2(scores * G.scale - new_best[:, None])
    decay = gl.exp2(best - new_best)
    return weights, decay, new_best, total * decay + gl.sum(weights, 1)


@gluon.jit
def _attend_rows(
    tensors: gl.tuple,
    staging: gl.shared_memory_descriptor,
    rings: gl.tuple,
    pieces: gl.tuple,
    G: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    queries, query_stride, output = tensors
    work, items = pieces
    keys, values = rings
    DIMS: gl.constexpr = G.key_dim
    DTYPE: gl.constexpr = staging.dtype
    SUM_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIMS, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUM_LAYOUT, 2)
    BY_SCORE_ROW: gl.constexpr = gl.SliceLayout(1, SCORE_LAYOUT)
    BY_SUM_ROW: gl.constexpr = gl.SliceLayout(1, SUM_LAYOUT)
    query = staging.index(HALF)
    nothing = gl.zeros([ROWS, KEYS], gl.float32, SCORE_LAYOUT)
    step = 0
    for lap in range(gl.cdiv(items, gl.num_programs(0))):
        tiles, kv_head, _slot, start, count, position, first_row = _read_piece(work, items, lap, G)
        if tiles > 0:
            first_row += HALF * ROWS
            source, real = _row_pointers(queries, query_stride, start, count, first_row, kv_head, G)
            query.store(gl.load(source, real, 0.0).to(DTYPE))
            fence_async_shared()
            sync_group()
            length = position + count
            newest = position + (first_row + gl.arange(0, ROWS, BY_SCORE_ROW)) // G.group
            newest = gl.minimum(newest, length - 1)
            masked = tiles - (position + first_row // G.group + 1) // KEYS

            await_slot(keys, step)
            key = slot_of(keys, step).permute((1, 0))
            scores = warpgroup_mma(query, key, nothing, use_acc=False)
            release(keys, step)
            weights, decay, best, total = _exponentiate(
                _hide_future(scores, tiles - 1, newest, length, G),
                gl.full([ROWS], NO_SCORE, gl.float32, BY_SCORE_ROW),
                gl.zeros([ROWS], gl.float32, BY_SCORE_ROW), G,
            )  # fmt: skip
            operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
            weighted = gl.zeros([ROWS, DIMS], gl.float32, SUM_LAYOUT)

            await_slot(values, step)
            edges = 1, gl.maximum(masked, 1), tiles
            for run in gl.static_range(2):
                for done in range(edges[run], edges[run + 1]):
                    await_slot(keys, step + done)
                    key = slot_of(keys, step + done).permute((1, 0))
                    value = slot_of(values, step + done - 1)
                    pending = warpgroup_mma(query, key, nothing, use_acc=False, is_async=True)
                    summing = warpgroup_mma(operand, value, weighted, is_async=True)
                    scores = warpgroup_mma_wait(1, [pending])
                    release(keys, step + done)
                    if run == 0:
                        scores = _hide_future(scores, tiles - 1 - done, newest, length, G)
                    weights, decay, best, total = _exponentiate(scores, best, total, G)
                    # This wait's loop also keeps ptxas from hoisting the next above the softmax.
                    await_slot(values, step + done)
                    weighted, operand = warpgroup_mma_wait(0, [summing, operand])
                    release(values, step + done - 1)
                    operand = gl.convert_layout(weights.to(DTYPE), OPERAND)
                    weighted *= gl.convert_layout(decay, BY_SUM_ROW)[:, None]

            step += tiles
            weighted = warpgroup_mma(operand, slot_of(values, step - 1), weighted)
            release(values, step - 1)
            weighted *= gl.convert_layout(1 / total, BY_SUM_ROW)[:, None]
            result = query._reinterpret(output.dtype.element_ty, [ROWS, DIMS], TILE_LAYOUT)
            result.store(weighted.to(result.dtype))
            stride = G.kv_heads * G.group * DIMS
            target, real = _row_pointers(output, stride, start, count, first_row, kv_head, G)
            gl.store(target, result.load(ROW_LAYOUT), real)


@gluon.jit
def _row_pointers(
    base: gl.tensor,
    token_stride: gl.tensor,
    start: gl.tensor,
    count: gl.tensor,
    first_row: gl.tensor,
    kv_head: gl.tensor,
    G: gl.constexpr,
) -> gl.tuple:
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, ROW_LAYOUT))[:, None]
    token, head = (start + row // G.group).to(gl.int64), kv_head * G.group + row % G.group
    dims = gl.arange(0, G.key_dim, gl.SliceLayout(0, ROW_LAYOUT))[None, :]
    return base + token * token_stride + head * G.key_dim + dims, row < count * G.group


@gluon.jit(do_not_specialize=["items"])
def hopper_prefill_kernel(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    page_table: gl.tensor,
    work: gl.tensor,
    output: gl.tensor,
    items: gl.tensor,
    query_stride: gl.tensor,
    table_stride: gl.tensor,
    G: gl.constexpr,
) -> None:
    """An item is a (piece, KV head); the portable prefill kernel says what a piece is."""
    NARROW: gl.constexpr = keys.dtype.primitive_bitwidth == 8
    DTYPE: gl.constexpr = gl.float16 if NARROW else queries.dtype.element_ty
    COPIERS: gl.constexpr = WIDENING_WARPS if NARROW else 1
    DIMS: gl.constexpr = G.key_dim
    staging = gl.allocate_shared_memory(DTYPE, [2, ROWS, DIMS], TILE_LAYOUT)
    rings = make_ring(DTYPE, STAGES, KEYS, DIMS), make_ring(DTYPE, STAGES, KEYS, DIMS)
    if NARROW:
        landings = (
            make_ring(keys.dtype, STAGES, KEYS, DIMS, 1, _layout(8, DIMS, 2)),
            make_ring(keys.dtype, STAGES, KEYS, DIMS, 1, _layout(8, DIMS, 2)),
        )
    else:
        landings = rings
    fence_async_shared()
    tensors, pieces = (queries, query_stride, output), (work, items)
    table = page_table, table_stride
    gl.warp_specialize(
        [
            (_attend_rows, (tensors, staging, rings, pieces, G, gl.constexpr(0))),
            (_attend_rows, (tensors, staging, rings, pieces, G, gl.constexpr(1))),
            (_copy_pages, (keys, landings[0], rings[0], pieces, table, G)),
            (_copy_pages, (values, landings[1], rings[1], pieces, table, G)),
        ],
        [4, COPIERS, COPIERS],
        [READER_REGISTERS, COPIER_REGISTERS, COPIER_REGISTERS],
    )


def covers(heads: Geometry, query: Tensor) -> bool:
    return query.dtype in (torch.bfloat16, torch.float16) and covers_heads(heads)


def covers_heads(heads: Geometry) -> bool:
    return (
        heads.key_dim == heads.value_dim in (64, 128)
        and 16 <= heads.page <= KEYS.value
        and not (heads.window or heads.squash)
    )


def prefill(query: Tensor, cache: KVCache, batch: Batch, plan: Plan, output: Tensor) -> None:
    size = cache.keys.element_size()
    layout = _layout(8 * size, plan.heads.key_dim, 3)
    box = [1, plan.heads.page, layout.swizzle_byte_width // size]
    keys, values = (TensorDescriptor.from_tensor(half.flatten(0, 1), box, layout) for half in cache)
    items = len(plan.prefill_work) * plan.heads.kv_heads
    hopper_prefill_kernel[(min(items, device_size(query.device).processors),)](
        query, keys, values, batch.page_table, plan.prefill_work, output,
        items, query.stride(0), batch.page_table.stride(0), plan.heads,
        **LAUNCH,
    )  # fmt: skip
