/* CRC-32C, the Castagnoli checksum, as TFRecord files and manifests use it. */
#pragma once

#include "common.h"

/* Must be called once before `crc32c`. */
void crc32c_prepare(void);

uint32_t crc32c(uint32_t crc, const uint8_t *data, size_t size);
