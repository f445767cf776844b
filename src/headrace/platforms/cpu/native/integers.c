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

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && LANES == 8)
#define VNNI 1
#else
#define VNNI 0
#endif

// One span of one row. The offsets of the weights meet `sum`.
typedef struct {
    int32_t words[RUN / 4 * (2 - VNNI)];  // bytes, unless `split_words` has run
    float scale, sum;
} Rounded;

INLINE int32_t higher(int32_t a, int32_t b) { return a > b ? a : b; }

// Each word becomes two of 16-bit numbers: its even bytes in its place, and its odd ones a run on.
INLINE void split_words(Rounded *x) {
    typedef int16_t Shorts __attribute__((vector_size(RUN), aligned(4)));
    Shorts *words = (Shorts *)x->words;
    words[1] = words[0] >> 8;
    words[0] = (words[0] << 8) >> 8;
}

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
        if (!VNNI && a->bits == 8) split_words(to);
        to->scale = largest.value / LARGEST;
        to->sum = sum_lanes(sum) * to->scale;
    }
}

// Where the span from input `k` begins in its run. For a whole run, the compiler sees a constant.
INLINE Index within(Index k, const int span) { return span == RUN ? 0 : k % RUN; }

// The codes of a span as bytes: [words of four, half].
typedef Bits Codes[RUN / 4][2];

INLINE void read_bytes(Codes to, const Quantized *a, const Bits *run, Index k, const int span) {
    const int kind = a->bits == 4 ? NIBBLES : a->bits == 8 ? BYTES : SPLIT;
    UNROLLED (int piece = 0; piece < span / PIECE; piece++)
        UNROLLED (int half = 0; half < 2; half++) {
            Bits words[2];
            read_piece(words, a, run + half, within(k, span) + piece * PIECE, kind);
            to[2 * piece][half] = kind == NIBBLES ? words[0] & 0x0F0F0F0F : words[0];
            to[2 * piece + 1][half] = kind == NIBBLES ? words[1] >> 4 & 0x0F0F0F0F : words[1];
        }
}

#if VNNI
// Each lane of `sums` gains the products of its four unsigned codes with the four signed `inputs`.
INLINE Ints dot(Ints sums, Bits codes, int32_t inputs) {
    Register x = INSTRUCTION(set1_epi32)(inputs);
#ifdef __AVX512VNNI__
    return (Ints)INSTRUCTION(dpbusd_epi32)((Register)sums, (Register)codes, x);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((Register)sums, (Register)codes, x);
#endif
}

INLINE void sum_span(Ints sums[][2], Codes codes, const Rounded *x, const int rows, const int span,
                     const int bits) {
    UNROLLED (int word = 0; word < span / 4; word++)
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int half = 0; half < 2; half++)
                sums[r][half] = dot(sums[r][half], codes[word][half], x[r].words[word]);
}

#else
// Without VNNI, products are summed in pairs, in 16 bits. They stay there for as many words as
// cannot overflow: eight of nibbles, and half that for each further bit.
INLINE void sum_narrow(Ints sums[][2], Codes codes, const Rounded *x, const int rows,
                       const int span, const int bits) {
    typedef int16_t Shorts __attribute__((vector_size(sizeof(Bits))));
    const int chain = min(span / 4, 8 >> (bits - 4));
    Register ones = INSTRUCTION(set1_epi16)(1);
    UNROLLED (int first = 0; first < span / 4; first += chain) {
        Shorts pairs[TOGETHER][2] = {0};
        UNROLLED (int word = first; word < first + chain; word++)
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int half = 0; half < 2; half++) {
                    Register some = (Register)codes[word][half];
                    Register inputs = INSTRUCTION(set1_epi32)(x[r].words[word]);
                    Shorts sum = pairs[r][half] + (Shorts)INSTRUCTION(maddubs_epi16)(some, inputs);
                    __asm__("" : "+v"(sum));  // or GCC does every multiply first, and spills them
                    pairs[r][half] = sum;
                }
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int half = 0; half < 2; half++)
                sums[r][half] += (Ints)INSTRUCTION(madd_epi16)((Register)pairs[r][half], ones);
    }
}

// Even one pair of 8-bit codes could overflow, so those are widened, as their inputs were.
INLINE void sum_wide(Ints sums[][2], Codes codes, const Rounded *x, const int rows,
                     const int span) {
    UNROLLED (int word = 0; word < span / 4; word++)
        UNROLLED (int odd = 0; odd < 2; odd++)
            UNROLLED (int half = 0; half < 2; half++) {
                Register some = (Register)codes[word][half];
                some = odd ? INSTRUCTION(srli_epi16)(some, 8) : (Register)((Bits)some & 0x00FF00FF);
                UNROLLED (int r = 0; r < rows; r++) {
                    Register inputs = INSTRUCTION(set1_epi32)(x[r].words[odd * RUN / 4 + word]);
                    Ints sum = sums[r][half] + (Ints)INSTRUCTION(madd_epi16)(some, inputs);
                    __asm__("" : "+v"(sum));
                    sums[r][half] = sum;
                }
            }
}

