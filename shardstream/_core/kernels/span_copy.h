/* Copies spans of an array's rows into one output, end to end or padded. Each function returns
 * false unless the spans are in bounds and fill `out` exactly. */
#pragma once

#include "common.h"

/* Span i is the rows from `starts[i]` to `stops[i]` of `values`. */
typedef struct {
    const uint8_t *values;
    size_t size, width; /* In bytes: of all the rows, and of one. */
    const int64_t *starts, *stops;
    size_t count;
} Spans;

typedef struct {
    const uint8_t *fill; /* One row. */
    size_t length;
    bool left;
} Padding;

bool gather(Spans spans, uint8_t *out, size_t out_size);
bool pad(Spans spans, Padding padding, uint8_t *out, size_t out_size);
