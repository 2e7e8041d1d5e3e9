// Which builds of this library the processor can run. The compilers' own tests for that do not work on every system.
#include "kernel.h"

#ifdef __x86_64__
#include <cpuid.h>

// Counts along x86-64's instruction sets in instruction_sets.py: 0 is the baseline.
EXPORTED int best_instruction_set(void) {
    unsigned a, b = 0, c, d, basic = 0, later = 0, saved = 0;
    __get_cpuid(1, &a, &d, &basic, &d);
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    __get_cpuid_count(7, 1, &later, &a, &c, &d);
    if (basic & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system keeps
    if ((saved & 0x06) != 0x06 || !(basic & bit_FMA) || !(b & bit_AVX2)) return 0;
    if ((saved & 0xe0) != 0xe0 || ~b & (bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) return 1;
    return later & bit_AVX512BF16 ? 3 : 2;
}
#else
EXPORTED int best_instruction_set(void) { return 0; }
#endif
