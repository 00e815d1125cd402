/* JSON as Python's json module reads it. */
#pragma once

#include "records.h"

/* Parses the value at `*cursor`, after any white space, and moves the cursor past it. */
Fault json_parse(Tape *tape, const uint8_t **cursor, const uint8_t *end);

/* Parses the string whose opening quote is at `*cursor`. The cursor goes past it, or to a fault. */
Fault json_string(Tape *tape, const uint8_t **cursor, const uint8_t *end);

extern const char TOO_DEEP[];

#define NOT_JSON(why) "it is not JSON: " why

INLINE const uint8_t *skip_space(const uint8_t *at, const uint8_t *end) {
    while (at < end && *at <= ' ' && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    return at;
}
