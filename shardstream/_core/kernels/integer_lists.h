/* AVX2 fast paths for long lists of integers, in JSON and in protobuf. Each appends the easy
 * numbers to `token` as int64, and leaves the rest, every malformed one among them, to the
 * parser's own loop. They need `cpu.avx2`. */
#pragma once

#include "tape.h"

/* Takes JSON integers of up to eight characters that lie between two commas, from the comma at
 * `comma` on. Returns the last of those commas. */
const uint8_t *take_integers(Tape *tape, const Token *token, const uint8_t *comma,
                             const uint8_t *end);

/* Takes varints of up to eight bytes, and returns where they end. */
const uint8_t *take_varints(Tape *tape, const Token *token, const uint8_t *at, const uint8_t *end);
