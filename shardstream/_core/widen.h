#pragma once

#include "base.h"

/* So many codes past the text's own may be overwritten. */
enum { WIDEN_SLACK = 16 };

void widen_prepare(void);

/* Writes the code points of valid UTF-8, and returns how many. */
typedef size_t Widen(const uint8_t *text, size_t size, uint32_t *codes);

/* NULL if the processor lacks the instructions. */
Widen *widener(void);
