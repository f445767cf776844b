// Linear layers on plain, prepacked weights: how the work is cut up. The arithmetic is in a header.
//
// An output is summed in one order, whatever the tile: a row's result does not depend on the rest
// of the batch or on the number of threads.
#include "tile.h"

#if defined(ELEMENT_bfloat16) && LANES == 16 && defined(__AVX512BF16__)
#include "bfloat16.h"
#elif defined(ELEMENT_bfloat16) && LANES == NATIVE_LANES && \
    (LANES == 16 ? defined(__AVX512VNNI__) : defined(__AVX2__))
#include "pairs.h"
#else
#include "widened.h"
#endif

enum {
    PREFETCH_BYTES = 4096 / LONE_STREAMS,
    BLOCK_BYTES = 256 << 10,  // of prepared rows, to stay in the L2 cache...
    MIN_BLOCK_ROWS = 48,      // ...unless too few rows would share each read of the weights...
    MAX_BLOCK_ROWS = 144,     // ...or their totals would crowd it
    SHARED_STREAMS = 2,       // for several tiles: a span of so many panels stays in the L1 cache
};

const Index lanes = LANES;

// The last span has only as many steps as it needs.
INLINE Index panel_bytes(Index inputs) {
    Index spans = ceil_div(inputs, SPAN);
    return spans * SPAN_BYTES - (spans * SPAN_STEPS - ceil_div(inputs, STEP)) * LANES * TURN_BYTES;
}

Index packed_bytes(Index outputs, Index inputs) {
    return ceil_div(outputs, PANEL) * panel_bytes(inputs);
}

typedef struct {
    char *packed;           // zeros
    const Element *matrix;  // [outputs, inputs]
    Index outputs, inputs;
} Pack;

void pack_linear(const Pack *a, Team team) {
    Index middle = ceil_div(a->outputs, 2);
    Range panels = share(team, ceil_div(middle, LANES));
    for (Index panel = panels.first; panel < panels.end; panel++)
        for (int half = 0; half < 2; half++)
            for (int lane = 0; lane < LANES; lane++) {
                Index output = half * middle + panel * LANES + lane;
                void *to = a->packed + panel * panel_bytes(a->inputs);
                if (output < a->outputs)
                    pack_output(to, half, lane, a->matrix + output * a->inputs, a->inputs);
            }
}

typedef struct {
    OPERANDS;
    const char *packed;
    const Element *bias;
} Linear;

INLINE void multiply_streams(const Tile *tile, const int rows) {
    for (Index first = 0; first < tile->count; first += WIDTH(rows)) multiply(tile, first, rows);
}

__attribute__((noinline))
static void multiply_tile(const Tile *tile, Index rows) {
    switch (rows) {
        case 1: multiply_streams(tile, 1); break;
        case 2: multiply_streams(tile, 2); break;
        case 3: multiply_streams(tile, 3); break;
        case 4: multiply_streams(tile, 4); break;
        case 5: multiply_streams(tile, 5); break;
        default: multiply_streams(tile, TILE_ROWS);
    }
}

// Adds the bias to the totals of one row and one panel, and stores them.
INLINE void finish(const Linear *a, Index row, Index panel, Floats first, Floats second) {
    if (a->bias) {
        Index middle = ceil_div(a->outputs, 2), low = panel * LANES, high = middle + low;
        first += load(a->bias + low, middle - low);
        second += load(a->bias + high, a->outputs - high);
    }
    store_panel((const Operands *)a, row, panel, first, second);
}

// Some rows, prepared, and cut into tiles of nearly equal height.
typedef struct {
    Floats *x;  // [spans, rows * SPAN_VECTORS]
    Totals *totals;
    Index rows, tiles, starts[MAX_BLOCK_ROWS / TILE_ROWS + 1];
} Block;

