/* The copying loops behind `take` and `pad` on columns of sequences. */
#include "span_copy.h"

/* Finds span i, in bytes. Shuffled spans miss the cache, so a later one is asked for meanwhile. */
INLINE bool locate(const Spans *spans, size_t i, size_t *offset, size_t *size) {
    enum { AHEAD = 8 };
    if (i + AHEAD < spans->count) {
        uintptr_t later = (uintptr_t)spans->values + spans->starts[i + AHEAD] * spans->width;
        __builtin_prefetch((const void *)later);
    }
    size_t start = spans->starts[i], stop = spans->stops[i], end;
    if (start > stop || __builtin_mul_overflow(stop, spans->width, &end)) return false;
    *offset = start * spans->width;
    *size = end - *offset;
    return end <= spans->size;
}

bool gather(Spans spans, uint8_t *out, size_t out_size) {
    size_t filled = 0, offset, size;
    for (size_t i = 0; i < spans.count; i++) {
        if (!locate(&spans, i, &offset, &size) || size > out_size - filled) return false;
        memcpy(out + filled, spans.values + offset, size);
        filled += size;
    }
    return filled == out_size;
}

/* The longest padding written so far. Later padding is copied from it, in few large copies. */
typedef struct {
    const uint8_t *rows;
    size_t size;
} Filler;

static void fill(Filler *filler, uint8_t *out, size_t size) {
    for (size_t done = 0; done < size;) {
        size_t part = MIN(filler->size, size - done);
        memcpy(out + done, filler->rows, part);
        done += part;
        if (done > filler->size) *filler = (Filler){out, done};
    }
}

bool pad(Spans spans, Padding padding, uint8_t *out, size_t out_size) {
    size_t slot, total, offset, size;
    if (__builtin_mul_overflow(padding.length, spans.width, &slot) ||
        __builtin_mul_overflow(slot, spans.count, &total) || total != out_size)
        return false;
    Filler filler = {padding.fill, spans.width};
    for (size_t i = 0; i < spans.count; i++, out += slot) {
        if (!locate(&spans, i, &offset, &size) || size > slot) return false;
        memcpy(padding.left ? out + slot - size : out, spans.values + offset, size);
        fill(&filler, padding.left ? out : out + size, slot - size);
    }
    return true;
}
