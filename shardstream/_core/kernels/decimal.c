/* Converts decimal digits to the nearest double: with integer arithmetic for most numbers, and
 * with strtod for the rest. */
#include "decimal.h"

#include <inttypes.h>
#include <stdio.h>

/* Every power of five that is less than 2**63. */
static const uint64_t fives[] = {
    1,
    5,
    25,
    125,
    625,
    3125,
    15625,
    78125,
    390625,
    1953125,
    9765625,
    48828125,
    244140625,
    1220703125,
    6103515625,
    30517578125,
    152587890625,
    762939453125,
    3814697265625,
    19073486328125,
    95367431640625,
    476837158203125,
    2384185791015625,
    11920928955078125,
    59604644775390625,
    298023223876953125,
    1490116119384765625,
    7450580596923828125,
};
enum { FIVES = sizeof fives / sizeof *fives };

INLINE double power_of_two(int exponent) {
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

/* The double nearest to `digits` times ten to the `power`. Ten is five times two: the fives are
 * applied in one exact step and the twos lose nothing, so there is only one rounding. */
INLINE double by_integers(uint64_t digits, int power) {
    if (power <= 0 && (fives[-power] | digits) >> 53 == 0) /* Both are exact as doubles. */
        return (double)(int64_t)digits / (int64_t)fives[-power] * power_of_two(power);
    if (power >= 0) return (double)((__uint128_t)digits * fives[power]) * power_of_two(power);
    uint64_t divisor = fives[-power];
    int shift = 62 + bit_length(divisor) - bit_length(digits); /* For 62 or 63 bits of quotient. */
    __uint128_t dividend = (__uint128_t)digits << shift;
    uint64_t quotient = dividend / divisor;
    bool inexact = quotient * divisor != (uint64_t)dividend;
    return (double)(int64_t)(quotient | inexact) * power_of_two(power - shift);
}

/* strtod gets no decimal point, which is all that a locale changes. No double needs more than 768
 * digits, past which it matters only whether any is not zero. */
__attribute__((noinline)) static double by_library(const Decimal *decimal, size_t first,
                                                   size_t count, int64_t power) {
    enum { ENOUGH = 770 };
    char text[ENOUGH + 32];
    size_t size = MIN(count - first, ENOUGH);
    for (size_t i = 0; i < size; i++) text[i] = digit_at(decimal, first + i);
    for (size_t i = first + size; i < count; i++, power++)
        if (digit_at(decimal, i) != '0') text[size - 1] = '1';
    snprintf(text + size, sizeof text - size, "e%" PRId64, power);
    return strtod(text, NULL);
}

double decimal_value(const Decimal *decimal) {
    size_t count = decimal->whole_size + decimal->fraction_size, first = 0;
    int64_t power = decimal->exponent - (int64_t)decimal->fraction_size;
    while (count - first > SAFE_DIGITS && digit_at(decimal, first) == '0') first++;
    if (count - first > SAFE_DIGITS) return by_library(decimal, first, count, power);
    if (!decimal->digits) return 0;
    if (power <= -FIVES || power >= FIVES) return by_library(decimal, first, count, power);
    return by_integers(decimal->digits, power);
}
