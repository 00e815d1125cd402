/* Arithmetic on positions. Each function returns false if an operand is out of range. */
#pragma once

#include "base.h"

/* A keyed shuffle of range(size) for each position. A step of 0 gives one size, or key, to all. */
typedef struct {
    const int64_t *sizes;
    const uint64_t *keys;
    size_t size_step, key_step;
} Shuffles;

bool permute(const int64_t *positions, size_t count, Shuffles shuffles, int64_t *out);

/* For each value, the last place among the ascending `bounds` that is not above it. */
bool runs_at(const int64_t *bounds, size_t size, const int64_t *values, size_t count, int64_t *out);

bool scale(const int64_t *values, size_t count, int64_t multiplier, int64_t addend, int64_t divisor,
           int64_t *out);
