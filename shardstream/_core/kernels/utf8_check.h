/* Checks that bytes are valid UTF-8. */
#pragma once

#include "common.h"

/* Strict, as Python is: no surrogates, overlong forms or code points past U+10FFFF. */
bool is_utf8(const uint8_t *data, size_t size);

/* The reason given for a record that is not UTF-8. */
extern const char NOT_UTF8[];
