/* Parses integers 64 input bytes at a time, using masks with a bit for each byte. The eight
 * bytes around each number are copied to its slot in the output, and then converted four slots
 * at a time. */
#include "integer_lists.h"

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

/* Keeps each bit that is the first of eight set bits in a row. */
INLINE uint64_t eight_in_a_row(uint64_t bits) {
    bits &= bits >> 1;
    bits &= bits >> 2;
    return bits & bits >> 4;
}

/* Where a block's numbers end, and the bytes that the kernel may not go past. */
typedef struct {
    uint64_t ends, faults;
} Masks;

WITH_AVX2 INLINE Masks integer_masks(const uint8_t *at) {
    uint64_t digits = top_bits(are_digits(LOAD(at)), are_digits(LOAD(at + 32)));
    uint64_t commas = equal_to(at, ','), spaces = equal_to(at, ' '), minus = equal_to(at, '-');
    uint64_t numbers = digits | minus, after_digit = digits << 1;
    uint64_t misplaced =
        (commas & ~after_digit) | (spaces & ~(commas << 1 | 1)) | (minus & numbers << 1);
    uint64_t leading_zeros = equal_to(at, '0') & ~after_digit & digits >> 1;
    uint64_t too_long = eight_in_a_row(numbers) & numbers >> 8;
    return (Masks){commas, ~(numbers | commas | spaces) | misplaced | leading_zeros | too_long};
}

WITH_AVX2 INLINE Masks varint_masks(const uint8_t *at) {
    uint64_t more = top_bits(LOAD(at), LOAD(at + 32));
    return (Masks){~more, eight_in_a_row(more)};
}

/* Copies the eight bytes at each offset whose bit is set in `offsets`. It works in whole groups,
 * and so may copy up to `group` words too many: it is the loop's exit that takes time. */
WITH_AVX2 INLINE void copy_words(uint8_t *out, const uint8_t *base, uint64_t offsets, int group) {
    do {
        for (int i = 0; i < group; i++, out += 8, offsets = _blsr_u64(offsets))
            memcpy(out, base + _tzcnt_u64(offsets), 8);
    } while (offsets);
}

/* Converts four words, each of which ends in a decimal integer, to int64. */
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

/* Converts four words, each of which begins with a varint, to int64. */
WITH_AVX2 INLINE __m256i varints_of(__m256i words) {
    __m256i last = ~words & BYTES(-128);
    __m256i sevens = words & BYTES(127) & (last ^ _mm256_sub_epi64(last, _mm256_set1_epi64x(1)));
    __m256i twos = _mm256_maddubs_epi16(_mm256_set1_epi16((int16_t)(128 << 8 | 1)), sevens);
    __m256i fours = _mm256_madd_epi16(twos, _mm256_set1_epi32(1 << 30 | 1));
    return (fours & 0xFFFFFFFF) | _mm256_slli_epi64(_mm256_srli_epi64(fours, 32), 28);
}

/* Takes the numbers that end at `ends`, and returns where the next begins. */
WITH_AVX2 INLINE const uint8_t *take_block(Tape *tape, const uint8_t *at, uint64_t ends,
                                           size_t enough, bool json) {
    bool needed = tape->values.size < enough;
    uint8_t *out = buffer_reserve(&tape->values, 2 * 8 * BLOCK);
    tape->values.size += 8 * _mm_popcnt_u64(ends);
    int size = 64 - _lzcnt_u64(ends);
    if (needed && json) copy_words(out, at - 8, ends, 12);
    if (needed && !json) copy_words(out, at, _bzhi_u64(ends << 1 | 1, size), 14);
    return at + size;
}

/* The loop of both fast paths: copies numbers until the data ends or needs the parser, then
 * converts those that the tape needs. Returns where it stopped. */
WITH_AVX2 INLINE const uint8_t *take(Tape *tape, const Token *token, const uint8_t *at,
                                     const uint8_t *end, bool json) {
    size_t first = tape->values.size, enough = token->data + 8 * tape->needed;
    while (tape->readable - at >= REACH) {
        Masks masks = json ? integer_masks(at) : varint_masks(at);
        /* The last block is apart, so that finding the next need not wait for the checks. */
        if (UNLIKELY(masks.faults || end - at < BLOCK)) {
            uint64_t ends =
                _bzhi_u64(masks.ends, MIN(_tzcnt_u64(masks.faults), (size_t)(end - at)));
            if (ends) at = take_block(tape, at, ends, enough, json);
            break;
        }
        at = take_block(tape, at, masks.ends, enough, json);
    }
    uint8_t *values = tape->values.data;
    for (size_t i = first, stop = MIN(tape->values.size, enough); i < stop; i += 32)
        _mm256_storeu_si256((__m256i *)(values + i),
                            json ? integers_of(LOAD(values + i)) : varints_of(LOAD(values + i)));
    return at;
}

WITH_AVX2 const uint8_t *take_integers(Tape *tape, const Token *token, const uint8_t *comma,
                                       const uint8_t *end) {
    return comma - tape->record < 8 ? comma : take(tape, token, comma + 1, end, true) - 1;
}

WITH_AVX2 const uint8_t *take_varints(Tape *tape, const Token *token, const uint8_t *at,
                                      const uint8_t *end) {
    return take(tape, token, at, end, false);
}

#else
const uint8_t *take_integers(Tape *tape, const Token *token, const uint8_t *comma,
                             const uint8_t *end) {
    (void)tape, (void)token, (void)end;
    return comma;
}

const uint8_t *take_varints(Tape *tape, const Token *token, const uint8_t *at, const uint8_t *end) {
    (void)tape, (void)token, (void)end;
    return at;
}
#endif
