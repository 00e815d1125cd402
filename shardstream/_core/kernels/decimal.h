/* Decimal numbers, read the same in every locale. */
#pragma once

#include "common.h"

/* The number `whole.fraction` times ten to the `exponent`, without its sign. */
typedef struct {
    const uint8_t *whole, *fraction;
    size_t whole_size, fraction_size;
    uint64_t digits; /* Those of both parts as one integer, which may have wrapped round. */
    int64_t exponent;
} Decimal;

/* So many digits always fit a uint64. */
enum { SAFE_DIGITS = 19 };

/* The nearest double. */
double decimal_value(const Decimal *decimal);

INLINE uint8_t digit_at(const Decimal *decimal, size_t i) {
    return i < decimal->whole_size ? decimal->whole[i] : decimal->fraction[i - decimal->whole_size];
}

INLINE bool is_digit(uint8_t byte) { return (uint8_t)(byte - '0') < 10; }

/* Appends the digits at `at` to `*digits`, eight at a time, and returns where they end. */
INLINE const uint8_t *read_digits(const uint8_t *at, const uint8_t *end, uint64_t *digits) {
    static const uint32_t tens[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
    while (end - at >= 8) {
        uint64_t word = load64(at) ^ 0x3030303030303030u;
        uint64_t others = (word | (word + 0x7676767676767676u)) & 0x8080808080808080u;
        int count = others ? __builtin_ctzll(others) / 8 : 8;
        if (!count) return at;
        word <<= 64 - 8 * count;
        word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FFu;
        word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFFu;
        *digits = *digits * tens[count] + (uint32_t)(word * 10000 + (word >> 32));
        if (others) return at + count;
        at += 8;
    }
    for (; at < end && is_digit(*at); at++) *digits = *digits * 10 + (*at - '0');
    return at;
}

/* Reads what follows an "e", and returns where it ends, or NULL if it has no digits. */
INLINE const uint8_t *read_exponent(const uint8_t *at, const uint8_t *end, int64_t *exponent) {
    const int64_t beyond_any_record = (int64_t)1 << 50;
    bool negative = at < end && *at == '-';
    at += negative || (at < end && *at == '+');
    const uint8_t *first = at;
    int64_t value = 0;
    for (; at < end && is_digit(*at); at++)
        value = MIN(value * 10 + (*at - '0'), beyond_any_record);
    *exponent = negative ? -value : value;
    return at == first ? NULL : at;
}

/* Whether a double holds this integer exactly. */
INLINE bool fits_double(uint64_t magnitude) {
    return magnitude >> 53 == 0 || magnitude >> __builtin_ctzll(magnitude) >> 53 == 0;
}
