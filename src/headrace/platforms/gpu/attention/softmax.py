"""The inner loop that prefill and decode share: online softmax over tiles of cached keys."""

import triton
import triton.language as tl

from headrace.platforms.gpu.attention.geometry import LOG2_E

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row whose tile is all masked gets no NaN
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def start_softmax(
    sinks: tl.tensor, heads: tl.tensor, counted: tl.tensor, G: tl.constexpr
) -> tl.tuple:
    """Each row's weighted sum of values, sum of weights and greatest exponent, before any key.

    A row starts with its head's sink, if there are `sinks` and it is `counted`.
    """
    COLUMNS: tl.constexpr = G.value_block
    weighted = tl.zeros([heads.shape[0], COLUMNS], tl.float32)
    if sinks is None:
        return (
            weighted,
            tl.zeros(heads.shape, tl.float32),
            tl.full(heads.shape, NO_SCORE, tl.float32),
        )
    else:
        return weighted, counted.to(tl.float32), tl.load(sinks + heads, counted, NO_SCORE) * LOG2_E


@triton.jit
def _load_tile(
    rows: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + dims, real & (dims < SIZE), 0.0)


@triton.jit
def load_parts(rows: tl.tensor, real: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The queries or keys at [rows, 1] pointers: one tile, or if latent, the value and the rest."""
    if G.latent:
        rest = _load_tile(rows + G.value_dim, real, G.key_dim - G.value_dim, G.key_block)
        return _load_tile(rows, real, G.value_dim, G.value_block), rest
    else:
        return (_load_tile(rows, real, G.key_dim, G.key_block),)


@triton.jit
def first_pages(
    pages: tl.tensor, start: tl.tensor, stop: tl.tensor, G: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """The page of each of the KEYS positions from `start`, in a request's page table."""
    positions = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
    return tl.load(pages + positions // G.page, positions < stop, 0)


@triton.jit
def attend_tiles(
    state: tl.tuple,
    query: tl.tuple,
    bounds: tl.tuple,
    cache: tl.tuple,
    page: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    G: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold the keys at positions `start` to `stop` into `state`, a tile at a time.

    `query` is from `load_parts`, and `bounds` is the oldest and newest position that each row sees.
    `cache` is (keys, values, KV head, the request's page table). `page` is from `first_pages`.
    Unless MASKED, every row sees every key and `stop` ends a tile.
    """
    KEYS: tl.constexpr = page.shape[0]
    weighted, total, best = state
    keys, values, kv_head, pages = cache
    # FP8 widens to float16 in one instruction, and to bfloat16 in several.
    NARROW: tl.constexpr = keys.dtype.element_ty.primitive_bitwidth == 8
    WIDE: tl.constexpr = tl.float16 if NARROW and query[0].dtype == tl.bfloat16 else query[0].dtype
    asked, asked_rest = query[0].to(WIDE), query[len(query) - 1].to(WIDE)
    for first in range(start, stop, KEYS):
        positions = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        head = page.to(tl.int64) * (G.kv_heads // G.copies) + kv_head // G.copies
        entries = head * G.page + positions % G.page
        # Fetched a tile ahead, so that the loads of keys never wait for the page table.
        page = first_pages(pages, first + KEYS, stop, G, KEYS)
        # What lies past `stop` may be NaN, which a weight of zero would not hide.
        real = (positions < stop)[:, None] if MASKED else tl.full([1, 1], True, tl.int1)

        key = load_parts(keys + (entries * G.key_dim)[:, None], real, G)
        leading = key[0].to(WIDE)
        scores = tl.dot(asked, leading.T, input_precision="ieee")
        if G.latent:
            scores = tl.dot(asked_rest, key[1].to(WIDE).T, scores, input_precision="ieee")
        if G.squash != 0:
            scores = 2 * tl.sigmoid(scores * (2 * G.squash)) - 1  # tanh
        if MASKED:
            visible = positions[None, :] <= bounds[1]
            if G.window != 0:
                visible &= positions[None, :] >= bounds[0]
            scores = tl.where(visible, scores, HIDDEN)
        new_best = tl.maximum(best, tl.max(scores, 1) * G.scale)
        weights = tl.exp2(tl.fma(scores, G.scale, -new_best[:, None]))
        decay = tl.exp2(best - new_best)
        total, best = tl.fma(total, decay, tl.sum(weights, 1)), new_best
        if G.latent:
            value = leading
        else:
            rows = values + (entries * G.value_dim)[:, None]
            value = _load_tile(rows, real, G.value_dim, G.value_block).to(WIDE)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
    return weighted, total, best
