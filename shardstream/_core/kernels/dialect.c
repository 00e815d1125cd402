/* The parts of scanning and decoding that all dialects share. */
#include "dialect.h"

const char TOO_LARGE[] = "it is larger than max_record_bytes. Raise that option if this is meant";
const char TOO_DEEP[] = "it is nested deeper than max_depth. Raise that option if this is meant";

void scan_reject(Scan *scan, const uint8_t *start, Fault fault) {
    const uint8_t *at = fault == TOO_LARGE ? NULL : scan->tape.fault;
    *PUSH(&scan->bad, BadRecord) = (BadRecord){start - scan->data, fault, at ? at - start : -1};
}

/* Parses each record onto the tape and appends it to the columns. An eighth of the way through,
 * it reserves memory for the rest. */
Fault decode(const Dialect *dialect, const Record *records, size_t count, Tape *tape,
             Columns *columns) {
    tape->wanted = &columns->paths;
    tape->max_depth = SIZE_MAX;
    columns->null = dialect->null;
    columns->separator = dialect->separator;
    columns_begin(columns);
    tape->needs = ITEMS(&columns->needs, size_t);
    for (size_t i = 0; i < count; i++) {
        prefetch(records, i, count);
        tape->readable = records[i].readable;
        Fault fault = dialect->parse(tape, records[i].start, records[i].stop);
        if (fault) return fault;
        if (!columns_add(columns, tape)) return "its fields are not those that were surveyed";
        if (i == count / 8) columns_reserve(columns, i + 1, count);
    }
    return NULL;
}
