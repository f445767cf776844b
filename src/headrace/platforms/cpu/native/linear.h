// What the linear kernels share.
//
// A matrix is cut into *panels*. Panel p holds outputs p * LANES onwards from the first half of the
// outputs, beside the same ones from the second half. So a gate meets its up projection in
// registers, and one layout serves plain and gated layers. All padding is zero.
#pragma once
#include "element.h"
#include "team.h"

enum { PANEL = 2 * LANES };

// How a few rows keep the memory busy: the panels that they read side by side, how far ahead
// quantized ones are fetched, and into which caches. Zen 5 does best on one stream that leaves its
// L2 alone, and Zen 3 and Ice Lake on several that fill it.
#if defined(ONE_STREAM) || (defined(__SSE4A__) && defined(__AVXVNNI__))  // AMD's, from Zen 5 on
enum { LONE_STREAMS = 1, REACH = 2, LOCALITY = 0 };
#else
enum { LONE_STREAMS = 4, REACH = 1, LOCALITY = 2 };
#endif

INLINE void prefetch_weights(const char *line) { __builtin_prefetch(line, 0, LOCALITY); }

// How the arguments of every linear kernel begin.
#define OPERANDS                                                                                   \
    Element *y;       /* [rows, outputs], or [rows, outputs / 2] if gated */                       \
    const Element *x; /* [rows, inputs] */                                                         \
    Index rows, gated, outputs, inputs

typedef struct {
    OPERANDS;
} Operands;

// Stores one row's results of one panel, through the gate if there is one.
INLINE void store_panel(const Operands *a, Index row, Index panel, Floats first, Floats second) {
    Index middle = ceil_div(a->outputs, 2), low = panel * LANES, high = middle + low;
    if (a->gated) {
        store(a->y + row * middle + low, middle - low, first / (1 + exponential(-first)) * second);
    } else {
        store(a->y + row * a->outputs + low, middle - low, first);
        store(a->y + row * a->outputs + high, a->outputs - high, second);
    }
}
