/* The loops here have no branches and a fixed width, so the compiler turns them into vectors. */
#include "utf8.h"

const char NOT_UTF8[] =
    "it is not UTF-8 text. Give the file's encoding, such as encoding=\"cp1252\" or \"utf-16\"";

enum { WIDTH = 32, BEFORE = 3 };

INLINE bool is_ascii(const uint8_t *data, size_t size) {
    uint64_t bits = 0;
    if (size < 8) {
        while (size--) bits |= *data++;
    } else {
        for (size_t i = 0; i < size / 8; i++) bits |= load64(data + 8 * i);
        bits |= load64(data + size - 8);
    }
    return !(bits & 0x8080808080808080u);
}

#define MASK(condition) (uint8_t)-(condition)

/* Whether a byte is allowed depends on the three before it alone. */
INLINE void mark_faults(const uint8_t *bytes, uint8_t *restrict faults) {
    for (int i = 0; i < WIDTH; i++) {
        uint8_t byte = bytes[i], last = bytes[i - 1];
        uint8_t owed = MASK(last >= 0xC0) | MASK(bytes[i - 2] >= 0xE0) | MASK(bytes[i - 3] >= 0xF0);
        uint8_t under_a0 = MASK(byte < 0xA0), under_90 = MASK(byte < 0x90);
        faults[i] |= (owed ^ MASK((byte & 0xC0) == 0x80)) | MASK(byte >= 0xF5) |
                     MASK((byte & 0xFE) == 0xC0) | (MASK(last == 0xE0) & under_a0) |
                     (MASK(last == 0xED) & ~under_a0) | (MASK(last == 0xF0) & under_90) |
                     (MASK(last == 0xF4) & ~under_90);
    }
}

INLINE bool check(const uint8_t *data, size_t size) {
    if (is_ascii(data, size)) return true;
    /* The two ends are checked in copies, between zeros. */
    uint8_t faults[WIDTH] = {0}, head[BEFORE + WIDTH] = {0}, tail[BEFORE + WIDTH] = {0};
    memcpy(head + BEFORE, data, MIN(size, WIDTH));
    size_t whole = size - size % WIDTH;
    if (whole) memcpy(tail, data + whole - BEFORE, BEFORE + size - whole);
    for (size_t at = WIDTH; at < whole; at += WIDTH) mark_faults(data + at, faults);
    mark_faults(head + BEFORE, faults);
    mark_faults(tail + BEFORE, faults);
    return is_ascii(faults, WIDTH);
}

WITH_AVX2 static bool check_avx2(const uint8_t *data, size_t size) { return check(data, size); }

bool is_utf8(const uint8_t *data, size_t size) {
    return cpu.avx2 ? check_avx2(data, size) : check(data, size);
}
