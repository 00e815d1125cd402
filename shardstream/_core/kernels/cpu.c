/* Detects which optional instructions the processor has. */
#include "common.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

Cpu cpu;

/* Asks the processor or the operating system. An unknown platform gets the portable kernels. */
static Cpu detect(void) {
#if defined(__x86_64__)
    return (Cpu){
        .crc = __builtin_cpu_supports("sse4.2"),
        .avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"),
        .wide_clmul = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"),
    };
#elif defined(__ARM_FEATURE_CRC32)
    return (Cpu){.crc = true};
#elif defined(HWCAP_CRC32)
    return (Cpu){.crc = getauxval(AT_HWCAP) & HWCAP_CRC32};
#else
    return (Cpu){0};
#endif
}

void choose_kernels(bool vectors) { cpu = vectors ? detect() : (Cpu){0}; }
