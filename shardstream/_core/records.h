/* The two jobs of a format whose records are parsed onto tapes: to scan and to decode. */
#pragma once

#include "columns.h"
#include "survey.h"

/* Why a record is bad, with the remedy if there is one. NULL if it is not. */
typedef const char *Fault;

typedef struct {
    size_t offset;
    Fault fault;
    int64_t within; /* Which byte of the record is at fault, or -1. */
} Bad;

typedef struct {
    const uint8_t *data, *end;
    bool final; /* Whether the file ends at `end`. */
    size_t max_record_bytes;
    Tape tape;
    Survey survey;
    Buffer starts, bad;
    Fault fatal; /* Why no more records can be found. */
} Scan;

extern const char TOO_LARGE[];

void scan_refuse(Scan *scan, const uint8_t *start, Fault fault);

/* Counts the record that was just parsed, as good or as bad. */
INLINE void scan_record(Scan *scan, const uint8_t *start, const uint8_t *stop, Fault fault) {
    if ((size_t)(stop - start) > scan->max_record_bytes) fault = TOO_LARGE;
    if (UNLIKELY(fault)) {
        scan_refuse(scan, start, fault);
    } else {
        *PUSH(&scan->starts, int64_t) = start - scan->data;
        survey_add(&scan->survey, &scan->tape);
    }
}

/* One way to spell records. */
typedef struct {
    const char *name;
    /* Counts the whole records, and returns where the rest begins. */
    const uint8_t *(*scan)(Scan *scan);
    /* Writes onto the tape the record that begins at `start`, and ends at `stop` or before. */
    Fault (*parse)(Tape *tape, const uint8_t *start, const uint8_t *stop);
    const char *null, *separator; /* See Columns. */
} Dialect;

typedef struct {
    const uint8_t *start, *stop;
    const uint8_t *readable; /* The end of its buffer. */
} Record;

/* Shuffled records miss both the cache and the page table's. A walk of the page table holds up the
 * instructions behind it unless they are walks too, so first bytes are asked for in bursts, well
 * ahead. The rest is asked for just ahead; the processor follows a long record by itself. */
INLINE void prefetch(const Record *records, size_t i, size_t count) {
    enum { BURST = 64, FAR = 16, NEAR = 6, MOST_BYTES = 2048, LINE = 64, SECOND_LEVEL = 2 };
    if (i % BURST == 0)
        for (size_t k = i ? i + FAR : 0; k < MIN(i + FAR + BURST, count); k++)
            __builtin_prefetch(records[k].start, 0, SECOND_LEVEL);
    if (i + NEAR >= count) return;
    const Record *next = records + i + NEAR;
    for (ptrdiff_t at = 0, size = MIN(next->stop - next->start, MOST_BYTES); at < size; at += LINE)
        __builtin_prefetch(next->start + at);
    __builtin_prefetch(next->stop);
}

/* Stops at the first record that is bad or does not fit the columns. */
Fault decode(const Dialect *dialect, const Record *records, size_t count, Tape *tape,
             Columns *columns);
