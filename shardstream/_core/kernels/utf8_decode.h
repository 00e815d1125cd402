/* Decodes valid UTF-8 to 32-bit code points with AVX2. */
#pragma once

#include "common.h"

/* A decoder may overwrite this many codes past the end of its result. */
enum { WIDEN_SLACK = 16 };

/* Fills a table. Call it once, before any decoding. */
void widen_prepare(void);

/* Writes the code points of valid UTF-8, and returns how many. */
typedef size_t Widen(const uint8_t *text, size_t size, uint32_t *codes);

/* The decoder, or NULL if the processor lacks the instructions. */
Widen *widener(void);
