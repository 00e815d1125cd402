/* Arithmetic on arrays of positions, for shuffling and mixing. Each function returns false if an
 * operand is out of range. */
#pragma once

#include "common.h"

/* A keyed shuffle of range(size) for each position. A step of 0 gives one size, or key, to all. */
typedef struct {
    const int64_t *sizes;
    const uint64_t *keys;
    size_t size_step, key_step;
} Shuffles;

/* Sets `out[i]` to where its shuffle sends `positions[i]`, without building the permutation. */
bool permute(const int64_t *positions, size_t count, Shuffles shuffles, int64_t *out);

/* For each value, finds the index of the last of the ascending `bounds` that is not above it. */
bool runs_at(const int64_t *bounds, size_t size, const int64_t *values, size_t count, int64_t *out);

/* Computes `(value * multiplier + addend) / divisor` for each value, in 128 bits. */
bool scale(const int64_t *values, size_t count, int64_t multiplier, int64_t addend, int64_t divisor,
           int64_t *out);
