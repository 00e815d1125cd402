/* The loops that gather a shuffled batch from Arrow's bitmaps, offsets and values. */
#include "arrow_buffers.h"

/* Shuffled rows miss the cache, so the row this far on is asked for meanwhile. */
enum { AHEAD = 16, SPANS_AHEAD = 4 };

INLINE const ArrowBuffer *buffer_of(const ArrowSpans *spans, size_t i) {
    return (const ArrowBuffer *)(uintptr_t)spans->batches[i] + spans->buffer;
}

INLINE const uint8_t *item(const ArrowBuffer *buffer, uint64_t index, size_t width) {
    return (const uint8_t *)(uintptr_t)(buffer->address + (buffer->first + index) * width);
}

INLINE uint8_t bit(const ArrowBuffer *buffer, uint64_t index) {
    index += buffer->first;
    return ((const uint8_t *)(uintptr_t)buffer->address)[index / 8] >> index % 8 & 1;
}

/* Whether the buffer has `count` items of `width` bytes, or of one bit if that is 0. */
INLINE bool holds(const ArrowBuffer *buffer, uint64_t count, size_t width) {
    uint64_t end;
    if (__builtin_add_overflow(buffer->first, count, &end)) return false;
    if (!width) return end / 8 + (end % 8 != 0) <= buffer->size;
    return !__builtin_mul_overflow(end, width, &end) && end <= buffer->size;
}

bool arrow_states(ArrowSpans spans, uint8_t *out) {
    for (size_t i = 0; i < spans.count; i++) {
        const ArrowBuffer *bitmap = buffer_of(&spans, i);
        uint64_t row = spans.starts[i];
        if (bitmap->address && (row > INT64_MAX || !holds(bitmap, row + 1, 0))) return false;
        out[i] = bitmap->address ? !bit(bitmap, row) : bitmap->width;
        if (out[i]) spans.stops[i] = row;
    }
    return true;
}

INLINE uint64_t offset_at(const ArrowBuffer *offsets, uint64_t index) {
    int32_t narrow;
    uint64_t wide;
    if (!offsets->address) return (offsets->first + index) * offsets->width;
    if (offsets->width == 4) return memcpy(&narrow, item(offsets, index, 4), 4), narrow;
    return memcpy(&wide, item(offsets, index, 8), 8), wide;
}

bool arrow_descend(ArrowSpans spans, uint64_t *out, size_t out_count) {
    size_t filled = 0;
    if (out_count) out[filled++] = 0;
    for (size_t i = 0; i < spans.count; i++) {
        if (i + AHEAD < spans.count) {
            const ArrowBuffer *later = buffer_of(&spans, i + AHEAD);
            __builtin_prefetch(item(later, spans.starts[i + AHEAD], later->width));
        }
        const ArrowBuffer *offsets = buffer_of(&spans, i);
        uint64_t start = spans.starts[i], stop = spans.stops[i];
        if (start == stop) continue;
        if (start > stop || stop > INT64_MAX) return false;
        if (offsets->address && !holds(offsets, stop + 1, offsets->width)) return false;
        spans.starts[i] = offset_at(offsets, start);
        spans.stops[i] = offset_at(offsets, stop);
        if (spans.starts[i] > spans.stops[i] || spans.stops[i] > offsets->items) return false;
        if (!out_count) continue;
        if (stop - start > out_count - filled) return false;
        for (uint64_t before = spans.starts[i]; start < stop; filled++) {
            uint64_t after = offset_at(offsets, ++start);
            if (after < before || after > spans.stops[i]) return false;
            out[filled] = out[filled - 1] + (after - before);
            before = after;
        }
    }
    return filled == out_count;
}

/* Asks for the first KiB of span i, if there is one. The processor sees to the rest by itself. */
INLINE void prefetch_span(const ArrowSpans *spans, size_t i, size_t width) {
    if (i >= spans->count) return;
    uintptr_t first = (uintptr_t)item(buffer_of(spans, i), spans->starts[i], width);
    size_t size = MIN((spans->stops[i] - spans->starts[i]) * width, 1024);
    for (size_t at = 0; at < size; at += 64) __builtin_prefetch((const void *)(first + at));
}

/* This is inlined for each usual width, so that a scalar is copied by one instruction. */
INLINE bool copy_values(ArrowSpans spans, size_t width, bool scalars, uint8_t *out, size_t left) {
    size_t out_width = width ? width : 1, size;
    for (size_t i = 0; i < spans.count; i++, out += size, left -= size) {
        if (i + AHEAD < spans.count)
            __builtin_prefetch(item(buffer_of(&spans, i + AHEAD), spans.starts[i + AHEAD], width));
        if (!scalars) prefetch_span(&spans, i + SPANS_AHEAD, width);
        const ArrowBuffer *values = buffer_of(&spans, i);
        uint64_t start = spans.starts[i], stop = spans.stops[i];
        if (start > stop || (start < stop && !holds(values, stop, width))) return false;
        size = scalars ? out_width : (stop - start) * out_width;
        if (size > left) return false;
        if (start == stop)
            memset(out, 0, size);
        else if (width)
            memcpy(out, item(values, start, width), size);
        else
            for (size_t k = 0; k < size; k++) out[k] = bit(values, start + k);
    }
    return !left;
}

bool arrow_values(ArrowSpans spans, size_t width, bool scalars, uint8_t *out, size_t out_size) {
    if (scalars && width == 4) return copy_values(spans, 4, true, out, out_size);
    if (scalars && width == 8) return copy_values(spans, 8, true, out, out_size);
    return copy_values(spans, width, scalars, out, out_size);
}

bool arrow_padded(ArrowSpans spans, size_t width, const uint8_t *filler, size_t slot, bool left,
                  uint8_t *out) {
    for (size_t i = 0; i < spans.count; i++, out += slot) {
        prefetch_span(&spans, i + SPANS_AHEAD, width);
        const ArrowBuffer *values = buffer_of(&spans, i);
        uint64_t start = spans.starts[i], stop = spans.stops[i];
        if (start > stop || (start < stop && !holds(values, stop, width))) return false;
        size_t size = (stop - start) * width;
        if (size > slot) return false;
        if (size) memcpy(left ? out + slot - size : out, item(values, start, width), size);
        memcpy(left ? out : out + size, filler, slot - size);
    }
    return true;
}
