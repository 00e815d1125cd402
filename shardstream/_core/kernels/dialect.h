/* The interface that a record format implements (a Dialect), and its two uses: a scan finds and
 * checks the records in a file for the index, and a decode turns chosen records into columns. */
#pragma once

#include "column_builder.h"
#include "field_survey.h"

/* Why a record is bad, with the remedy if there is one. NULL if it is not. */
typedef const char *Fault;

/* A record that a scan rejected. */
typedef struct {
    size_t offset;
    Fault fault;
    int64_t within; /* Which byte of the record is at fault, or -1. */
} BadRecord;

/* The input and the results of one scan over part of a file. */
typedef struct {
    const uint8_t *data, *end;
    bool final; /* Whether the file ends at `end`. */
    size_t max_record_bytes;
    Tape tape;
    Survey survey;
    Buffer starts, bad;
    Fault fatal; /* Why no more records can be found. */
    bool has_checksum;
    uint32_t checksum; /* The CRC-32C of the bytes consumed, if the dialect takes it on its way. */
} Scan;

/* The reasons given for a record that is past one of the user's limits. */
extern const char TOO_LARGE[], TOO_DEEP[];

/* Adds the record at `start` to the scan's bad records. */
void scan_reject(Scan *scan, const uint8_t *start, Fault fault);

/* Adds the record that was just parsed to the scan's good or bad records. */
INLINE void scan_record(Scan *scan, const uint8_t *start, const uint8_t *stop, Fault fault) {
    if ((size_t)(stop - start) > scan->max_record_bytes) fault = TOO_LARGE;
    if (UNLIKELY(fault)) {
        scan_reject(scan, start, fault);
    } else {
        *PUSH(&scan->starts, int64_t) = start - scan->data;
        survey_add(&scan->survey, &scan->tape);
    }
}

/* A record format, such as JSON Lines or MessagePack. */
typedef struct {
    const char *name;
    /* Adds every complete record to the scan, and returns where the unread rest begins. */
    const uint8_t *(*scan)(Scan *scan);
    /* Writes onto the tape the record that begins at `start`, and ends at `stop` or before. */
    Fault (*parse)(Tape *tape, const uint8_t *start, const uint8_t *stop);
    const char *null, *separator; /* See Columns. */
} Dialect;

typedef struct {
    const uint8_t *start, *stop;
    const uint8_t *readable; /* The end of its buffer. */
} Record;

/* Prefetches the records that follow `records[i]`.
 *
 * Shuffled records miss both the data cache and the TLB. A walk of the page table stalls the
 * instructions behind it unless they are walks too, so the records' first bytes are prefetched
 * in bursts, well ahead. Their other bytes are prefetched just ahead; the processor follows a
 * long record by itself. */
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

/* Parses the records into `columns`. It stops at the first that is bad or does not fit them. */
Fault decode(const Dialect *dialect, const Record *records, size_t count, Tape *tape,
             Columns *columns);
