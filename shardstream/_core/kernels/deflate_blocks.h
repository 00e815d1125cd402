/* Recognizes the headers of deflate blocks (RFC 1951), which may begin at any bit. */
#pragma once

#include "common.h"

/* The bit at which the header that begins at `bit` ends, for a block with Huffman codes. It is -1
 * if there is no such header, or if it ends within 8 bytes of the end of the data. */
int64_t deflate_header_end(const uint8_t *data, size_t size, size_t bit);

/* The first bit after bit 0 that looks like the start of a block, or -1. Only stored blocks and
 * those with dynamic codes can be told from other bits, and a stream's final block is left out. */
int64_t find_deflate_block(const uint8_t *data, size_t size);