static void prepare_block(Block *b, const Linear *a, Range rows) {
    b->rows = rows.end - rows.first, b->tiles = ceil_div(b->rows, TILE_ROWS);
    Index stride = b->rows * SPAN_VECTORS, vectors = ceil_div(a->inputs, SPAN) * stride;
    b->x = scratch(vectors + b->rows * 2 * STREAMS);
    b->totals = (Totals *)(b->x + vectors);
    for (Index t = 0; t <= b->tiles; t++) b->starts[t] = b->rows * t / b->tiles;
    for (Index t = 0; t < b->tiles; t++) {
        const Element *x = a->x + (rows.first + b->starts[t]) * a->inputs;
        Index height = b->starts[t + 1] - b->starts[t];
        prepare_rows(b->x + b->starts[t] * SPAN_VECTORS, stride, x, height, a->inputs);
    }
}

// Fills the block's totals for `count` panels that lie `apart`.
static void multiply_panels(const Block *b, const Linear *a, Index first, Index apart,
                            Index count) {
    Tile tile = {.count = count, .pace = ceil_div(TURN_BYTES, b->tiles)};
    for (Index p = 0; p < STREAMS; p++)  // past the last, that one is multiplied again
        tile.weights[p] = a->packed + (first + min(p, count - 1) * apart) * panel_bytes(a->inputs);
    memset(b->totals, 0, b->rows * sizeof(Totals));
    for (Index span = 0; span * SPAN < a->inputs; span++) {
        tile.steps = min(SPAN_STEPS, ceil_div(a->inputs, STEP) - span * SPAN_STEPS);
        for (Index t = 0; t < b->tiles; t++) {
            tile.x = b->x + (span * b->rows + b->starts[t]) * SPAN_VECTORS;
            tile.totals = b->totals + b->starts[t];
            // A lone tile fetches just ahead of itself; several share the fetch of the next span.
            Index fetched = t * tile.steps * LANES * tile.pace;
            tile.ahead = b->tiles == 1 ? PREFETCH_BYTES : SPAN_BYTES + fetched;
            multiply_tile(&tile, b->starts[t + 1] - b->starts[t]);
        }
        for (Index p = 0; p < STREAMS; p++) tile.weights[p] += SPAN_BYTES;
    }
}

static void multiply_block(const Linear *a, Range rows, Range panels) {
    Block b;
    prepare_block(&b, a, rows);
    // The panels are cut into runs, one for each stream, which are read straight through.
    Index streams = b.tiles == 1 ? max(LONE_STREAMS, WIDTH(b.rows)) : SHARED_STREAMS;
    Index run = ceil_div(panels.end - panels.first, streams);
    for (Index first = panels.first; first < panels.first + run; first++) {
        Index count = ceil_div(panels.end - first, run);
        multiply_panels(&b, a, first, run, count);
        for (Index r = 0; r < b.rows; r++)
            for (Index p = 0; p < count; p++)
                finish(a, rows.first + r, first + p * run, b.totals[r][p][0], b.totals[r][p][1]);
    }
}

void linear(const Linear *a, Team team) {
    Index panels = ceil_div(a->outputs, PANEL);
    Index row_bytes = ceil_div(a->inputs, STEP) * sizeof(Floats);
    Index block_rows = min(MAX_BLOCK_ROWS, max(MIN_BLOCK_ROWS, BLOCK_BYTES / row_bytes));
    Index tiles = ceil_div(a->rows, TILE_ROWS), blocks = ceil_div(tiles, block_rows / TILE_ROWS);
    // Tasks are (block of rows, panel), so a thread prepares only the blocks that it touches.
    Range tasks = share(team, blocks * panels);
    for (Index task = tasks.first; task < tasks.end;) {
        Index block = task / panels, first = task % panels;
        Index end = min(panels, first + tasks.end - task);
        Range part = cut((Range){0, tiles}, block, blocks);
        Range rows = {part.first * TILE_ROWS, min(a->rows, part.end * TILE_ROWS)};
        multiply_block(a, rows, (Range){first, end});
        task += end - first;
    }
}
