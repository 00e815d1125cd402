/* The JSON dialects: a record on each line, records end to end in any layout, and records as the
 * items of an array, which is the whole file or lies within it. */
#include "json_parser.h"
#include "json_skip.h"
#include "line_parser.h"
#include "utf8_check.h"

/* Files that were joined end to end may each have begun with a byte-order mark. */
static const uint8_t *skip_bom(const uint8_t *at, const uint8_t *end) {
    return end - at >= 3 && !memcmp(at, "\xEF\xBB\xBF", 3) ? at + 3 : at;
}

static Fault parse_record(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    start = skip_bom(start, stop);
    return json_parse(tape, &start, stop);
}

static Fault parse_line(Tape *tape, const uint8_t *at, const uint8_t *stop) {
    const uint8_t *start = at;
    Fault fault = json_parse(tape, &at, stop);
    if (!fault && (at = skip_space(at, stop)) < stop) {
        tape->fault = at;
        fault = NOT_JSON("more follows the value, and a line may hold only one");
    }
    return fault && !is_utf8(start, stop - start) ? tape->fault = NULL, NOT_UTF8 : fault;
}

static const uint8_t *scan_lines(Scan *scan) {
    const uint8_t *start = scan->data, *next;
    for (; (next = line_after(scan, start)); start = next) {
        const uint8_t *stop = text_stop(start, next),
                      *first = skip_space(skip_bom(start, stop), stop);
        if (first < stop) scan_record(scan, start, stop, parse_line(&scan->tape, first, stop));
    }
    return start;
}

static const uint8_t *skip_gap(const uint8_t *at, const uint8_t *end) {
    while (at = skip_space(at, end), skip_bom(at, end) > at) at = skip_bom(at, end);
    return at;
}

/* Finds where records go on after a fault at `at`: at a '{' that begins a line, and that cannot be
 * a value within the bad record. `joined` is set if objects seem to share a line on the way. */
static const uint8_t *next_object(const uint8_t *start, const uint8_t *at, const uint8_t *end,
                                  bool *joined) {
    for (at = MAX(at, start + 1); (at = memchr(at, '{', end - at)); at++) {
        const uint8_t *before = at - 1;
        while (before > start && *before <= ' ') before--;
        if (at[-1] == '\n' && *before != ',' && *before != '[' && *before != ':') return at;
        *joined |= *before == '}';
    }
    return end;
}

/* Scans objects and arrays that follow one another, whatever lines they are on. */
static const uint8_t *scan_values(Scan *scan) {
    const uint8_t *start = scan->data, *end = scan->end;
    while ((start = skip_gap(start, end)) < end) {
        const uint8_t *stop = scan->tape.fault = start;
        Fault fault = *start == '{' || *start == '[' ? json_parse(&scan->tape, &stop, end)
                                                     : NOT_JSON("expected '{' or '['");
        if (fault && scan->tape.fault) { /* A value that is only not UTF-8 has a known end. */
            bool joined = false;
            stop = next_object(start, stop, end, &joined);
            if (stop == end && !scan->final) break;
            if (joined) fault = "the objects after it on its line are lost with it: it is not JSON";
        }
        scan_record(scan, start, stop, fault);
        start = stop;
    }
    return start;
}

/* Finds the ',' or ']' after an item that may not be JSON. */
static const uint8_t *find_delimiter(const uint8_t *at, const uint8_t *end) {
    Nesting nesting = {0};
    while ((at = json_skip(at, end, &nesting)) < end && *at != ',' && *at != ']') at++;
    return at;
}

/* Scans the items of an array. An item counts as complete once the next has begun, or the array
 * and the file have ended. So every scan begins at an item, and a file that is cut short
 * anywhere leaves something unconsumed. The scan of an `inner` array stops at its ']'. */
INLINE const uint8_t *scan_items(Scan *scan, bool inner) {
    const uint8_t *start = scan->data, *end = scan->end;
    while (start < end) {
        const uint8_t *stop = start;
        Fault fault = json_parse(&scan->tape, &stop, end);
        const uint8_t *delimiter = skip_space(stop, end);
        if (!fault && (delimiter == end || (*delimiter != ',' && *delimiter != ']'))) {
            scan->tape.fault = delimiter;
            fault = NOT_JSON("expected ',' or ']'");
        }
        if (fault) stop = delimiter = find_delimiter(start, end);
        const uint8_t *next = delimiter < end ? skip_space(delimiter + 1, end) : end;
        bool closed = delimiter < end && *delimiter == ']';
        if (closed && inner) return scan_record(scan, start, stop, fault), delimiter;
        if (closed && next < end)
            scan->fatal = "more follows the end of its array. If it holds several, give "
                          "record_path=\"[]\" to read their items, or \".\" to read each whole";
        else if (next == end && !closed && scan->final)
            scan->fatal = fault == TOO_DEEP ? fault
                                            : "its array is never closed: the file is cut short, "
                                              "or lacks a quote or a bracket";
        if (scan->fatal || (next == end && !scan->final)) break;
        scan_record(scan, start, stop, fault);
        start = next;
    }
    return start;
}

static const uint8_t *scan_array(Scan *scan) { return scan_items(scan, false); }
static const uint8_t *scan_inner_array(Scan *scan) { return scan_items(scan, true); }

const Dialect json_values_dialect = {"json values", scan_values, parse_record, "null", ","};
const Dialect json_items_dialect = {"json items", scan_inner_array, parse_record, "null", ","};
const Dialect json_lines_dialect = {"json lines", scan_lines, parse_record, "null", ","};
const Dialect json_array_dialect = {"json array", scan_array, parse_record, "null", ","};
