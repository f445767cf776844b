// The unit of work of matmul.c, which bfloat16.h, pairs.h or widened.h carries out.
#pragma once
#include "linear.h"

enum {
    TILE_ROWS = 6,
    STREAMS = 4,  // the most panels that are read side by side
};

typedef Floats Totals[STREAMS][2];  // of one row

// A few rows and a few panels, over one *span* of the inputs.
typedef struct {
    Totals *totals;  // which gain the products
    const void *x;   // as `prepare_span` wrote it
    const char *weights[STREAMS];
    Index count;         // of those that are real
    Index steps;         // in the span, each of which takes a vector of every row, a lane a *turn*
    Index ahead, pace;   // each turn prefetches `pace` bytes further, from `ahead` of the weights
} Tile;

// How many panels to multiply at once by so many rows, for their sums to fit in the registers.
#define WIDTH(rows)                                   \
    (REGISTERS == 32 ? (rows <= 3 ? LONE_STREAMS : 2) \
                     : (rows == 1 ? LONE_STREAMS : rows == 2 ? 2 : 1))

// For a loop that reads `bytes` of these weights in each turn.
INLINE void prefetch(const Tile *tile, const void *weights, Index turn, const int bytes) {
    UNROLLED (int line = 0; line < bytes; line += CACHE_LINE)
        prefetch_weights((const char *)weights + tile->ahead + turn * tile->pace + line);
}
