// Linear layers on quantized weights, which are decoded to float32 as they are read.
//
// Codes are multiplied as they are, and each *span* of 16 or 32 inputs is then scaled and added to
// the total. Every tile keeps that order, so a row's result does not depend on the batch.
#include "quantized.h"

enum {
    TILE_ROWS = REGISTERS == 32 ? 8 : 4,  // that share the decoding of a code
    BLOCK_BYTES = 256 << 10,              // of prepared rows, to stay in the L2 cache
    MIN_BLOCK_ROWS = 16,
    MAX_BLOCK_ROWS = 64,
};

// Where the ith code of a piece lies in its word.
INLINE int position(int kind, int i) { return 8 * (i % 4) + (kind == NIBBLES ? i / 4 * 4 : 0); }

// A code is masked and left where it lies, unless at the top. Its input is scaled down to match.
INLINE int lift(int kind, int i) {
    return kind == E4M3 || position(kind, i) == (kind == NIBBLES ? 28 : 24) ? 0 : position(kind, i);
}

INLINE Floats decode(const Bits words[2], const int kind, const int i) {
    Bits word = words[i / 4];
    if (kind == E4M3) {
        Bits top = word << (24 - position(kind, i));
        return small_float(top & 0x80000000, top >> 4 & 0x07F00000, 7);
    }
    word >>= position(kind, i) - lift(kind, i);
    word &= (kind == NIBBLES ? 15 : 255) << lift(kind, i);
    return __builtin_convertvector((Ints)word, Floats);
}

INLINE void add_span(Floats totals[2], const Floats sums[2], const Affine *affine, float inputs) {
    UNROLLED (int half = 0; half < 2; half++) {
        totals[half] += sums[half] * affine->scales[half];
        totals[half] -= inputs * affine->offsets[half];
    }
}

// One span of one row: its inputs, scaled against the lifts, and their plain sum.
typedef struct {
    float values[RUN], sum;
} Widened;

static void widen_inputs(const Quantized *a, void *entries, Index rows, const Element *x) {
    Index span = span_of(a);
    float units[RUN];
    for (int i = 0; i < RUN; i++) units[i] = 1.0f / (1 << lift(a->kind, i % PIECE));
    Widened *to = entries;
    for (Index k = 0; k < depth_of(a); k += span, to += rows) {
        Floats sum = splat(0);
        for (Index i = 0; i < span; i += LANES) {
            Index left = max(a->inputs - k - i, 0);
            Floats values = load(x + (left ? k + i : 0), left);
            Floats scaled = values * load_floats(units + i, LANES);
            memcpy(to->values + i, &scaled, sizeof scaled);
            sum += values;
        }
        to->sum = sum_lanes(sum);
    }
}

// Multiplies the span from input `k` on by a tile of rows, decoding it in registers.
INLINE void multiply_tile(const Quantized *a, Floats (*totals)[2], const Widened *x,
                          const Reader *reader, Index k, const int rows, const int kind) {
    Floats sums[TILE_ROWS][2] = {0};
    ROLLED (Index at = 0, span = span_of(a); at < span; at += PIECE) {
        Bits words[2][2];
        UNROLLED (int h = 0; h < 2; h++) read_piece(words[h], a, reader->run + h, k + at, kind);
        UNROLLED (int i = 0; i < PIECE; i++) {
            Floats codes[2] = {decode(words[0], kind, i), decode(words[1], kind, i)};
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int h = 0; h < 2; h++) sums[r][h] += x[r].values[at + i] * codes[h];
        }
    }
    UNROLLED (int r = 0; r < rows; r++) add_span(totals[r], sums[r], &reader->affine, x[r].sum);
}

INLINE void multiply_spans(const Quantized *a, Floats (*totals)[2], const Widened *x, Index rows,
                           Index panel, const int kind) {
    Reader reader = start_panel(a, panel);
    for (Index k = 0, depth = depth_of(a); k < depth; k += span_of(a), x += rows) {
        enter_span(a, &reader, k);
        Index r = 0;
        ROLLED (; r + TILE_ROWS <= rows; r += TILE_ROWS)
            multiply_tile(a, totals + r, x + r, &reader, k, TILE_ROWS, kind);
        if (TILE_ROWS > 4 && r + 4 <= rows)
            multiply_tile(a, totals + r, x + r, &reader, k, 4, kind), r += 4;
        if (rows - r == 3) multiply_tile(a, totals + r, x + r, &reader, k, 3, kind);
        if (rows - r == 2) multiply_tile(a, totals + r, x + r, &reader, k, 2, kind);
        if (rows - r == 1) multiply_tile(a, totals + r, x + r, &reader, k, 1, kind);
    }
}

static void multiply(const Quantized *shared, Floats (*totals)[2], const void *x, Index rows,
                     Index panel) {
    const Quantized a = *shared;  // a copy, which the compiler knows that no store changes
    switch (a.kind) {
        case NIBBLES: multiply_spans(&a, totals, x, rows, panel, NIBBLES); break;
        case SPLIT: multiply_spans(&a, totals, x, rows, panel, SPLIT); break;
        case BYTES: multiply_spans(&a, totals, x, rows, panel, BYTES); break;
        default: multiply_spans(&a, totals, x, rows, panel, E4M3);
    }
}

void quantized_linear(const Quantized *a, Team team) {
    static const Method floats = {sizeof(Widened), widen_inputs, multiply};
    const Method *method = integer_method(a) ?: &floats;
    Index row_bytes = depth_of(a) / span_of(a) * method->entry_bytes;
    Index most = min(MAX_BLOCK_ROWS, max(MIN_BLOCK_ROWS, BLOCK_BYTES / row_bytes));
    most -= most % TILE_ROWS;
    Index panels = ceil_div(a->outputs, PANEL), blocks = ceil_div(a->rows, most);
    Index tiles = ceil_div(a->rows, TILE_ROWS);
    char *x = (char *)scratch(ceil_div(min(most, a->rows) * row_bytes, sizeof(Floats)));
    // Tasks are (block of rows, panel), so a thread prepares only the blocks that it touches.
    Range tasks = share(team, blocks * panels);
    for (Index task = tasks.first; task < tasks.end; task++) {
        Range part = cut((Range){0, tiles}, task / panels, blocks);
        Index first = part.first * TILE_ROWS, rows = min(a->rows, part.end * TILE_ROWS) - first;
        Index panel = task % panels;
        if (task == tasks.first || panel == 0)
            for (Index r = 0; r < rows; r++)
                method->prepare_row(a, x + r * method->entry_bytes, rows,
                                    a->x + (first + r) * a->inputs);
        Floats totals[MAX_BLOCK_ROWS][2];
        memset(totals, 0, rows * sizeof *totals);
        method->multiply(a, totals, x, rows, panel);
        const Floats *ends = a->ends + 4 * panel;
        for (Index r = 0; r < rows; r++)
            store_panel((const Operands *)a, first + r, panel, totals[r][0] * ends[0] + ends[2],
                        totals[r][1] * ends[1] + ends[3]);
    }
}
