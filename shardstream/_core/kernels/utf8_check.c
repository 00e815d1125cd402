/* Checks UTF-8. Whether a byte is allowed depends only on the three before it, so 32 bytes are
 * checked at once. */
#include "utf8_check.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

const char NOT_UTF8[] =
    "it is not UTF-8 text. Give the file's encoding, such as encoding=\"cp1252\" or \"utf-16\"";

enum { WIDTH = 32, BEFORE = 3, PASSAGE = 16 * WIDTH };

INLINE bool is_ascii(const uint8_t *data, size_t size) {
    uint64_t bits = 0;
    if (size < 8) {
        while (size--) bits |= *data++;
    } else {
        for (size_t i = 0; i < size / 8; i++) bits |= load64(data + 8 * i);
        bits |= load64(data + size - 8);
    }
    return !(bits & 0x8080808080808080u);
}

#define MASK(condition) (uint8_t)-(condition)

/* Sets the high bit of `faults[i]` if `bytes[i]` is not allowed. The loop has no branches and a
 * fixed width, so the compiler vectorises it. */
INLINE void mark_faults(const uint8_t *bytes, uint8_t *restrict faults) {
    for (int i = 0; i < WIDTH; i++) {
        uint8_t byte = bytes[i], last = bytes[i - 1];
        uint8_t owed = MASK(last >= 0xC0) | MASK(bytes[i - 2] >= 0xE0) | MASK(bytes[i - 3] >= 0xF0);
        uint8_t under_a0 = MASK(byte < 0xA0), under_90 = MASK(byte < 0x90);
        faults[i] |= (owed ^ MASK((byte & 0xC0) == 0x80)) | MASK(byte >= 0xF5) |
                     MASK((byte & 0xFE) == 0xC0) | (MASK(last == 0xE0) & under_a0) |
                     (MASK(last == 0xED) & ~under_a0) | (MASK(last == 0xF0) & under_90) |
                     (MASK(last == 0xF4) & ~under_90);
    }
}

INLINE bool check(const uint8_t *data, size_t size, void (*mark)(const uint8_t *, uint8_t *)) {
    if (is_ascii(data, size)) return true;
    /* The two ends are checked in copies, between zeros. */
    uint8_t faults[WIDTH] = {0}, head[BEFORE + WIDTH] = {0}, tail[BEFORE + WIDTH] = {0};
    memcpy(head + BEFORE, data, MIN(size, WIDTH));
    size_t whole = size - size % WIDTH;
    if (whole) memcpy(tail, data + whole - BEFORE, BEFORE + size - whole);
    /* Much text is ASCII but for a few characters. ASCII after ASCII needs no check. */
    for (size_t at = WIDTH, stop; at < whole; at = stop) {
        stop = MIN(at + PASSAGE, whole);
        if (stop - at == PASSAGE && is_ascii(data + at - BEFORE, BEFORE + PASSAGE)) continue;
        for (; at < stop; at += WIDTH) mark(data + at, faults);
    }
    mark(head + BEFORE, faults);
    mark(tail + BEFORE, faults);
    return is_ascii(faults, WIDTH);
}

#ifdef __x86_64__
#define AT(pointer) _mm256_loadu_si256((const __m256i *)(pointer))
#define EACH(value) _mm256_set1_epi8((char)(value))

WITH_AVX2 INLINE __m256i by_low_halves(const uint8_t *table, __m256i bytes) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return _mm256_shuffle_epi8(twice, bytes & EACH(15));
}

/* `mark_faults` with AVX2. In the tables, each bit is a forbidden pair of bytes, named for the
 * first of the two. The pair is present if all three tables say so. */
WITH_AVX2 INLINE void mark_faults_avx2(const uint8_t *bytes, uint8_t *faults) {
    enum { C0_C1 = 1, E0 = 2, ED = 4, F0 = 8, F4 = 16, F5_UP = 32, ALWAYS = C0_C1 | F5_UP };
    static const uint8_t last_high[16] = {[0xC] = C0_C1, 0, E0 | ED, F0 | F4 | F5_UP};
    static const uint8_t last_low[16] = {C0_C1 | E0 | F0,     C0_C1,      0,     0,    F4,
                                         [5 ... 0xC] = F5_UP, F5_UP | ED, F5_UP, F5_UP};
    static const uint8_t high[16] = {
        [8] = ALWAYS | E0 | F0, ALWAYS | E0 | F4, ALWAYS | ED | F4, ALWAYS | ED | F4};
    __m256i byte = AT(bytes), last = AT(bytes - 1);
    __m256i forbidden = by_low_halves(last_high, _mm256_srli_epi16(last, 4)) &
                        by_low_halves(last_low, last) &
                        by_low_halves(high, _mm256_srli_epi16(byte, 4));
    __m256i owed = _mm256_subs_epu8(last, EACH(0xC0 - 128)) |
                   _mm256_subs_epu8(AT(bytes - 2), EACH(0xE0 - 128)) |
                   _mm256_subs_epu8(AT(bytes - 3), EACH(0xF0 - 128));
    __m256i continues = _mm256_cmpgt_epi8(EACH(0xC0), byte);
    __m256i found = (owed ^ continues) | _mm256_adds_epu8(forbidden, EACH(127));
    _mm256_storeu_si256((__m256i *)faults, AT(faults) | found);
}

WITH_AVX2 static bool check_avx2(const uint8_t *data, size_t size) {
    return check(data, size, mark_faults_avx2);
}
#endif

bool is_utf8(const uint8_t *data, size_t size) {
#ifdef __x86_64__
    if (cpu.avx2) return check_avx2(data, size);
#endif
    return check(data, size, mark_faults);
}
