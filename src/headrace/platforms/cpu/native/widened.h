// Plain weights, multiplied in float32: for any type on any CPU.
//
// A panel is [depth, PANEL], where depth is the inputs padded to whole vectors. Each output is
// summed in the order of its inputs.
#pragma once
#include "tile.h"

enum {
    SPAN = 256,
    STEP = LANES,  // inputs in one vector of a prepared row
    TURN_BYTES = PANEL * sizeof(Element),
    SPAN_STEPS = SPAN / STEP,
    SPAN_BYTES = SPAN * TURN_BYTES,  // of a panel
    SPAN_VECTORS = SPAN_STEPS,       // of a row
};

#ifdef ELEMENT_bfloat16
// The two halves share each 32-bit lane, so a shift and a mask widen them.
INLINE Index place(int half, int lane) { return 2 * lane + half; }
INLINE Floats load_half(const Element *weights, int half) {
    return widen_half(load_pairs(weights, PANEL), half);
}
#else
INLINE Index place(int half, int lane) { return half * LANES + lane; }
INLINE Floats load_half(const Element *weights, int half) {
    return load(weights + half * LANES, LANES);
}
#endif

// Puts one output's weights in a panel that began as zeros.
INLINE void pack_output(void *panel, int half, int lane, const Element *weights, Index inputs) {
    for (Index k = 0; k < inputs; k++)
        ((Element *)panel)[k * PANEL + place(half, lane)] = weights[k];
}

// Writes the spans of a tile's rows, `stride` vectors apart. Each is [SPAN_STEPS, rows], so that
// one pointer serves every row.
INLINE void prepare_rows(Floats *to, Index stride, const Element *x, Index rows, Index inputs) {
    for (Index k = 0; k < inputs; k += STEP)
        for (Index r = 0, at = k / SPAN * stride + k % SPAN / STEP * rows; r < rows; r++)
            to[at + r] = load(x + r * inputs + k, inputs - k);
}

// `rows` is a constant wherever this is inlined, so the sums live in registers.
INLINE void multiply(const Tile *tile, Index first, const int rows) {
    const int width = WIDTH(rows);
    const Element *const *panels = (const Element *const *)tile->weights + first;
    const float *x = tile->x;
    Floats sums[STREAMS][TILE_ROWS][2];
    UNROLLED (int p = 0; p < width; p++)
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int h = 0; h < 2; h++) sums[p][r][h] = tile->totals[r][first + p][h];
    for (Index turn = 0; turn < tile->steps * LANES; x += (rows - 1) * LANES)
        // Unrolled, this loop has compilers load ahead and spill the sums.
        ROLLED (Index i = 0; i < LANES; i++, x++, turn++)
            UNROLLED (int p = 0; p < width; p++) {
                const Element *weights = panels[p] + turn * PANEL;
                Floats halves[2] = {load_half(weights, 0), load_half(weights, 1)};
                prefetch(tile, panels[p], turn, TURN_BYTES);
                UNROLLED (int r = 0; r < rows; r++)
                    UNROLLED (int h = 0; h < 2; h++) sums[p][r][h] += x[r * LANES] * halves[h];
            }
    UNROLLED (int p = 0; p < width; p++)
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int h = 0; h < 2; h++) tile->totals[r][first + p][h] = sums[p][r][h];
}
