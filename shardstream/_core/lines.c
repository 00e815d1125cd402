/* Lines of text. */
#include "lines.h"

#include "utf8.h"

INLINE void put_line(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    tape_begin(tape, start);
    tape_refer(tape, KIND_TEXT, start, stop - start);
}

static Fault parse_line(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    const uint8_t *feed = memchr(start, '\n', stop - start);
    if (feed) stop = text_stop(start, feed + 1);
    put_line(tape, start, stop);
    return is_utf8(start, stop - start) ? NULL : NOT_UTF8;
}

static bool is_blank(const uint8_t *at, const uint8_t *stop) {
    while (at < stop && (*at == ' ' || (*at >= '\t' && *at <= '\r'))) at++;
    return at == stop;
}

/* Lines are checked a stretch at a time, and one by one only where that finds a fault. */
INLINE const uint8_t *scan_lines(Scan *scan, bool skip_blank) {
    enum { STRETCH = 16 << 10 };
    const uint8_t *start = scan->data, *checked = start, *next;
    bool valid = true;
    for (; (next = line_after(scan, start)); start = next) {
        if (next > checked) {
            checked = scan->end - start > STRETCH ? line_after(scan, start + STRETCH) : NULL;
            if (!checked) checked = next;
            valid = is_utf8(start, checked - start);
        }
        /* The next stretch comes from memory while this one is worked on. */
        for (int at = 0; at < 256; at += 64) __builtin_prefetch(start + STRETCH + at);
        const uint8_t *stop = text_stop(start, next);
        if (skip_blank && is_blank(start, stop)) continue;
        put_line(&scan->tape, start, stop);
        scan_record(scan, start, stop, valid || is_utf8(start, stop - start) ? NULL : NOT_UTF8);
    }
    return start;
}

static const uint8_t *scan_all(Scan *scan) { return scan_lines(scan, false); }
static const uint8_t *scan_filled(Scan *scan) { return scan_lines(scan, true); }

const Dialect lines_dialect = {"lines", scan_all, parse_line, "", ""};
const Dialect filled_lines_dialect = {"filled lines", scan_filled, parse_line, "", ""};