INLINE void sum_span(Ints sums[][2], Codes codes, const Rounded *x, const int rows, const int span,
                     const int bits) {
    if (bits < 8) sum_narrow(sums, codes, x, rows, span, bits);
    else sum_wide(sums, codes, x, rows, span);
}
#endif

INLINE void add_span(Floats totals[2], const Ints sums[2], const Affine *affine, const Rounded *x) {
    const float scale = x->scale, sum = x->sum;
    UNROLLED (int half = 0; half < 2; half++) {
        Floats products = __builtin_convertvector(sums[half], Floats) * scale;
        totals[half] += products * affine->scales[half];
        totals[half] -= sum * affine->offsets[half];
    }
}

INLINE void multiply_rows(const Quantized *a, Floats (*totals)[2], Codes codes,
                          const Affine *affine, const Rounded *x, const int rows, const int span) {
    Ints sums[TOGETHER][2] = {0};
    sum_span(sums, codes, x, rows, span, a->bits);
    UNROLLED (int r = 0; r < rows; r++) add_span(totals[r], sums[r], affine, x + r);
}

// A span is decoded once, into registers where there are enough, and meets every row there. Where
// there are not, whole nibbles and bytes are quicker to decode again than to spill.
INLINE void multiply_batch(const Quantized *a, Floats (*totals)[2], const Rounded *x, Index rows,
                           Index panel, const int span) {
    const int again = !VNNI && REGISTERS == 16 && a->bits % 4 == 0;
    Reader reader = start_panel(a, panel);
    for (Index k = 0, depth = depth_of(a); k < depth; k += span, x += rows) {
        enter_span(a, &reader, k);
        Codes codes;
        if (!again) read_bytes(codes, a, reader.run, k, span);
        Index r = 0;
        ROLLED (; r + TOGETHER <= rows; r += TOGETHER) {
            if (again) read_bytes(codes, a, reader.run, k, span);
            multiply_rows(a, totals + r, codes, &reader.affine, x + r, TOGETHER, span);
        }
        ROLLED (; r < rows; r++) {
            if (again) read_bytes(codes, a, reader.run, k, span);
            multiply_rows(a, totals + r, codes, &reader.affine, x + r, 1, span);
        }
    }
}

// One row has no others to share the walk with. So GGUF's tables, which have float16 entries for
// every span, get a walk that decides nothing on the way.
INLINE void multiply_lone(Quantized a, Floats totals[2], const Rounded *x, Index panel,
                          const int span) {
    a.table_type = FLOAT16, a.zeros = NULL;
    Reader reader = start_panel(&a, panel);
    Floats sums[2] = {totals[0], totals[1]};
    for (const Rounded *end = x + a.inputs / span; x < end;) {
        enter_run(&a, &reader);
        UNROLLED (int k = 0; k < RUN; k += span, x++) {
            Codes codes;
            enter_group(&a, &reader);
            read_bytes(codes, &a, reader.run, k, span);
            multiply_rows(&a, &sums, codes, &reader.affine, x, 1, span);
        }
    }
    totals[0] = sums[0], totals[1] = sums[1];
}

INLINE void multiply_spans(Quantized a, Floats (*totals)[2], const Rounded *x, Index rows,
                           Index panel, const int span, const int bits) {
    a.bits = bits;  // a copy, in which the compiler sees this constant and no store changes a thing
    if (rows == 1 && a.group == span && a.inputs % RUN == 0 && a.table_type == FLOAT16 && !a.zeros)
        multiply_lone(a, *totals, x, panel, span);
    else
        multiply_batch(&a, totals, x, rows, panel, span);
}

INLINE void multiply_bits(const Quantized *a, Floats (*totals)[2], const Rounded *x, Index rows,
                          Index panel, const int span) {
    switch (a->bits) {
        case 4: multiply_spans(*a, totals, x, rows, panel, span, 4); break;
        case 5: multiply_spans(*a, totals, x, rows, panel, span, 5); break;
        case 6: multiply_spans(*a, totals, x, rows, panel, span, 6); break;
        default: multiply_spans(*a, totals, x, rows, panel, span, 8);
    }
}

static void multiply(const Quantized *a, Floats (*totals)[2], const void *x, Index rows,
                     Index panel) {
    if (span_of(a) == RUN) multiply_bits(a, totals, x, rows, panel, RUN);
    else multiply_bits(a, totals, x, rows, panel, RUN / 2);
}

const Method *integer_method(const Quantized *a) {
    static const Method method = {sizeof(Rounded), round_row, multiply};
    return a->rounds_inputs && a->kind != E4M3 ? &method : NULL;
}

#else
const Method *integer_method(const Quantized *a) { return NULL; }
#endif
