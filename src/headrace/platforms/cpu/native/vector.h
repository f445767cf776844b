// Vectors of float32, as wide as the target's registers, in the compiler's vector extensions.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define NATIVE_LANES 16
#elif defined(__AVX__)
#define NATIVE_LANES 8
#else
#define NATIVE_LANES 4
#endif

// Any width runs anywhere, which lets one machine test the tiling of another.
#ifndef LANES
#define LANES NATIVE_LANES
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

// Clang would otherwise fuse late, after moving some multiplies away from their adds.
#ifdef __clang__
#pragma clang fp contract(on)
#endif

#define INLINE static inline __attribute__((always_inline))
// For loops over a tile of accumulators, which stays in registers only if they are unrolled.
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)") for
#else
#define UNROLLED _Pragma("GCC unroll 16") for
#endif
#define ROLLED _Pragma("GCC unroll 1") for

enum { CACHE_LINE = 64 };

typedef int64_t Index;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Index min(Index a, Index b) { return a < b ? a : b; }
INLINE Index max(Index a, Index b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

INLINE Floats splat(float x) { return x - (Floats){0}; }

// `mask` is the result of a comparison: all ones or all zeros in each lane.
INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE Floats larger(Floats a, Floats b) { return where(a > b, a, b); }

// The lanes of `a` and `b` by turns: their first halves, or from lane `LANES / 2`, their second.
#define TURNS_4(i) i, LANES + i, i + 1, LANES + i + 1
#define TURNS_8(i) TURNS_4(i), TURNS_4(i + 2)
#define TURNS_16(i) TURNS_8(i), TURNS_8(i + 4)
#define PASTE(a, b) a##b
#define TURNS(lanes, i) PASTE(TURNS_, lanes)(i)
#ifdef __clang__
#define ZIP(a, b, from) __builtin_shufflevector(a, b, TURNS(LANES, from))
#else
#define ZIP(a, b, from) __builtin_shuffle(a, b, (Ints){TURNS(LANES, from)})
#endif

INLINE void transpose(Floats square[LANES]) {
    UNROLLED (int round = 0; round < __builtin_ctz(LANES); round++) {
        Floats zipped[LANES];
        UNROLLED (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIP(square[i], square[LANES / 2 + i], 0);
            zipped[2 * i + 1] = ZIP(square[i], square[LANES / 2 + i], LANES / 2);
        }
        UNROLLED (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

INLINE float largest_lane(Floats x) {
    UNROLLED (int round = 0; round < __builtin_ctz(LANES); round++)
        x = larger(ZIP(x, x, 0), ZIP(x, x, LANES / 2));
    return x[0];
}

typedef float Quad __attribute__((vector_size(16)));

INLINE float sum_lanes(Floats x) {
    union { Floats whole; Quad quads[LANES / 4]; } parts = {x};
    Quad sum = parts.quads[0];
    UNROLLED (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, to about 2e-7. Gives 0 below -87, and inf above 88.4.
INLINE Floats exponential(Floats x) {
    const float LOG2_E = 1.44269504f, LN2_HIGH = 0.693145752f, LN2_LOW = 1.42860682e-6f;
    const float ROUNDER = 0x1.8p23f;  // a sum with it holds the nearest integer in its low bits
    Ints vanishes = x < -87.0f;
    x = where(x > 89.0f, splat(89.0f), x);  // n is then 128, the exponent of infinity
    Floats shifted = x * LOG2_E + ROUNDER, n = shifted - ROUNDER;
    Floats r = x - n * LN2_HIGH - n * LN2_LOW;
    Floats series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720));
    series = 1.0f + r * (1.0f + r * (1.0f / 2 + r * (1.0f / 6 + r * series)));
    return where(vanishes, splat(0), series * (Floats)(((Bits)shifted + 127) << 23));
}
