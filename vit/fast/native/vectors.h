// Vectors of LANES floats, in the syntax that GCC and Clang share.
#pragma once

#include <immintrin.h>

#include <cstdint>

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

inline Vec& at(float* address) { return *reinterpret_cast<Vec*>(address); }
inline Vec at(const float* address) { return *reinterpret_cast<const Vec*>(address); }
inline Vec splat(float value) { return value - Vec{}; }
inline long round_up(long count, long step) { return (count + step - 1) / step * step; }

// PAIR is how many numbers an operand of a product holds in the place of one float.
#if BF16
constexpr long PAIR = 2;

inline Vec plus_products(Vec sums, float left, Vec right) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(left), (__m512bh)right);
}
#else
constexpr long PAIR = 1;

inline Vec plus_products(Vec sums, float left, Vec right) { return sums + left * right; }
#endif

// A NaN in `value` gets through, so that a diverged run is seen to diverge.
inline Vec at_least(Vec value, Vec least) { return least > value ? least : value; }
inline Vec at_most(Vec value, Vec most) { return most < value ? most : value; }

inline float total(Vec values) {
    float sum = 0;
    for (int lane = 0; lane < LANES / 2; lane++) sum += values[lane] + values[lane + LANES / 2];
    return sum;
}

inline float total(const float* values, long count) {
    Vec sums = {};
    for (; count >= LANES; count -= LANES, values += LANES) sums += at(values);
    float sum = total(sums);
    for (long i = 0; i < count; i++) sum += values[i];
    return sum;
}

// `count` is whole vectors.
inline float dot(const float* left, const float* right, long count) {
    Vec sums = {};
    for (long i = 0; i < count; i += LANES) sums += at(left + i) * at(right + i);
    return total(sums);
}

constexpr float LOG2_E = 1.44269504f;

// 2^x for x <= 0, within 3e-7 of it. It stops at 2^-60, as denormal numbers are slow.
inline Vec power_of_two(Vec x) {
    constexpr float ROUNDER =
        0x1.8p23f + 127;  // Adding it leaves a biased exponent in the low bits.
    x = at_least(x, splat(-60));
    Vec whole = x + ROUNDER, f = x - (whole - ROUNDER);
    Vec series = f * 1.32647e-3f + 9.671513e-3f;
    series = ((series * f + 5.5507336e-2f) * f + 0.24022242f) * f + 0.693147f;
    return (series * f + 1) * (Vec)((Bits)whole << 23);
}

struct Normal {
    Vec cdf, pdf;
};

// By formula 26.2.17 of Abramowitz and Stegun, whose error is below 1e-7.
inline Normal standard_normal(Vec x) {
    Vec pdf = 0.39894228f * power_of_two(x * x * (-0.5f * LOG2_E));
    Vec t = 1 / (1 + 0.2316419f * (Vec)((Bits)x & 0x7fffffff));
    Vec series = (t * 1.330274429f - 1.821255978f) * t + 1.781477937f;
    Vec tail = pdf * t * ((series * t - 0.356563782f) * t + 0.319381530f);
    return {x < 0 ? tail : 1 - tail, pdf};
}
