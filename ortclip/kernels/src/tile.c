#include "tile.h"

#if defined(__clang__)
#pragma STDC FP_CONTRACT ON
#define CONTRACTED
#else
#define CONTRACTED __attribute__((optimize("fp-contract=fast")))
#endif

#define EACH_ROW(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5)
#define START_ROW(i)                       \
    const float *row##i = a[i];            \
    Vector left##i = {0}, right##i = {0};  \
    __builtin_prefetch(sums + i * stride); \
    __builtin_prefetch((Vector *)(sums + i * stride) + 2);
#define ADD_TO_ROW(i) left##i += row##i[at] * left, right##i += row##i[at] * right;
#define STORE_ROW(i) ((Vector *)(sums + i * stride))[0] += left##i, ((Vector *)(sums + i * stride))[1] += right##i;
#define DEFINE_TILE(name, lanes, attributes)                                                              \
    attributes CONTRACTED static void name(const float *const *a, const ptrdiff_t *offsets, size_t depth, \
                                           const float *panel, float *sums, size_t stride) {              \
        typedef float Vector __attribute__((vector_size(lanes * sizeof(float)), aligned(4), may_alias));  \
        EACH_ROW(START_ROW)                                                                               \
        _Pragma("GCC unroll 2") for (size_t k = 0; k < depth; k++) {                                      \
            Vector left = ((const Vector *)panel)[2 * k], right = ((const Vector *)panel)[2 * k + 1];     \
            ptrdiff_t at = offsets[k];                                                                    \
            EACH_ROW(ADD_TO_ROW)                                                                          \
        }                                                                                                 \
        EACH_ROW(STORE_ROW)                                                                               \
    }

#ifndef PLAIN_LANES  // the tests set it, to try every width on one processor
#define PLAIN_LANES 4
#ifdef __x86_64__
#define DISPATCHED
#endif
#endif

DEFINE_TILE(plain_tile, PLAIN_LANES, )
#ifdef DISPATCHED
DEFINE_TILE(tile_of_8, 8, __attribute__((target("avx2,fma,tune=haswell"))))
DEFINE_TILE(tile_of_16, 16, __attribute__((target("avx512f"))))
#endif

Tile widest_tile(void) {
#ifdef DISPATCHED
    if (__builtin_cpu_supports("avx512f")) return (Tile){tile_of_16, 32};
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return (Tile){tile_of_8, 16};
#endif
    return (Tile){plain_tile, 2 * PLAIN_LANES};
}
