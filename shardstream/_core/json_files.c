/* The two ways in which a file holds JSON records: one on each line, or as the items of an array.
 */
#include "json.h"
#include "lines.h"
#include "utf8.h"

/* Files that were joined end to end may each have begun with a byte-order mark. */
static const uint8_t *skip_mark(const uint8_t *at, const uint8_t *end) {
    return end - at >= 3 && !memcmp(at, "\xEF\xBB\xBF", 3) ? at + 3 : at;
}

static Fault parse_record(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    start = skip_mark(start, stop);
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
                      *first = skip_space(skip_mark(start, stop), stop);
        if (first < stop) scan_record(scan, start, stop, parse_line(&scan->tape, first, stop));
    }
    return start;
}

/* Finds the ',' or ']' after an item that may not be JSON, by its quotes and brackets alone. */
static const uint8_t *find_delimiter(const uint8_t *at, const uint8_t *end) {
    bool quoted = false;
    for (size_t depth = 0; at < end; at++) {
        if (*at == '"') quoted = !quoted;
        if (quoted)
            at += *at == '\\' && end - at > 1;
        else if (!depth && (*at == ',' || *at == ']'))
            break;
        else if (*at == '[' || *at == '{')
            depth++;
        else if (depth && (*at == ']' || *at == '}'))
            depth--;
    }
    return at;
}

/* An item is whole once the next has begun, or the array and the file have ended. So every scan
 * begins at an item, and a file that is cut short anywhere leaves something unconsumed. */
static const uint8_t *scan_array(Scan *scan) {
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
        if (closed && next < end)
            scan->fatal =
                "more follows the end of its array. Save it as one array, or as JSON Lines";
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

const Dialect json_lines_dialect = {"json lines", scan_lines, parse_record, "null", ","};
const Dialect json_array_dialect = {"json array", scan_array, parse_record, "null", ","};
