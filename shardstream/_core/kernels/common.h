/* Macros, processor features and unaligned loads that every kernel uses. Kernels are plain C:
 * they take pointers and lengths, check every bound, and never call Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "shardstream needs a little-endian, 64-bit processor"
#endif

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* The optional instructions that kernels may use. Every kernel that uses one has a portable
 * version too. */
typedef struct {
    bool crc;
    bool avx2;
    bool wide_clmul; /* Carry-less products of 512 bits. */
} Cpu;

#ifdef __x86_64__
#define WITH_AVX2 __attribute__((target("avx2,bmi,bmi2,lzcnt,popcnt")))
#else
#define WITH_AVX2
#endif

extern Cpu cpu;
/* Fills `cpu` with what this processor has or, without `vectors`, turns every feature off. */
void choose_kernels(bool vectors);

INLINE uint32_t load32(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

INLINE uint64_t load64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

INLINE int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }
