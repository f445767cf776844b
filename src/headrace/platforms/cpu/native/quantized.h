// The layout of quantized weights, and how to walk along it.
//
// Panels are those of linear.h: two vectors of outputs, one from each half of the matrix. Each lane
// is a 32-bit word of one output's codes. A *piece* is 8 inputs: two words of bytes, or one word in
// which byte b holds the low nibbles of inputs b and b + 4. A *run* is four pieces, followed by any
// words of higher bits, in which the nibbles of several pieces lie over one another.
#pragma once
#include "linear.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

enum { NIBBLES, SPLIT, BYTES, E4M3 };  // kinds of code; SPLIT has five or six bits
enum { BFLOAT16, FLOAT16, FLOAT32 };   // types of table

enum { PIECE = 8, RUN = 32, PREFETCH_BYTES = 4096 * REACH, PREFETCH_GROUPS = 12 * REACH };

typedef struct {
    OPERANDS;
    const Bits *words;                      // [panels, runs, bits, 2]
    const void *scales, *zeros, *minimums;  // [panels, groups, 2, LANES]; zeros are BFLOAT16
    const Floats *ends;                     // [panels, (row scale, bias), 2]
    Index kind, bits, zero, group, table_type, rounds_inputs;
} Quantized;

typedef struct {
    Floats scales[2], offsets[2];  // weight = code * scale - offset
} Affine;

INLINE Index depth_of(const Quantized *a) { return ceil_div(a->inputs, RUN) * RUN; }
INLINE Index span_of(const Quantized *a) { return a->group % RUN ? RUN / 2 : RUN; }

// The words of the first and the last four codes of the piece that starts at input `k`.
INLINE void read_piece(Bits to[2], const Quantized *a, const Bits *run, Index k, const int kind) {
    int piece = (k & (RUN - 1)) / PIECE;
    if (kind == NIBBLES) {
        to[0] = to[1] = run[2 * piece];
    } else if (kind == SPLIT) {
        int above = a->bits - 4, bit = piece * above;
        uint32_t mask = ((1 << above) - 1) * 0x10101010;
        Bits low = run[2 * piece], high = run[2 * (4 + bit / 4)] >> bit % 4;
        to[0] = (low & 0x0F0F0F0F) | (high << 4 & mask);
        to[1] = (low >> 4 & 0x0F0F0F0F) | (high & mask);
    } else {
        to[0] = run[4 * piece], to[1] = run[4 * piece + 2];
    }
}

// Widens a float whose fields have been moved to where those of a float32 lie. No subnormal is made
// on the way, since some CPUs take a hundred cycles to multiply one.
INLINE Floats small_float(Bits sign, Bits magnitude, const int bias) {
    Floats normal = (Floats)(magnitude + ((127 - bias) << 23));
    Floats subnormal = 2 * normal - 2.0f / (1 << bias);  // the smaller where the exponent is zero
    return (Floats)((Bits)where(subnormal < normal, subnormal, normal) | sign);
}

INLINE Floats read_table(const void *table, Index vector, Index type) {
    typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
    if (type == FLOAT32) return ((const Floats *)table)[vector];
#if defined(__F16C__) && LANES == NATIVE_LANES && LANES == 16
    if (type == FLOAT16) return _mm512_cvtph_ps(((const __m256i *)table)[vector]);
#elif defined(__F16C__) && LANES == NATIVE_LANES
    if (type == FLOAT16) return _mm256_cvtph_ps(((const __m128i *)table)[vector]);
#endif
    Bits bits = __builtin_convertvector(((const Shorts *)table)[vector], Bits);
    if (type == BFLOAT16) return (Floats)(bits << 16);
    return small_float((bits & 0x8000) << 16, (bits & 0x7FFF) << 13, 15);
}

// `entry` counts the groups of every panel.
INLINE Affine read_affine(const Quantized *a, Index entry) {
    Affine affine;
    UNROLLED (int half = 0; half < 2; half++) {
        Index vector = 2 * entry + half;
        Floats zeros = a->zeros ? read_table(a->zeros, vector, BFLOAT16) : splat(a->zero);
        affine.scales[half] = read_table(a->scales, vector, a->table_type);
        affine.offsets[half] = a->minimums ? read_table(a->minimums, vector, a->table_type)
                                           : zeros * affine.scales[half];
    }
    return affine;
}

// Walks along one panel, a span at a time.
typedef struct {
    const Bits *run;
    Index entry, group_end;
    Affine affine;
} Reader;

INLINE Reader start_panel(const Quantized *a, Index panel) {
    const Bits *words = a->words + panel * (depth_of(a) / RUN) * a->bits * 2;
    return (Reader){words - a->bits * 2, panel * ceil_div(a->inputs, a->group), 0};
}

INLINE void enter_run(const Quantized *a, Reader *reader) {
    reader->run += a->bits * 2;
    UNROLLED (Index line = 0; line < a->bits * 2 * (Index)sizeof(Bits); line += CACHE_LINE)
        prefetch_weights((const char *)reader->run + PREFETCH_BYTES + line);
}

INLINE void enter_group(const Quantized *a, Reader *reader) {
    Index pair = 2 * LANES * (a->table_type == FLOAT32 ? 4 : 2);
    Index ahead = (reader->entry + PREFETCH_GROUPS) * pair;
    for (Index line = 0; line < pair; line += CACHE_LINE) {
        __builtin_prefetch((const char *)a->scales + ahead + line);
        if (a->minimums) __builtin_prefetch((const char *)a->minimums + ahead + line);
    }
    reader->affine = read_affine(a, reader->entry++);
    reader->group_end += a->group;
}

INLINE void enter_span(const Quantized *a, Reader *reader, Index k) {
    if (k % RUN == 0) enter_run(a, reader);
    if (k == reader->group_end && k < a->inputs) enter_group(a, reader);
}

// One way to multiply. Rows are prepared as [spans, rows] entries of its own type.
typedef struct {
    Index entry_bytes;
    void (*prepare_row)(const Quantized *a, void *entries, Index rows, const Element *x);
    // Adds a panel's products to `totals`, a span at a time, so that each is read from memory once.
    void (*multiply)(const Quantized *a, Floats (*totals)[2], const void *entries, Index rows,
                     Index panel);
} Method;

// Null where the CPU, the type or the codes do not suit it.
const Method *integer_method(const Quantized *a);
