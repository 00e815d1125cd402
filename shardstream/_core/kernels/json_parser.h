/* Parses one JSON value onto a tape. It accepts what Python's json module accepts. */
#pragma once

#include "json_string.h"

/* Parses the value at `*cursor`, after any white space, and moves the cursor past it. */
Fault json_parse(Tape *tape, const uint8_t **cursor, const uint8_t *end);

INLINE const uint8_t *skip_space(const uint8_t *at, const uint8_t *end) {
    while (at < end && *at <= ' ' && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    return at;
}
