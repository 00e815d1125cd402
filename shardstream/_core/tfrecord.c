#include "tfrecord.h"

#include "crc32c.h"
#include "example.h"

enum { LENGTH = 8, CHECKSUM = 4, HEADER = LENGTH + CHECKSUM };

static const char CUT_SHORT[] = "it is cut short: the file ends within it";
static const char BAD_HEADER[] =
    "its length fails its checksum: the file is damaged, or is not a TFRecord file";

/* Whether `size` bytes are followed by their checksum. */
INLINE bool is_intact(const uint8_t *data, size_t size) {
    uint32_t crc = crc32c(0, data, size);
    return (crc >> 15 | crc << 17) + 0xA282EAD8u == load32(data + size);
}

const uint8_t *find_header(const uint8_t *at, const uint8_t *end) {
    for (; end - at >= HEADER; at++)
        if (is_intact(at, LENGTH)) return at;
    return NULL;
}

/* Just past the record at `start`, or NULL if its length goes beyond `end`. */
INLINE const uint8_t *record_after(const uint8_t *start, const uint8_t *end) {
    if (end - start < HEADER + CHECKSUM) return NULL;
    uint64_t size = load64(start);
    return size <= (size_t)(end - start) - HEADER - CHECKSUM ? start + HEADER + size + CHECKSUM
                                                             : NULL;
}

typedef Fault Parse(Tape *tape, const uint8_t *start, const uint8_t *stop);

static Fault raw_parse(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    tape_begin(tape, start);
    tape_refer(tape, KIND_BYTES, start, stop - start);
    return NULL;
}

INLINE Fault parse_record(Tape *tape, const uint8_t *start, const uint8_t *stop, Parse parse) {
    if (!(stop = record_after(start, stop))) return CUT_SHORT;
    start += HEADER, stop -= CHECKSUM;
    if (!is_intact(start, stop - start)) return "its data fails its checksum: the file is damaged";
    return parse(tape, start, stop);
}

/* Where a length cannot be followed, the next record is found by its header. */
INLINE const uint8_t *scan_records(Scan *scan, Parse parse) {
    const uint8_t *start = scan->data, *end = scan->end, *next;
    for (; start < end; start = next) {
        bool damaged = end - start >= HEADER && !is_intact(start, LENGTH);
        if (!damaged && (next = record_after(start, end))) {
            scan_record(scan, start, next, parse_record(&scan->tape, start, next, parse));
            continue;
        }
        bool huge = !damaged && end - start >= HEADER && load64(start) > scan->max_record_bytes;
        next = damaged ? find_header(start + 1, end) : NULL;
        if (!next && !scan->final) {
            if (huge)
                scan->fatal =
                    "a record is larger than max_record_bytes. Raise that option if this is meant";
            break;
        }
        scan_refuse(scan, start, damaged ? BAD_HEADER : huge ? TOO_LARGE : CUT_SHORT);
        if (!next) next = end;
    }
    return start;
}

static const uint8_t *scan_examples(Scan *scan) { return scan_records(scan, example_parse); }
static const uint8_t *scan_raw(Scan *scan) { return scan_records(scan, raw_parse); }

static Fault parse_example(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    return parse_record(tape, start, stop, example_parse);
}

static Fault parse_raw(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    return parse_record(tape, start, stop, raw_parse);
}

const Dialect examples_dialect = {"examples", scan_examples, parse_example, "", ""};
const Dialect payloads_dialect = {"payloads", scan_raw, parse_raw, "", ""};
