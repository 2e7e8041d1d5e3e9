// Transposes four rows of four floats in registers.
#pragma once

#include "widths.h"

// Written element by element, GCC would load each float by itself.
#ifdef __clang__
#define SHUFFLED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLED(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

INLINE void transpose_four(const float *const from[4], float *const to[4]) {
    Four a = *(Four *)from[0], b = *(Four *)from[1], c = *(Four *)from[2], d = *(Four *)from[3];
    Four ab01 = SHUFFLED(a, b, 0, 4, 1, 5), ab23 = SHUFFLED(a, b, 2, 6, 3, 7);
    Four cd01 = SHUFFLED(c, d, 0, 4, 1, 5), cd23 = SHUFFLED(c, d, 2, 6, 3, 7);
    *(Four *)to[0] = SHUFFLED(ab01, cd01, 0, 1, 4, 5), *(Four *)to[1] = SHUFFLED(ab01, cd01, 2, 3, 6, 7);
    *(Four *)to[2] = SHUFFLED(ab23, cd23, 0, 1, 4, 5), *(Four *)to[3] = SHUFFLED(ab23, cd23, 2, 3, 6, 7);
}
