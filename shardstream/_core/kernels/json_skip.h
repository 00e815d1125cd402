/* Passes over JSON by its quotes and brackets alone, without parsing or checking it. */
#pragma once

#include "common.h"

/* How far within a value a skip has come, so that it can go on in the bytes that follow. */
typedef struct {
    size_t depth;
    bool quoted;
} Nesting;

/* Finds the ',', ']' or '}' that follows the value. If the bytes end first, it returns where to go
 * on: at `end`, or at a backslash just before it. */
INLINE const uint8_t *json_skip(const uint8_t *at, const uint8_t *end, Nesting *nesting) {
    Nesting now = *nesting;
    for (; at < end; at++) {
        if (*at == '"') {
            now.quoted = !now.quoted;
        } else if (now.quoted) {
            if (*at == '\\' && end - at == 1) break;
            at += *at == '\\';
        } else if (*at == '[' || *at == '{') {
            now.depth++;
        } else if (*at == ']' || *at == '}' || *at == ',') {
            if (!now.depth) break;
            now.depth -= *at != ',';
        }
    }
    *nesting = now;
    return at;
}
