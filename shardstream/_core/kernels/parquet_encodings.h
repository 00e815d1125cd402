/* Undoes the two encodings of a Parquet page that are more than a copy. Nothing in a page is
 * trusted: a function returns false unless every read is in bounds and the output is filled. */
#pragma once

#include "common.h"

/* The values that a page's codes stand for. Each is `width` bytes: 1, 4 or 8. */
typedef struct {
    const uint8_t *values;
    size_t count, width;
} Dictionary;

/* Reads `count` codes of `bits` bits, which are stored as runs of one code and runs of packed
 * ones, and writes the dictionary's value for each. */
bool parquet_lookup(const uint8_t *at, size_t size, size_t bits, Dictionary dictionary,
                    uint8_t *out, size_t count);
/* Finds `count` strings, each of which follows its length. */
bool parquet_spans(const uint8_t *page, size_t size, int64_t *starts, int64_t *stops, size_t count);

/* Reads a number that has seven bits in each byte, and moves `at` past it. */
INLINE bool take_varint(const uint8_t **at, const uint8_t *end, uint64_t *number) {
    *number = 0;
    for (int shift = 0; shift < 64 && *at < end; shift += 7) {
        uint8_t byte = *(*at)++;
        *number |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) return true;
    }
    return false;
}
