// Weights in bfloat16, on x86's dot products of 16-bit integers: twice the multiplies of an FMA.
//
// Inputs are cut into *spans*. For each, a panel holds one vector of *units*, the two halves' side
// by side as bfloat16, and then [pairs of inputs, 2] vectors of *codes*; a weight is code * unit.
// Rows are coded likewise. Each span is summed by itself, and the spans are added in order.
//
// A unit is a power of two that follows the span's Euclidean norm. By Cauchy-Schwarz no sum
// overflows, and as bfloat16 has only 8 significant bits, all but the smallest numbers of a span
// are coded exactly.
// Where an outlier makes a row's unit coarse, what rounding left over goes in a second pass.
#pragma once
#include <immintrin.h>
#include <math.h>

#include "tile.h"

enum {
    SPAN = 256,
    STEP = 2 * LANES,  // inputs in one vector of a prepared row
    TURN_BYTES = 2 * sizeof(Bits),
    SPAN_STEPS = SPAN / STEP,
    SPAN_BYTES = sizeof(Bits) + SPAN / 2 * TURN_BYTES,  // of a panel
    SPAN_VECTORS = 1 + 2 * SPAN_STEPS,                  // of a row: its units, and two passes
};

// Some inputs of a row, or of an output's weights.
typedef struct {
    const Element *first;
    Index size;
} Span;

INLINE Ints dot(Ints sums, Bits codes, uint32_t pair) {
#if LANES == 16
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)codes, _mm512_set1_epi32(pair));
#elif defined(__AVXVNNI__)
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)codes, _mm256_set1_epi32(pair));
#else
    return sums + (Ints)_mm256_madd_epi16((__m256i)codes, _mm256_set1_epi32(pair));
#endif
}

// Never zero, so that it can divide.
INLINE float mean_size(Span whole) {
    Floats sums[2] = {splat(0x1p-90f), splat(0)};
    for (Index k = 0; k < whole.size; k += STEP) {
        Bits sizes = load_pairs(whole.first + k, whole.size - k) & 0x7FFF7FFF;
        UNROLLED (int i = 0; i < 2; i++) sums[i] += widen_half(sizes, i);
    }
    return sum_lanes(sums[0] + sums[1]) / whole.size;
}

// A row's codes have a norm under 2^15. A weight's codes are each under that, and their norm is
// under 2^16. The unit is NaN if `mean`, the mean size in the whole row, is not finite.
INLINE float unit_of(Span span, float mean, const int is_weight) {
    const float MOST = 32750;  // leaves room for the rounding of a whole span
    Floats squares[2] = {0}, peak = {0};
    for (Index k = 0; k < span.size; k += STEP)
        UNROLLED (int i = 0; i < 2; i++) {
            Floats x = widen_half(load_pairs(span.first + k, span.size - k), i) * (1 / mean);
            squares[i] += x * x;
            if (is_weight) peak = larger(x * x, peak);
        }
    float square = sum_lanes(squares[0] + squares[1]);
    if (is_weight) square = largest_lane(larger(peak, splat(square / 4)));
    union { float value; uint32_t bits; } unit = {__builtin_sqrtf(square) / MOST * mean};
    unit.bits = (unit.bits & 0x7F800000) + 0x00800000;  // the next power of two
    return mean < INFINITY ? unit.value : NAN;
}

// The unit of a second pass. It is 0 if one pass loses no more than rounding to bfloat16 would.
INLINE float finer_unit(float unit, float mean) { return unit > mean / 128 ? unit / 2048 : 0; }

// The codes in `unit`s; or, given a `finer` one, those of what that leaves over.
INLINE Bits encode(Bits pairs, float unit, float finer) {
    const float ROUNDER = 0x1.8p23f;  // a sum with it holds the nearest integer in its low bits
    Floats codes[2];
    UNROLLED (int i = 0; i < 2; i++) {
        Floats exact = widen_half(pairs, i) * (1 / unit);
        codes[i] = exact + ROUNDER;
        if (finer) codes[i] = (exact - (codes[i] - ROUNDER)) * (unit / finer) + ROUNDER;
    }
    return ((Bits)codes[0] & 0xFFFF) | (Bits)codes[1] << 16;
}

