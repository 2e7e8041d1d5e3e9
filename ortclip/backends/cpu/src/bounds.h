// Interval arithmetic on floats. Rounding keeps the order of numbers, so the bounds of a rounded result are exact.
#pragma once

#include <math.h>
#include <stdint.h>

#include "formats.h"

// Both are NaN if one of the numbers may be.
typedef struct {
    float low, high;
} Bounds;

static const Bounds UNKNOWN = {NAN, NAN};

static inline int is_zero(Bounds x) { return x.low == 0 && x.high == 0; }
static inline int is_finite(Bounds x) { return isfinite(x.low) && isfinite(x.high); }
static inline float magnitude(Bounds x) { return -x.low > x.high ? -x.low : x.high; }

Bounds joined(Bounds a, Bounds b);
// Of an operation in operations.h.
Bounds bounds_after(int64_t operation, Bounds a, Bounds b, Bounds c);
// Of a sum whose terms' magnitudes add up to at most this.
Bounds bounds_of_sum(double magnitudes);
// Of no elements at all they are 0.
Bounds bounds_of(Matrix m, size_t rows, size_t columns);
