// Random numbers that can be had again: `uniform` in fusion/canonical/intrinsics.py is their definition.
#pragma once

#include "widths.h"

#include <stdint.h>

INLINE uint32_t mixed(uint32_t x) {
    x = (x ^ x >> 16) * 0x21F0AAADu;
    x = (x ^ x >> 15) * 0x735A2D97u;
    return x ^ x >> 15;
}

INLINE uint32_t uniform_seed(int64_t counter, int64_t salt) { return mixed(mixed(counter) + salt); }
INLINE uint32_t uniform_key(uint32_t seed, uint32_t row) { return mixed(row + seed) ^ seed; }
INLINE float uniform(uint32_t key, uint32_t column) { return (int32_t)(mixed(key + column * 0x61C88647u) >> 8) * 0x1p-24f; }
