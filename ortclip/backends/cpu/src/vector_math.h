// Functions of one float without branches or calls, so that loops over them vectorise. NaN and infinities pass through.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "widths.h"

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE float widened(uint16_t bfloat16) { return from_bits((uint32_t)bfloat16 << 16); }

INLINE float power_of_two(uint32_t exponent) { return from_bits((exponent + 127) << 23); }

// Both round to the nearest, and a tie to the even one.
INLINE float rounded_to_bfloat16(float x) {
    uint32_t bits = bits_of(x);
    return from_bits((x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

INLINE float rounded_to_float16(float x) {
    float size = fabsf(x), binade = from_bits(bits_of(x) & 0x7f800000);
    float rounder = (binade < 0x1p-14f ? 0x1p-14f : binade > 0x1p16f ? 0x1p16f : binade) * 0x1p13f;
    float y = size + rounder - rounder;  // the sum's last bit is float16's
    return copysignf(y > 65504 ? INFINITY : y, x);
}

// exp(x) = 2^n exp(r) with |r| <= ln(2)/2, where Taylor's series to r^7 is exact in float. This is exp(r).
INLINE float reduced_exp(float x, uint32_t *exponent) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    float r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;  // ln 2 in two parts, the first product exact
    float r2 = r * r, tail = (1 / 24.f + r * (1 / 120.f)) + r2 * (1 / 720.f + r * (1 / 5040.f));
    *exponent = bits_of(shifted) - 0x4b400000;
    return 1 + (r + r2 * ((0.5f + r * (1 / 6.f)) + r2 * tail));
}

INLINE float vector_exp(float x) {
    uint32_t whole;
    x = x > 89 ? 89 : x;
    float series = reduced_exp(x < -104 ? -104 : x, &whole);
    uint32_t half = (uint32_t)((int32_t)whole >> 1);
    return series * power_of_two(half) * power_of_two(whole - half);  // in two steps, to reach inf and subnormals
}

// exp(x) for x <= 0, as in a softmax. It is 0 below LEAST_WEIGHED, short of the subnormals, which make matmuls slow.
enum { LEAST_WEIGHED = -87 };

INLINE float vector_weight(float x) {
    uint32_t whole;
    float series = reduced_exp(x < LEAST_WEIGHED ? LEAST_WEIGHED : x, &whole), weight = series * power_of_two(whole);
    return x < LEAST_WEIGHED ? 0 : weight;
}

// log(x) = n ln(2) + log(m) with m within a factor of √2 of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
INLINE float vector_log(float x) {
    int is_subnormal = x < 0x1p-126f;
    uint32_t bits = bits_of(is_subnormal ? x * 0x1p24f : x);
    int32_t whole = (int32_t)(bits - 0x3f3504f3) >> 23;
    float m = from_bits(bits - ((uint32_t)whole << 23)), n = whole - (is_subnormal ? 24 : 0);
    float r = (m - 1) / (m + 1), s = r * r, tail = s * (2 / 3.f + s * (2 / 5.f + s * (2 / 7.f + s * (2 / 9.f))));
    float y = n * 0x1.62e4p-1f + (2 * r + (r * tail + n * 0x1.7f7d1cp-20f));
    return x == 0 ? -INFINITY : x < 0 ? NAN : x < INFINITY ? y : x;
}

// An odd function that runs from -1 to 1, and has reached them in float at `end`.
INLINE float saturating(float x, float end, float numerator, float denominator) {
    float size = fabsf(x), y = size * numerator / denominator;
    return copysignf(((size >= end) | (y > 1)) ? 1 : y, x);
}

// Both are rational functions, fitted for the least largest relative error: 3e-8, before rounding.
INLINE float vector_tanh(float x) {
    float s = x * x;
    return saturating(x, 9,
                      1 + s * (0.133810252f + s * (0.00349558727f + s * (2.06090681e-05f + s * 1.33546436e-08f))),
                      1 + s * (0.467143416f + s * (0.0258769784f + s * (0.000328563328f + s * 7.77655032e-07f))));
}

INLINE float vector_erf(float x) {
    float s = x * x, tail = 0.0144267548f + s * (0.00105383003f + s * (2.3159575e-05f - s * 1.12209761e-07f));
    return saturating(x, 3.92f,
                      1.12837911f + s * (0.189720541f + s * (0.0514987744f + s * (0.0035811977f + s * 0.00023038291f))),
                      1 + s * (0.501467884f + s * (0.11280033f + s * tail)));
}
