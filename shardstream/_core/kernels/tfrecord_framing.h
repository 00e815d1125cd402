/* TFRecord framing: a length, its checksum, a payload and its checksum. */
#pragma once

#include "common.h"

/* The first address at which a length is followed by its checksum, or NULL. */
const uint8_t *find_header(const uint8_t *at, const uint8_t *end);
