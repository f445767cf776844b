// Weights in bfloat16, multiplied as they are by AVX-512 BF16: twice the multiplies of an FMA.
//
// A panel is [pairs of inputs, 2] vectors, where the inputs are padded to whole steps. Each output
// is summed in the order of its pairs.
#pragma once
#include <immintrin.h>

#include "tile.h"

enum {
    SPAN = 256,
    STEP = 2 * LANES,  // inputs in one vector of a prepared row
    TURN_BYTES = 2 * sizeof(Bits),
    SPAN_STEPS = SPAN / STEP,
    SPAN_BYTES = SPAN / 2 * TURN_BYTES,  // of a panel
    SPAN_VECTORS = SPAN_STEPS,           // of a row
};

// Puts one output's weights in a panel that began as zeros.
INLINE void pack_output(Bits *panel, int half, int lane, const Element *weights, Index inputs) {
    for (Index k = 0; k < inputs; k += STEP) {
        Bits pairs = load_pairs(weights + k, inputs - k);
        for (int i = 0; i < LANES; i++, panel += 2) panel[half][lane] = pairs[i];
    }
}

// Writes the spans of a tile's rows, `stride` vectors apart. Each is [rows, SPAN_STEPS].
INLINE void prepare_rows(Floats *to, Index stride, const Element *x, Index rows, Index inputs) {
    for (Index r = 0; r < rows; r++, x += inputs, to += SPAN_STEPS)
        for (Index k = 0; k < inputs; k += STEP)
            to[k / SPAN * stride + k % SPAN / STEP] = (Floats)load_pairs(x + k, inputs - k);
}

// `rows` is a constant wherever this is inlined, so the sums live in registers.
INLINE void multiply(const Tile *tile, Index first, const int rows) {
    const int width = WIDTH(rows);
    const Bits *const *panels = (const Bits *const *)tile->weights + first;
    const uint32_t *x = tile->x;
    Floats sums[STREAMS][TILE_ROWS][2];
    UNROLLED (int p = 0; p < width; p++)
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int h = 0; h < 2; h++) sums[p][r][h] = tile->totals[r][first + p][h];
    ROLLED (Index turn = 0; turn < tile->steps * LANES; turn++)
        UNROLLED (int p = 0; p < width; p++) {
            const __m512bh *weights = (const __m512bh *)panels[p] + 2 * turn;
            prefetch(tile, panels[p], turn, TURN_BYTES);
            UNROLLED (int r = 0; r < rows; r++) {
                __m512bh pair = (__m512bh)_mm512_set1_epi32(x[r * SPAN / 2 + turn]);
                UNROLLED (int h = 0; h < 2; h++)
                    sums[p][r][h] = _mm512_dpbf16_ps(sums[p][r][h], weights[h], pair);
            }
        }
    UNROLLED (int p = 0; p < width; p++)
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int h = 0; h < 2; h++) tile->totals[r][first + p][h] = sums[p][r][h];
}
