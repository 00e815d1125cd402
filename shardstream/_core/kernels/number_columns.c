/* The loops that interleave columns of numbers, and gather shuffled rows of them. */
#include "number_columns.h"

/* Interleaved rows are worked on this many at a time, which stay in the nearest cache. */
enum { TILE = 16, AHEAD = 32, CACHE_LINE = 64 };

/* Runs `statement` with `width` as a constant, so that a value is copied by one instruction. */
#define WITH_WIDTH(of, statement)                                     \
    switch (of) {                                                     \
        case 8: { enum { width = 8 }; statement; } break;             \
        case 4: { enum { width = 4 }; statement; } break;             \
        case 2: { enum { width = 2 }; statement; } break;             \
        default: { enum { width = 1 }; statement; }                   \
    }

static size_t row_size(NumberColumns table) {
    size_t size = 0;
    for (size_t c = 0; c < table.count; c++) size += table.columns[c].width;
    return size;
}

void interleave_numbers(NumberColumns from, uint8_t *out) {
    size_t size = row_size(from);
    for (size_t first = 0; first < from.rows; first += TILE) {
        size_t count = MIN(TILE, from.rows - first);
        uint8_t *to = out + first * size;
        for (size_t c = 0; c < from.count; to += from.columns[c++].width) {
            const uint8_t *values = from.columns[c].values + first * from.columns[c].width;
            __builtin_prefetch(values + 4 * TILE * from.columns[c].width);
            WITH_WIDTH(from.columns[c].width, for (size_t i = 0; i < count; i++)
                                                  memcpy(to + i * size, values + i * width, width));
        }
    }
}

INLINE const uint8_t *value_at(const BatchNumbers *batch, size_t column, size_t row, size_t width) {
    size_t step = batch->row_size ? batch->row_size : width;
    return (const uint8_t *)(uintptr_t)(batch->addresses[column] + row * step);
}

INLINE void prefetch_row(const uint8_t *row, size_t size) {
    for (size_t at = 0; at < size; at += CACHE_LINE) __builtin_prefetch(row + at);
    __builtin_prefetch(row + size - 1);
}

static void gather_interleaved(const BatchNumbers *const *batches, const uint64_t *rows,
                               NumberColumns to) {
    size_t size = row_size(to);
    for (size_t first = 0; first < to.rows; first += TILE) {
        size_t count = MIN(TILE, to.rows - first), at = 0;
        const uint8_t *tile[TILE];
        for (size_t i = 0; i < count; i++)
            tile[i] = value_at(batches[first + i], 0, rows[first + i], 0);
        size_t later = first + count, last = MIN(later + TILE, to.rows);
        for (size_t c = 0; c < to.count; at += to.columns[c++].width) {
            /* The next tile is asked for a few rows at a time, to arrive while this is copied. */
            for (size_t i = 0; i <= TILE / to.count && later < last; i++, later++)
                prefetch_row(value_at(batches[later], 0, rows[later], 0), size);
            uint8_t *out = to.columns[c].values + first * to.columns[c].width;
            /* The columns are too many for the processor to see that each is written forward. */
            prefetch_row(out + TILE * to.columns[c].width, TILE * to.columns[c].width);
            WITH_WIDTH(to.columns[c].width, for (size_t i = 0; i < count; i++)
                                                memcpy(out + i * width, tile[i] + at, width));
        }
    }
}

INLINE void gather_column(const BatchNumbers *const *batches, const uint64_t *rows, size_t count,
                          size_t column, size_t width, uint8_t *out) {
    for (size_t i = 0; i < count; i++) {
        if (i + AHEAD < count)
            __builtin_prefetch(value_at(batches[i + AHEAD], column, rows[i + AHEAD], width));
        memcpy(out + i * width, value_at(batches[i], column, rows[i], width), width);
    }
}

void gather_numbers(const BatchNumbers *const *batches, const uint64_t *rows, NumberColumns to) {
    bool interleaved = to.count;
    for (size_t i = 0; interleaved && i < to.rows; i++) interleaved = batches[i]->row_size;
    if (interleaved) return gather_interleaved(batches, rows, to);
    for (size_t c = 0; c < to.count; c++)
        WITH_WIDTH(to.columns[c].width,
                   gather_column(batches, rows, to.rows, c, width, to.columns[c].values));
}
