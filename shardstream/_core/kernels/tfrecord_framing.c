/* The two TFRecord dialects: payloads parsed as Examples, and payloads as raw bytes. */
#include "tfrecord_framing.h"

#include "crc32c.h"
#include "example_parser.h"

enum { LENGTH = 8, CHECKSUM = 4, HEADER = LENGTH + CHECKSUM };

static const char CUT_SHORT[] = "it is cut short: the file ends within it";
static const char HUGE[] =
    "a record is larger than max_record_bytes. Raise that option if this is meant";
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

/* Finds where to go on after a damaged header, or returns NULL if that takes more bytes. It
 * looks for a whole intact record, since any payload of eight bytes looks like a header. */
static const uint8_t *recover(const Scan *scan, const uint8_t *at) {
    while ((at = find_header(at + 1, scan->end))) {
        if (load64(at) > scan->max_record_bytes) continue;
        if (!record_after(at, scan->end)) {
            if (!scan->final) return NULL;
        } else if (is_intact(at + HEADER, load64(at))) {
            return at;
        }
    }
    return scan->final ? scan->end : NULL;
}

/* Scans records, verifying both checksums of each. A damaged record is reported and skipped. */
INLINE const uint8_t *scan_records(Scan *scan, Parse parse) {
    const uint8_t *start = scan->data, *end = scan->end, *next;
    for (; start < end; start = next) {
        bool has_header = end - start >= HEADER;
        if (has_header && !is_intact(start, LENGTH)) {
            if (!(next = recover(scan, start))) break;
            scan_reject(scan, start, BAD_HEADER);
        } else if ((next = record_after(start, end))) {
            scan_record(scan, start, next, parse_record(&scan->tape, start, next, parse));
        } else {
            bool huge = has_header && load64(start) > scan->max_record_bytes;
            if (!scan->final) {
                if (huge) scan->fatal = HUGE;
                break;
            }
            scan_reject(scan, start, huge ? TOO_LARGE : CUT_SHORT);
            next = end;
        }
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
