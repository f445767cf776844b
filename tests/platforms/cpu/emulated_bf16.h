// VDPBF16PS as Intel's manual gives it, for AVX-512 CPUs that lack it: in each lane, two fused
// multiply-adds, the odd elements first, that read and write subnormal numbers as zero.
#include <immintrin.h>

static inline __m512 flushed(__m512 x) {
    __mmask16 subnormal = _mm512_testn_epi32_mask((__m512i)x, _mm512_set1_epi32(0x7F800000));
    return _mm512_mask_and_ps(x, subnormal, x, _mm512_set1_ps(-0.0f));
}

static inline __m512 widened(__m512i pairs, int odd) {
    return flushed((__m512)_mm512_slli_epi32(odd ? _mm512_srli_epi32(pairs, 16) : pairs, 16));
}

static inline __m512 emulated_dot(__m512 sums, __m512bh a, __m512bh b) {
    for (int odd = 1; odd >= 0; odd--)
        sums = _mm512_fmadd_ps(widened((__m512i)a, odd), widened((__m512i)b, odd), flushed(sums));
    return flushed(sums);
}

#define _mm512_dpbf16_ps emulated_dot
#define __AVX512BF16__ 1
