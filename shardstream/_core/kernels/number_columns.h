/* Moves a table's columns of numbers, all in one call, to and from the rows of record batches.
 *
 * A batch holds them column by column, as Arrow does, or interleaved: row by row, so that a
 * shuffled row misses the cache once and not for every column. The caller vouches for addresses. */
#pragma once

#include "common.h"

typedef struct {
    uint8_t *values;
    size_t width; /* 1, 2, 4 or 8. */
} NumberColumn;

typedef struct {
    const NumberColumn *columns;
    size_t count, rows;
} NumberColumns;

/* Where one record batch has its numbers. */
typedef struct {
    uint64_t row_size;    /* Of an interleaved row, or 0 if the batch is not interleaved. */
    uint64_t addresses[]; /* Of each column's first value. */
} BatchNumbers;

void interleave_numbers(NumberColumns from, uint8_t *out);
/* Row i of `to` becomes row `rows[i]` of `batches[i]`. */
void gather_numbers(const BatchNumbers *const *batches, const uint64_t *rows, NumberColumns to);
