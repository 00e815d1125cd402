/* Finds the ends of lines, for the text and JSON Lines dialects. */
#pragma once

#include "dialect.h"

/* Just past the line that begins at `start`, or NULL if a scan has yet to see all of it. */
INLINE const uint8_t *line_after(const Scan *scan, const uint8_t *start) {
    if (start == scan->end) return NULL;
    const uint8_t *feed = memchr(start, '\n', scan->end - start);
    return feed ? feed + 1 : scan->final ? scan->end : NULL;
}

/* Where a line's text stops: before its LF or CRLF, if it has one. */
INLINE const uint8_t *text_stop(const uint8_t *start, const uint8_t *next) {
    if (next == start || next[-1] != '\n') return next;
    return next - 1 - (next - start > 1 && next[-2] == '\r');
}
