/* Parses one JSON string onto a tape. */
#pragma once

#include "dialect.h"

#define NOT_JSON(why) "it is not JSON: " why

/* Parses the string whose opening quote is at `*cursor`. The cursor goes past it, or to a fault. */
Fault json_string(Tape *tape, const uint8_t **cursor, const uint8_t *end);
