// Linear layers on integer codes, with the inputs rounded to 8 bits, on the CPU's dot products.
//
// Each span of inputs is rounded by a scale of its own. That loses a few times what bfloat16 does,
// so the finer types keep to quantized.c. Integer sums are exact and spans are added in order, so a
// row's result does not depend on the batch.
#include "quantized.h"

#if defined(ELEMENT_bfloat16) && LANES == NATIVE_LANES && \
    (LANES == 16 ? defined(__AVX512BW__) : defined(__AVX2__))
#include <immintrin.h>

enum { LARGEST = 127, TOGETHER = 4 };  // the largest code of an input, and rows in flight

#if LANES == 16
typedef __m512i Register;
#define INSTRUCTION(name) _mm512_##name
#else
typedef __m256i Register;
#define INSTRUCTION(name) _mm256_##name
#endif

// Each lane of `sums` gains the products of its four unsigned codes with the four signed `inputs`.
INLINE Ints dot(Ints sums, Bits codes, int32_t inputs) {
    Register x = INSTRUCTION(set1_epi32)(inputs);
#if defined(__AVX512VNNI__)
    return (Ints)INSTRUCTION(dpbusd_epi32)((Register)sums, (Register)codes, x);
#elif defined(__AVXVNNI__) && LANES == 8
    return (Ints)_mm256_dpbusd_avx_epi32((Register)sums, (Register)codes, x);
#else
#define NARROW_DOT  // pairs are summed in 16 bits, which whole bytes would overflow
    Register pairs = INSTRUCTION(maddubs_epi16)((Register)codes, x);
    return sums + (Ints)INSTRUCTION(madd_epi16)(pairs, INSTRUCTION(set1_epi16)(1));
#endif
}

// One span of one row. The offsets of the weights meet `sum`.
typedef struct {
    int32_t words[RUN / 4];
    float scale, sum;
} Rounded;

INLINE int32_t higher(int32_t a, int32_t b) { return a > b ? a : b; }

static void round_row(const Quantized *a, void *entries, Index rows, const Element *x) {
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    const float ROUNDER = 0x1.8p23f;  // a sum with it holds the nearest integer in its low bits
    Index span = span_of(a);
    Rounded *to = entries;
    for (Index k = 0; k < depth_of(a); k += span, to += rows) {
        Floats values[RUN / LANES], sum = splat(0);
        Ints sizes = {0};  // as integers, among which NaN is the largest
        for (Index i = 0; i < span / LANES; i++) {
            Index at = k + i * LANES, left = max(a->inputs - at, 0);
            values[i] = load(x + (left ? at : 0), left);
            Ints size = (Ints)values[i] & INT32_MAX;
            sizes = (Ints)where(size > sizes, (Floats)size, (Floats)sizes);
        }
        union { int32_t bits; float value; } largest = {0};
        for (int i = 0; i < LANES; i++) largest.bits = higher(sizes[i], largest.bits);
        float inverse = largest.value > 0x1p-100f ? LARGEST / largest.value : 0;
        for (Index i = 0; i < span / LANES; i++) {
            Floats shifted = values[i] * inverse + ROUNDER;
            Bytes codes = __builtin_convertvector((Ints)shifted, Bytes);
            memcpy((int8_t *)to->words + i * LANES, &codes, LANES);
            sum += shifted - ROUNDER;
        }
        to->scale = largest.value / LARGEST;
        to->sum = sum_lanes(sum) * to->scale;
    }
}

// Where the span from input `k` begins in its run. For a whole run, the compiler sees a constant.
INLINE Index within(Index k, const int span) { return span == RUN ? 0 : k % RUN; }

// The codes of the piece at input `k` as bytes: [first four or last, half].
INLINE void read_bytes(Bits to[2][2], const Quantized *a, const Bits *run, Index k,
                       const int kind) {
    UNROLLED (int half = 0; half < 2; half++) {
        Bits words[2];
        read_piece(words, a, run + half, k, kind);
        to[0][half] = kind == NIBBLES ? words[0] & 0x0F0F0F0F : words[0];
        to[1][half] = kind == NIBBLES ? words[1] >> 4 & 0x0F0F0F0F : words[1];
    }
}

INLINE void add_span(Floats totals[2], const Ints sums[2], const Affine *affine, const Rounded *x) {
    UNROLLED (int half = 0; half < 2; half++) {
        Floats products = __builtin_convertvector(sums[half], Floats) * x->scale;
        totals[half] += products * affine->scales[half];
        totals[half] -= x->sum * affine->offsets[half];
    }
}

INLINE void multiply_rows(Floats (*totals)[2], Bits codes[RUN / 4][2], const Affine *affine,
                          const Rounded *x, const int rows, const int span) {
    Ints sums[TOGETHER][2] = {0};
    UNROLLED (int word = 0; word < span / 4; word++)
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int half = 0; half < 2; half++)
                sums[r][half] = dot(sums[r][half], codes[word][half], x[r].words[word]);
    UNROLLED (int r = 0; r < rows; r++) add_span(totals[r], sums[r], affine, x + r);
}

// A span is decoded once, into registers where there are enough, and meets every row there.
INLINE void multiply_spans(const Quantized *a, Floats (*totals)[2], const Rounded *x, Index rows,
                           Index panel, const int span, const int kind) {
    Reader reader = start_panel(a, panel);
    for (Index k = 0, depth = depth_of(a); k < depth; k += span, x += rows) {
        enter_span(a, &reader, k);
        Bits codes[RUN / 4][2];
        UNROLLED (int piece = 0; piece < span / PIECE; piece++)
            read_bytes(codes + 2 * piece, a, reader.run, within(k, span) + piece * PIECE, kind);
        Index r = 0;
        ROLLED (; r + TOGETHER <= rows; r += TOGETHER)
            multiply_rows(totals + r, codes, &reader.affine, x + r, TOGETHER, span);
        ROLLED (; r < rows; r++) multiply_rows(totals + r, codes, &reader.affine, x + r, 1, span);
    }
}

INLINE void multiply_kind(const Quantized *a, Floats (*totals)[2], const Rounded *x, Index rows,
                          Index panel, const int span) {
    switch (a->kind) {
        case NIBBLES: multiply_spans(a, totals, x, rows, panel, span, NIBBLES); break;
        case SPLIT: multiply_spans(a, totals, x, rows, panel, span, SPLIT); break;
        default: multiply_spans(a, totals, x, rows, panel, span, BYTES);
    }
}

static void multiply(const Quantized *shared, Floats (*totals)[2], const void *x, Index rows,
                     Index panel) {
    const Quantized a = *shared;  // a copy, which the compiler knows that no store changes
    if (span_of(&a) == RUN) multiply_kind(&a, totals, x, rows, panel, RUN);
    else multiply_kind(&a, totals, x, rows, panel, RUN / 2);
}

const Method *integer_method(const Quantized *a) {
    static const Method method = {sizeof(Rounded), round_row, multiply};
#ifdef NARROW_DOT
    if (a->kind == BYTES) return NULL;
#endif
    return a->rounds_inputs && a->kind != E4M3 ? &method : NULL;
}

#else
const Method *integer_method(const Quantized *a) { return NULL; }
#endif
