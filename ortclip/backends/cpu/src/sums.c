#include "sums.h"

#include "kernel.h"

enum { LANES = 16, STREAMS = 4, AHEAD = 128 };

static inline double term(float x, int squared) { return squared ? (double)x * x : x; }

static inline __attribute__((always_inline)) double total(const float *x, size_t size, int squared) {
    double lanes[LANES] = {0}, sum = 0;
    size_t length = size / (STREAMS * LANES) * LANES;
    for (size_t first = 0; first < length; first += LANES)
        for (size_t i = first; i < STREAMS * length; i += length) {  // one stream would leave memory half idle
            __builtin_prefetch(x + i + AHEAD);
#pragma omp simd
            for (size_t lane = 0; lane < LANES; lane++) lanes[lane] += term(x[i + lane], squared);
        }
    for (size_t i = STREAMS * length; i < size; i++) sum += term(x[i], squared);
    for (size_t lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

double sum_of(const float *x, size_t size) { return total(x, size, 0); }
double sum_of_squares(const float *x, size_t size) { return total(x, size, 1); }
