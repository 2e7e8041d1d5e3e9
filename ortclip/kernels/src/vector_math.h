// exp, tanh and erf without branches or calls, so that loops over them vectorise. NaN and infinities pass through.
#ifndef ORTCLIP_VECTOR_MATH_H
#define ORTCLIP_VECTOR_MATH_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE float power_of_two(uint32_t exponent) {
    float result;
    exponent = (exponent + 127) << 23;
    memcpy(&result, &exponent, sizeof result);
    return result;
}

// exp(x) = 2^n exp(r) with |r| <= ln(2)/2, where Taylor's series to r^7 is exact in float.
INLINE float vector_exp(float x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    x = x > 89 ? 89 : x;
    x = x < -104 ? -104 : x;
    float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    float r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;  // ln 2 in two parts, the first product exact
    float r2 = r * r, tail = (1 / 24.f + r * (1 / 120.f)) + r2 * (1 / 720.f + r * (1 / 5040.f));
    float series = 1 + (r + r2 * ((0.5f + r * (1 / 6.f)) + r2 * tail));
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    uint32_t whole = bits - 0x4b400000, half = (uint32_t)((int32_t)whole >> 1);
    return series * power_of_two(half) * power_of_two(whole - half);  // in two steps, to reach inf and subnormals
}

INLINE float vector_tanh(float x) {
    float s = x * x, far = copysignf(1 - 2 / (vector_exp(2 * fabsf(x)) + 1), x);
    float near = x + x * s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f - s * (1382 / 155925.f)))));
    return s < 0.125f ? near : far;  // Taylor's series where the subtraction would cancel
}

// Taylor's series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
INLINE float vector_erf(float x) {
    float s = x * x, t = 1 / (1 + 0.3275911f * fabsf(x));
    float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    float far = copysignf(1 - tail * vector_exp(s > 20 ? -20 : -s), x);
    float near = 1.12837917f * (x + x * s * (-1 / 3.f + s * (1 / 10.f + s * (-1 / 42.f + s * (1 / 216.f - s * (1 / 1320.f))))));
    return s < 0.25f ? near : far;
}

#endif
