// Compiles a function once for each vector width, with fused multiply-adds, and picks the widest that can run.
//
// Include it first.
#pragma once

#ifdef __clang__
#pragma STDC FP_CONTRACT ON
#else
#pragma GCC optimize("fp-contract=fast", "no-trapping-math")
#endif

#define INLINE static inline __attribute__((always_inline))

// FOR_EACH_WIDTH(DEFINE) expands DEFINE(lanes, attributes), which defines name_<lanes>. WIDEST(name) is one of those.
#if defined(PLAIN_LANES)  // the tests set it, to try every width on one processor
#define WITH_LANES(macro, lanes, argument) macro(lanes, argument)
#define NAMED(lanes, name) name##_##lanes
#define FOR_EACH_WIDTH(DEFINE) WITH_LANES(DEFINE, PLAIN_LANES, )
#define WIDEST(name) WITH_LANES(NAMED, PLAIN_LANES, name)
#elif defined(__x86_64__)
#define FOR_EACH_WIDTH(DEFINE)                                  \
    DEFINE(4, )                                                 \
    DEFINE(8, __attribute__((target("avx2,fma"))))              \
    DEFINE(16, __attribute__((target("avx512bw,avx2,fma"))))
#define WIDEST(name)                                                               \
    (__builtin_cpu_supports("avx512bw")                                ? name##_16 \
     : __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? name##_8  \
                                                                       : name##_4)
#else
#define FOR_EACH_WIDTH(DEFINE) DEFINE(4, )
#define WIDEST(name) name##_4
#endif

// Defined where the compiler knows AVX-512 BF16. It marks a function that uses those instructions.
#if defined(__x86_64__) && !defined(PLAIN_LANES) && (defined(__clang__) || __GNUC__ >= 11)
#define WITH_BFLOAT16 __attribute__((target("avx512bf16,avx512bw,avx512vl,fma")))
#endif

#define VECTOR_OF(lanes) float __attribute__((vector_size((lanes) * sizeof(float)), aligned(4), may_alias))
