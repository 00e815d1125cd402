/* Decodes UTF-8 with no branch on a character's size. The portable version is Python's own
 * decoder, which spends most of its time on such branches where scripts are mixed. */
#include "utf8_decode.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { GROUP = 8, READ = 16 };

/* For each 8-bit mask, the indices of its set bits. */
static uint8_t set_bits[1 << GROUP][GROUP];

void widen_prepare(void) {
    for (int mask = 0; mask < 1 << GROUP; mask++)
        for (int bit = 0, count = 0; bit < GROUP; bit++)
            if (mask >> bit & 1) set_bits[mask][count++] = bit;
}

#ifdef __x86_64__
#define TWICE(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

/* Writes the characters that begin in the first GROUP of these bytes. */
WITH_AVX2 INLINE uint32_t *widen_group(const uint8_t *at, uint32_t *codes) {
    /* Both tables are indexed by the high four bits of a character's first byte. */
    const __m256i payloads =
        TWICE(127, 127, 127, 127, 127, 127, 127, 127, 0, 0, 0, 0, 31, 31, 15, 7);
    const __m256i excesses = TWICE(18, 18, 18, 18, 18, 18, 18, 18, 0, 0, 0, 0, 12, 12, 6, 0);
    __m128i bytes = _mm_loadu_si128((const __m128i *)at);
    uint8_t firsts = _mm_movemask_epi8(_mm_cmpgt_epi8(bytes, _mm_set1_epi8((char)0xBF)));

    /* Each character is read as four bytes long, and the excess is then shifted out. */
    __m256i starts = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)set_bits[firsts]));
    __m256i picks = _mm256_mullo_epi32(starts, _mm256_set1_epi8(1)) + _mm256_set1_epi32(0x03020100);
    __m256i fours = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), picks);
    __m256i halves =
        (_mm256_srli_epi32(fours, 4) & _mm256_set1_epi32(15)) | _mm256_set1_epi32(~255);
    fours &= _mm256_shuffle_epi8(payloads, halves) | _mm256_set1_epi32(0x3F3F3F00);
    __m256i pairs = _mm256_maddubs_epi16(fours, _mm256_set1_epi16(1 << 8 | 64));
    __m256i whole = _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 << 16 | 4096));
    whole = _mm256_srlv_epi32(whole, _mm256_shuffle_epi8(excesses, halves));
    _mm256_storeu_si256((__m256i *)codes, whole);
    return codes + __builtin_popcount(firsts);
}

WITH_AVX2 static size_t widen_avx2(const uint8_t *text, size_t size, uint32_t *codes) {
    uint32_t *out = codes;
    for (; size >= READ; text += GROUP, size -= GROUP) out = widen_group(text, out);
    /* The end is read in a copy, where each zero after it comes out as a character. */
    uint8_t tail[GROUP + READ] = {0};
    memcpy(tail, text, size);
    out = widen_group(tail + GROUP, widen_group(tail, out));
    return out - codes - (2 * GROUP - size);
}

Widen *widener(void) { return cpu.avx2 ? widen_avx2 : NULL; }
#else
Widen *widener(void) { return NULL; }
#endif
