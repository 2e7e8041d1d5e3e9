// The library is compiled once for each instruction set, and this is what differs between those builds.
//
// A file that includes it first may use fused multiply-adds.
#pragma once

#ifdef __clang__
#pragma STDC FP_CONTRACT ON
#else
#pragma GCC optimize("fp-contract=fast", "no-trapping-math")
#endif

#define INLINE static inline __attribute__((always_inline))

#if defined(VECTOR_LANES)  // the tests set it, to try every width on one processor
#elif defined(__AVX512F__)
#define VECTOR_LANES 16
#elif defined(__AVX2__) || defined(__aarch64__)  // NEON has 32 registers of four floats, which serve in pairs
#define VECTOR_LANES 8
#else
#define VECTOR_LANES 4
#endif

#define VECTOR_OF(lanes) float __attribute__((vector_size((lanes) * sizeof(float)), aligned(4), may_alias))
typedef VECTOR_OF(VECTOR_LANES) Vector;
typedef VECTOR_OF(4) Four;
