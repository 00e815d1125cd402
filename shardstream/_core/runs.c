/* Both kernels look at 64 bytes at once, as masks with a bit for each byte. They copy the eight
 * bytes around each number into its place in the output, and convert those four at a time. */
#include "runs.h"

#ifdef __x86_64__
#include <immintrin.h>

enum { BLOCK = 64, REACH = BLOCK + 8 };

#define LOAD(at) _mm256_loadu_si256((const __m256i *)(at))
#define BYTES _mm256_set1_epi8

WITH_AVX2 INLINE uint64_t top_bits(__m256i low, __m256i high) {
    return (uint32_t)_mm256_movemask_epi8(low) | (uint64_t)_mm256_movemask_epi8(high) << 32;
}

WITH_AVX2 INLINE uint64_t equal_to(const uint8_t *at, char byte) {
    return top_bits(_mm256_cmpeq_epi8(LOAD(at), BYTES(byte)),
                    _mm256_cmpeq_epi8(LOAD(at + 32), BYTES(byte)));
}

/* Moves the digits down to the ten lowest signed bytes. */
WITH_AVX2 INLINE __m256i are_digits(__m256i bytes) {
    return _mm256_cmpgt_epi8(BYTES(-128 + 10), _mm256_add_epi8(bytes, BYTES(128 - '0')));
}

/* The first bit of every run of eight. */
INLINE uint64_t runs_of_eight(uint64_t bits) {
    bits &= bits >> 1;
    bits &= bits >> 2;
    return bits & bits >> 4;
}

/* The `bits` that come before any of `faults`, and within the `size` bytes that there are. */
WITH_AVX2 INLINE uint64_t before(uint64_t bits, uint64_t faults, size_t size) {
    return _bzhi_u64(bits, MIN(_tzcnt_u64(faults), size));
}

/* Copies the word at each place, and up to `group` more: it is the loop's exit that takes time. */
WITH_AVX2 INLINE void copy_words(Tape *tape, const uint8_t *base, uint64_t places, int group) {
    uint8_t *word = buffer_reserve(&tape->values, 2 * 8 * BLOCK);
    tape->values.size += 8 * _mm_popcnt_u64(places);
    if (!tape->converting) return;
    do {
        for (int i = 0; i < group; i++, word += 8, places = _blsr_u64(places))
            memcpy(word, base + _tzcnt_u64(places), 8);
    } while (places);
}

/* Each word ends in an integer. */
WITH_AVX2 INLINE __m256i integers_of(__m256i words) {
    __m256i outside = _mm256_cmpgt_epi8(BYTES('0'), words);
    outside |= _mm256_srli_epi64(outside, 8);
    outside |= _mm256_srli_epi64(outside, 16);
    outside |= _mm256_srli_epi64(outside, 32);
    __m256i minus = _mm256_cmpeq_epi8(words, BYTES('-')) & ~_mm256_srli_epi64(outside, 8);
    __m256i positive = _mm256_cmpeq_epi64(minus, _mm256_setzero_si256());
    __m256i digits = words & BYTES(15) & ~outside;
    __m256i twos = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(1 << 8 | 10));
    __m256i fours = _mm256_madd_epi16(twos, _mm256_set1_epi32(1 << 16 | 100));
    __m256i all = _mm256_mul_epu32(fours, _mm256_set1_epi64x(10000)) + _mm256_srli_epi64(fours, 32);
    return positive - (all ^ positive);
}

/* Each word begins with a varint. */
WITH_AVX2 INLINE __m256i varints_of(__m256i words) {
    __m256i last = ~words & BYTES(-128);
    __m256i sevens = words & BYTES(127) & (last ^ (last - 1));
    __m256i twos = _mm256_maddubs_epi16(_mm256_set1_epi16((int16_t)(128 << 8 | 1)), sevens);
    __m256i fours = _mm256_madd_epi16(twos, _mm256_set1_epi32(1 << 30 | 1));
    return (fours & 0xFFFFFFFF) | _mm256_slli_epi64(_mm256_srli_epi64(fours, 32), 28);
}

WITH_AVX2 INLINE void convert(Tape *tape, size_t first, __m256i numbers_of(__m256i)) {
    if (!tape->converting) return;
    uint8_t *words = tape->values.data;
    for (size_t at = first, size = tape->values.size; at < size; at += 32)
        _mm256_storeu_si256((__m256i *)(words + at), numbers_of(LOAD(words + at)));
}

WITH_AVX2 const uint8_t *take_integers(Tape *tape, const uint8_t *comma, const uint8_t *end) {
    if (comma - tape->record < 8) return comma;
    size_t first = tape->values.size;
    const uint8_t *at = comma + 1;
    for (uint64_t faults = 0; !faults && tape->readable - at >= BLOCK;) {
        uint64_t digits = top_bits(are_digits(LOAD(at)), are_digits(LOAD(at + 32)));
        uint64_t commas = equal_to(at, ','), spaces = equal_to(at, ' '), minus = equal_to(at, '-');
        uint64_t numbers = digits | minus, after_digit = digits << 1;
        faults = ~(numbers | commas | spaces) | (commas & ~after_digit) |
                 (spaces & ~(commas << 1 | 1)) | (minus & numbers << 1) |
                 (equal_to(at, '0') & ~after_digit & digits >> 1) |
                 (runs_of_eight(numbers) & numbers >> 8);
        commas = before(commas, faults, end - at);
        if (!commas) break;
        copy_words(tape, at - 8, commas, 12);
        at += bit_length(commas);
    }
    convert(tape, first, integers_of);
    return at - 1;
}

WITH_AVX2 const uint8_t *take_varints(Tape *tape, const uint8_t *at, const uint8_t *end) {
    size_t first = tape->values.size;
    for (uint64_t faults = 0; !faults && at < end && tape->readable - at >= REACH;) {
        uint64_t more = top_bits(LOAD(at), LOAD(at + 32));
        faults = runs_of_eight(more);
        uint64_t lasts = before(~more, faults, end - at);
        if (!lasts) break;
        int size = bit_length(lasts);
        copy_words(tape, at, _bzhi_u64(lasts << 1 | 1, size), 16);
        at += size;
    }
    convert(tape, first, varints_of);
    return at;
}

#else
const uint8_t *take_integers(Tape *tape, const uint8_t *comma, const uint8_t *end) {
    (void)tape, (void)end;
    return comma;
}

const uint8_t *take_varints(Tape *tape, const uint8_t *at, const uint8_t *end) {
    (void)tape, (void)end;
    return at;
}
#endif
