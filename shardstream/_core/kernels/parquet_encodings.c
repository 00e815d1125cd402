/* The loops over the codes and the strings of a Parquet page. */
#include "parquet_encodings.h"

/* Loads up to eight bytes. Those at `end` and beyond count as zeros. */
INLINE uint64_t load_before(const uint8_t *at, const uint8_t *end) {
    uint64_t word = 0;
    if (LIKELY(end - at >= 8)) return load64(at);
    memcpy(&word, at, end - at);
    return word;
}

/* Looks up `count` packed codes, all of which lie before `end`. */
INLINE bool packed_run(const uint8_t *at, const uint8_t *end, size_t bits, Dictionary dictionary,
                       size_t width, uint8_t *out, size_t count) {
    uint64_t mask = (1ull << bits) - 1;
    size_t i = 0;
    for (; i + 8 <= count && (size_t)(end - at) >= bits + 8; i += 8, at += bits) {
#pragma GCC unroll 8
        for (size_t k = 0; k < 8; k++, out += width) {
            uint64_t code = load64(at + k * bits / 8) >> k * bits % 8 & mask;
            if (UNLIKELY(code >= dictionary.count)) return false;
            memcpy(out, dictionary.values + code * width, width);
        }
    }
    for (size_t bit = 0; i < count; i++, bit += bits, out += width) {
        uint64_t code = load_before(at + bit / 8, end) >> bit % 8 & mask;
        if (code >= dictionary.count) return false;
        memcpy(out, dictionary.values + code * width, width);
    }
    return true;
}

/* This is inlined for each width, so that a value is copied by one instruction. */
INLINE bool look_up(const uint8_t *at, const uint8_t *end, size_t bits, Dictionary dictionary,
                    size_t width, uint8_t *out, size_t left) {
    for (size_t count; left; left -= count, out += count * width) {
        uint64_t header, code = 0, value = 0;
        if (!take_varint(&at, end, &header) || header < 2 || header > UINT32_MAX) return false;
        size_t length = header / 2, rest = end - at;
        if (header & 1) { /* Eights of packed codes. Some writers cut the last one short. */
            count = MIN(8 * length, left);
            if (count * bits > 8 * rest) return false;
            if (!packed_run(at, end, bits, dictionary, width, out, count)) return false;
            at += MIN(length * bits, rest);
            continue;
        }
        size_t code_size = (bits + 7) / 8;
        if (code_size > rest) return false;
        for (size_t k = 0; k < code_size; k++) code |= (uint64_t)*at++ << 8 * k;
        if (code >= dictionary.count) return false;
        memcpy(&value, dictionary.values + code * width, width);
        count = MIN(length, left);
        for (size_t i = 0; i < count; i++) memcpy(out + i * width, &value, width);
    }
    return true;
}

bool parquet_lookup(const uint8_t *at, size_t size, size_t bits, Dictionary dictionary,
                    uint8_t *out, size_t count) {
    if (bits > 32) return false;
    if (dictionary.width == 1) return look_up(at, at + size, bits, dictionary, 1, out, count);
    if (dictionary.width == 4) return look_up(at, at + size, bits, dictionary, 4, out, count);
    return dictionary.width == 8 && look_up(at, at + size, bits, dictionary, 8, out, count);
}

bool parquet_spans(const uint8_t *page, size_t size, int64_t *starts, int64_t *stops,
                   size_t count) {
    for (size_t i = 0, at = 0; i < count; i++) {
        if (size - at < 4 || load32(page + at) > size - at - 4) return false;
        starts[i] = at + 4;
        stops[i] = at += 4 + (size_t)load32(page + at);
    }
    return true;
}
