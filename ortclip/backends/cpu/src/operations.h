// The elementwise operators, as formulas for element i of the operands a, b and c. Truth values are 0 and 1.
#pragma once

#include "vector_math.h"

// In the order of OPERATIONS in elementwise.py.
#define OPERATIONS(X)                                                                            \
    X(ADD, a[i] + b[i])                                                                          \
    X(SUB, a[i] - b[i])                                                                          \
    X(MUL, a[i] * b[i])                                                                          \
    X(DIV, a[i] / b[i])                                                                          \
    X(NEG, -a[i])                                                                                \
    X(SQRT, sqrtf(a[i]))                                                                         \
    X(EXP, vector_exp(a[i]))                                                                     \
    X(TANH, vector_tanh(a[i]))                                                                   \
    X(ERF, vector_erf(a[i]))                                                                     \
    X(SIGMOID, 1 / (1 + vector_exp(-a[i])))                                                      \
    X(RELU, a[i] < 0 ? 0 : a[i])                                                                 \
    X(GREATER, a[i] > b[i] ? 1.f : 0.f)                                                          \
    X(LESS, a[i] < b[i] ? 1.f : 0.f)                                                             \
    X(WHERE, chosen(a[i], b[i], c[i]))                                                           \
    X(IS_NAN, a[i] != a[i] ? 1.f : 0.f)                                                          \
    X(GELU, 0.5f * a[i] * (1 + vector_erf(a[i] * 0.70710678f)))                                  \
    X(GELU_TANH, 0.5f * a[i] * (1 + vector_tanh(a[i] * (0.79788456f + 0.035677408f * a[i] * a[i])))) \
    X(CLIP, clipped(a[i], b[i], c[i]))                                                           \
    X(AND, a[i] * b[i])                                                                          \
    X(OR, a[i] + b[i] != 0 ? 1.f : 0.f)                                                          \
    X(NOT, 1 - a[i])                                                                             \
    X(IDENTITY, a[i])                                                                            \
    X(ABS, fabsf(a[i]))                                                                          \
    X(SIGN, sign_of(a[i]))                                                                       \
    X(MIN, lesser(a[i], b[i]))                                                                   \
    X(MAX, greater(a[i], b[i]))                                                                  \
    X(EQUAL, a[i] == b[i] ? 1.f : 0.f)                                                           \
    X(AT_LEAST, a[i] >= b[i] ? 1.f : 0.f)                                                        \
    X(AT_MOST, a[i] <= b[i] ? 1.f : 0.f)                                                         \
    X(POW, powf(a[i], b[i]))                                                                     \
    X(LOG, vector_log(a[i]))                                                                     \
    X(FLOOR, floorf(a[i]))                                                                       \
    X(CEIL, ceilf(a[i]))                                                                         \
    X(TO_FLOAT16, rounded_to_float16(a[i]))                                                      \
    X(TO_BFLOAT16, rounded_to_bfloat16(a[i]))

#define NAME(name, formula) name,
enum { OPERATIONS(NAME) OPERATION_COUNT };

INLINE float chosen(float condition, float yes, float no) { return condition != 0 ? yes : no; }

INLINE float clipped(float x, float low, float high) {
    float raised = x < low ? low : x;
    return raised > high ? high : raised;
}

INLINE float sign_of(float x) { return x > 0 ? 1 : x < 0 ? -1 : x == 0 ? 0 : x; }

// Unlike fminf and fmaxf, these let NaN through.
INLINE float lesser(float x, float y) { return ((x < y) | (x != x)) ? x : y; }
INLINE float greater(float x, float y) { return ((x > y) | (x != x)) ? x : y; }
