// The type that tensors are stored in. A library is built for one; all arithmetic is in float32.
#pragma once
#include "vector.h"

#if defined(ELEMENT_float32)
typedef float Element;
typedef Floats Elements;
INLINE Floats widen(Elements x) { return x; }
INLINE Elements narrow(Floats x) { return x; }

#elif defined(ELEMENT_bfloat16)
typedef uint16_t Element;
typedef Element Elements __attribute__((vector_size(2 * LANES)));
#if defined(__AVX512F__) && LANES == 16  // GCC would widen the two halves apart
#include <immintrin.h>
INLINE Floats widen(Elements x) { return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)x) << 16); }
#else
INLINE Floats widen(Elements x) { return (Floats)(__builtin_convertvector(x, Bits) << 16); }
#endif
INLINE Elements narrow(Floats x) {
    Bits bits = (Bits)x, nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
    return __builtin_convertvector((nearest_even | (Bits)(x != x)) >> 16, Elements);
}

#elif defined(ELEMENT_float16) && defined(__F16C__) && LANES == NATIVE_LANES
// GCC would convert a vector of _Float16 one lane at a time.
#include <immintrin.h>
typedef uint16_t Element;
#if LANES == 16
typedef __m256i Elements;
INLINE Floats widen(Elements x) { return _mm512_cvtph_ps(x); }
INLINE Elements narrow(Floats x) { return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
typedef __m128i Elements;
INLINE Floats widen(Elements x) { return _mm256_cvtph_ps(x); }
INLINE Elements narrow(Floats x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#endif

#elif defined(ELEMENT_float16)
typedef _Float16 Element;
typedef Element Elements __attribute__((vector_size(2 * LANES)));
INLINE Floats widen(Elements x) { return __builtin_convertvector(x, Floats); }
INLINE Elements narrow(Floats x) { return __builtin_convertvector(x, Elements); }
#endif

INLINE Floats rounded(Floats x) { return widen(narrow(x)); }

// `load` and `store` touch no more than the `left` elements that remain. Missing lanes read as 0.
INLINE Floats load(const Element *from, Index left) {
    if (__builtin_expect(left >= LANES, 1)) {
        Elements whole;
        memcpy(&whole, from, sizeof whole);
        return widen(whole);
    }
    Elements part = {0};
    memcpy(&part, from, left * sizeof(Element));
    return widen(part);
}

INLINE void store(Element *to, Index left, Floats x) {
    if (__builtin_expect(left >= LANES, 1)) {
        Elements whole = narrow(x);
        memcpy(to, &whole, sizeof whole);
    } else {
        Elements part = narrow(x);
        memcpy(to, &part, left * sizeof(Element));
    }
}

INLINE Floats load_floats(const float *from, Index left) {
    Floats part = {0};
    if (left >= LANES) memcpy(&part, from, sizeof part);
    else memcpy(&part, from, left * sizeof(float));
    return part;
}

// From a tensor that holds floats if `wide`, and else Elements.
INLINE Floats load_either(const void *tensor, Index wide, Index at, Index left) {
    return wide ? load_floats((const float *)tensor + at, left)
                : load((const Element *)tensor + at, left);
}

// Fills ceil(size / LANES) vectors.
INLINE void widen_row(Floats *to, const Element *from, Index size) {
    Index i = 0;
    for (; i + LANES <= size; i += LANES) *to++ = load(from + i, LANES);
    if (i < size) *to = load(from + i, size - i);
}

#ifdef ELEMENT_bfloat16
// Twice as many elements as `load` takes, as they lie in memory: two to a lane.
INLINE Bits load_pairs(const Element *from, Index left) {
    if (__builtin_expect(left >= 2 * LANES, 1)) {
        Bits whole;
        memcpy(&whole, from, sizeof whole);
        return whole;
    }
    Bits part = {0};
    memcpy(&part, from, left * sizeof(Element));
    return part;
}

// The first or the second element of each lane.
INLINE Floats widen_half(Bits pairs, int half) {
    return (Floats)(half ? pairs & 0xFFFF0000 : pairs << 16);
}
#endif
