/* Reads rows out of the buffers of many Arrow record batches at once.
 *
 * Each wanted row has a span of items in one array of its batch. At first that is the row itself.
 * `arrow_descend` turns a span of lists into the span of their items, and `arrow_values` copies the
 * spans out. Nothing in a buffer is trusted: a function returns false unless every read is in
 * bounds and the output is filled exactly. */
#pragma once

#include "common.h"

/* One buffer of an array. `first` is the index in it of the array's first item. Of offsets, `width`
 * is 4 or 8. Without an address it is what all items share: their state, or their length. Of values
 * it is 0, unless they are unsigned integers that are stored narrower than they are wanted. */
typedef struct {
    uint64_t address, size, first, width;
    uint64_t items; /* How many items the offsets may lead to. */
} ArrowBuffer;

typedef struct {
    const uint64_t *batches; /* For each row, the address of its batch's list of buffers. */
    size_t buffer;           /* Which of those to read. */
    uint64_t *starts, *stops;
    size_t count;
} ArrowSpans;

/* Writes each row's state: 0 if present, 1 if null. The span of any but 0 becomes empty. */
bool arrow_states(ArrowSpans spans, uint8_t *out);
/* Unless `out_count` is 0, also writes the offsets that the lists have once they lie end to end. */
bool arrow_descend(ArrowSpans spans, uint64_t *out, size_t out_count);
/* A `width` of 0 stands for bits, which become bytes. With `scalars`, an empty span gives zeros. */
bool arrow_values(ArrowSpans spans, size_t width, bool scalars, uint8_t *out, size_t out_size);
/* Gives each span a slot as large as `filler`, which is a slot of padding alone. */
bool arrow_padded(ArrowSpans spans, size_t width, const uint8_t *filler, size_t slot, bool left,
                  uint8_t *out);
