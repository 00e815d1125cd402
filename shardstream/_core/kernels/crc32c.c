/* CRC-32C in three ways: by tables, by the processor's CRC instruction, and by AVX-512 folding. */
#include "crc32c.h"

#define POLYNOMIAL 0x82F63B78u

/* A table that advances a CRC state past a fixed number of zero bytes, indexed by each of the
 * state's four bytes. */
typedef uint32_t Shift[4][256];

enum { LONG_PART = 1024, SHORT_PART = 64, FOLD = 256, LEAST_FOLDED = 4096 };

static Shift past_4, past_8, past_short_part, past_long_part;
static uint32_t past_1[256];
static uint64_t past_fold[2]; /* Factors that carry each half of 16 bytes FOLD bytes on. */

INLINE uint32_t past_bits(uint32_t state, int bits) {
    while (bits--) state = state >> 1 ^ (state & 1 ? POLYNOMIAL : 0);
    return state;
}

INLINE uint32_t shift(Shift table, uint32_t state) {
    return table[0][state & 255] ^ table[1][state >> 8 & 255] ^ table[2][state >> 16 & 255] ^
           table[3][state >> 24];
}

INLINE uint32_t step(uint32_t state, uint8_t byte) {
    return past_1[(state ^ byte) & 255] ^ state >> 8;
}

/* A shift is linear, so those of the 32 single bits give all the others. */
static void prepare_shift(Shift table, int zeros) {
    for (int bit = 0; bit < 32; bit++) {
        uint32_t state = 1u << bit, *row = table[bit / 8];
        for (int i = 0; i < zeros; i++) state = step(state, 0);
        for (int top = 1 << bit % 8, rest = 0; rest < top; rest++)
            row[top | rest] = state ^ row[rest];
    }
}

void crc32c_prepare(void) {
    for (uint32_t byte = 0; byte < 256; byte++) past_1[byte] = past_bits(byte, 8);
    past_fold[0] = past_bits(1, 8 * FOLD);
    past_fold[1] = past_bits(1, 8 * FOLD - 64);
    prepare_shift(past_4, 4);
    prepare_shift(past_8, 8);
    prepare_shift(past_short_part, SHORT_PART);
    prepare_shift(past_long_part, LONG_PART);
}

static uint32_t by_table(uint32_t state, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8)
        state = shift(past_8, state ^ load32(data)) ^ shift(past_4, load32(data + 4));
    while (size--) state = step(state, *data++);
    return state;
}

#if defined(__x86_64__)
#include <immintrin.h>
#define WITH_CRC __attribute__((target("sse4.2,crc32")))
#define step_word _mm_crc32_u64
#define step_byte _mm_crc32_u8
#elif defined(__aarch64__) && defined(__clang__)
#define WITH_CRC __attribute__((target("crc")))
#define step_word __builtin_arm_crc32cd
#define step_byte __builtin_arm_crc32cb
#elif defined(__aarch64__)
#include <arm_acle.h>
#define WITH_CRC __attribute__((target("+crc")))
#define step_word __crc32cd
#define step_byte __crc32cb
#endif

#ifdef WITH_CRC
/* Checksums three adjacent parts at once. The instruction takes three cycles and can start in
 * each, so three parts go as fast as one. */
WITH_CRC INLINE uint32_t three_parts(uint32_t state, const uint8_t *data, size_t part, Shift past) {
    uint64_t first = state, second = 0, third = 0;
    for (size_t i = 0; i < part; i += 8) {
        first = step_word(first, load64(data + i));
        second = step_word(second, load64(data + part + i));
        third = step_word(third, load64(data + 2 * part + i));
    }
    return shift(past, shift(past, first) ^ second) ^ third;
}

WITH_CRC static uint32_t by_instruction(uint32_t state, const uint8_t *data, size_t size) {
    for (; size >= 3 * LONG_PART; data += 3 * LONG_PART, size -= 3 * LONG_PART)
        state = three_parts(state, data, LONG_PART, past_long_part);
    for (; size >= 3 * SHORT_PART; data += 3 * SHORT_PART, size -= 3 * SHORT_PART)
        state = three_parts(state, data, SHORT_PART, past_short_part);
    for (; size >= 8; data += 8, size -= 8) state = step_word(state, load64(data));
    while (size--) state = step_byte(state, *data++);
    return state;
}
#endif

#ifdef __x86_64__
/* Folds the data down to FOLD bytes that have the same checksum. */
__attribute__((target("avx512f,vpclmulqdq"))) static uint32_t by_folding(uint32_t state,
                                                                         const uint8_t *data,
                                                                         size_t size) {
    enum { WIDTH = sizeof(__m512i), PARTS = FOLD / WIDTH };
    __m512i factors = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)past_fold)),
            parts[PARTS];
    for (int i = 0; i < PARTS; i++) parts[i] = _mm512_loadu_si512(data + i * WIDTH);
    parts[0] ^= (__m512i){state};
    for (data += FOLD, size -= FOLD; size >= FOLD; data += FOLD, size -= FOLD)
        for (int i = 0; i < PARTS; i++)
            parts[i] = _mm512_clmulepi64_epi128(parts[i], factors, 0x00) ^
                       _mm512_clmulepi64_epi128(parts[i], factors, 0x11) ^
                       _mm512_loadu_si512(data + i * WIDTH);
    uint8_t folded[FOLD];
    for (int i = 0; i < PARTS; i++) _mm512_storeu_si512(folded + i * WIDTH, parts[i]);
    return by_instruction(by_instruction(0, folded, FOLD), data, size);
}
#endif

uint32_t crc32c(uint32_t crc, const uint8_t *data, size_t size) {
#ifdef __x86_64__
    if (cpu.wide_clmul && size >= LEAST_FOLDED) return ~by_folding(~crc, data, size);
#endif
#ifdef WITH_CRC
    if (cpu.crc) return ~by_instruction(~crc, data, size);
#endif
    return ~by_table(~crc, data, size);
}