// Puts one output's weights in a panel that began as zeros.
INLINE void pack_output(Bits *panel, int half, int lane, const Element *weights, Index inputs) {
    float mean = mean_size((Span){weights, inputs});
    for (Index first = 0; first < inputs; first += SPAN) {
        Span span = {weights + first, min(SPAN, inputs - first)};
        float unit = unit_of(span, mean, 1);
        ((Element *)panel)[2 * lane + half] = narrow(splat(unit))[0];
        panel++;
        for (Index k = 0; k < span.size; k += STEP) {
            Bits codes = encode(load_pairs(span.first + k, span.size - k), unit, 0);
            for (int i = 0; i < LANES; i++, panel += 2) panel[half][lane] = codes[i];
        }
    }
}

// One span of a tile's rows. Its codes follow it, as [passes, SPAN_STEPS, rows] vectors.
typedef struct {
    float units[2];  // of each pass
    int passes;      // the most that any row needs, in the first row's
} __attribute__((aligned(sizeof(Bits)))) Units;

// Writes the spans of a tile's rows, `stride` vectors apart.
INLINE void prepare_rows(Floats *to, Index stride, const Element *x, Index rows, Index inputs) {
    for (Index r = 0; r < rows; r++, x += inputs) {
        float mean = mean_size((Span){x, inputs});
        Units *units = (Units *)to;
        for (Index first = 0; first < inputs; first += SPAN, units += stride) {
            Span span = {x + first, min(SPAN, inputs - first)};
            float unit = unit_of(span, mean, 0), finer = finer_unit(unit, mean);
            units[r] = (Units){{unit, finer}, 1};
            if (finer) units->passes = 2;
            Bits *codes = (Bits *)(units + rows) + r;
            for (Index k = 0; k < span.size; k += STEP, codes += rows) {
                Bits pairs = load_pairs(span.first + k, span.size - k);
                codes[0] = encode(pairs, unit, 0);
                if (finer) codes[SPAN_STEPS * rows] = encode(pairs, unit, finer);
            }
        }
    }
}

// `rows` is a constant wherever this is inlined, so the sums live in registers.
INLINE void multiply(const Tile *tile, Index first, const int rows) {
    const int width = WIDTH(rows);
    const Units *units = tile->x;
    const Bits *const *panels = (const Bits *const *)tile->weights + first;
    ROLLED (int pass = 0; pass < units->passes; pass++) {
        const uint32_t *x = (const uint32_t *)(units + rows + pass * SPAN_STEPS * rows);
        Ints sums[STREAMS][TILE_ROWS][2];
        UNROLLED (int p = 0; p < width; p++)
            UNROLLED (int r = 0; r < rows; r++) sums[p][r][0] = sums[p][r][1] = (Ints){0};
        for (Index turn = 0; turn < tile->steps * LANES; x += (rows - 1) * LANES)
            ROLLED (Index i = 0; i < LANES; i++, x++, turn++)
                UNROLLED (int p = 0; p < width; p++) {
                    const Bits *codes = panels[p] + 1 + 2 * turn;
                    prefetch(tile, panels[p], turn, TURN_BYTES);
                    UNROLLED (int r = 0; r < rows; r++)
                        UNROLLED (int h = 0; h < 2; h++)
                            sums[p][r][h] = dot(sums[p][r][h], codes[h], x[r * LANES]);
                }
        UNROLLED (int r = 0; r < rows; r++) {
            float unit = units[r].units[pass];
            if (!unit) continue;  // the second pass was for another row
            UNROLLED (int p = 0; p < width; p++)
                UNROLLED (int h = 0; h < 2; h++) {
                    Floats sum = __builtin_convertvector(sums[p][r][h], Floats) * unit;
                    tile->totals[r][first + p][h] += sum * widen_half(panels[p][0], h);
                }
        }
    }
}
