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

/* The width in which a buffer has the values that are wanted in `width` bytes. */
INLINE size_t stored_width(const ArrowBuffer *values, size_t width) {
    return values->width && values->width < width ? values->width : width;
}

INLINE bool holds_span(const ArrowBuffer *values, uint64_t start, uint64_t stop, size_t width) {
    return start == stop || (start < stop && holds(values, stop, stored_width(values, width)));
}

/* Zero-extends integers. GCC does not vectorise the shorter form, a memcpy into a zeroed word. */
INLINE void widen(const uint8_t *restrict from, size_t narrow, uint8_t *restrict to, size_t wide,
                  size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint8_t byte;
        uint16_t half;
        uint64_t value = narrow == 1   ? (memcpy(&byte, from + i, 1), byte)
                         : narrow == 2 ? (memcpy(&half, from + 2 * i, 2), half)
                                       : load32(from + 4 * i);
        half = value;
        uint32_t word = value;
        memcpy(to + i * wide, wide == 2 ? (void *)&half : wide == 4 ? (void *)&word : &value, wide);
    }
}

/* Copies values that lie in the buffer, and widens them if need be. */
INLINE bool copy_span(const ArrowBuffer *values, uint64_t start, size_t count, size_t width,
                      uint8_t *out) {
    size_t stored = stored_width(values, width);
    const uint8_t *from = item(values, start, stored);
    if (stored == width) return memcpy(out, from, count * width), true;
    /* With constant widths, the compiler vectorises each of these. */
#define WIDEN(narrow, wide) \
    if (stored == narrow && width == wide) return widen(from, narrow, out, wide, count), true
    WIDEN(1, 2); WIDEN(1, 4); WIDEN(1, 8); WIDEN(2, 4); WIDEN(2, 8); WIDEN(4, 8);
    return false;
}

/* Asks for the first KiB of span i, if there is one. The processor sees to the rest by itself. */
INLINE void prefetch_span(const ArrowSpans *spans, size_t i, size_t width) {
    if (i >= spans->count) return;
    width = stored_width(buffer_of(spans, i), width);
    uintptr_t first = (uintptr_t)item(buffer_of(spans, i), spans->starts[i], width);
    size_t size = MIN((spans->stops[i] - spans->starts[i]) * width, 1024);
    for (size_t at = 0; at < size; at += 64) __builtin_prefetch((const void *)(first + at));
}

/* This is inlined for each usual width, so that a scalar is copied by one instruction. */
INLINE bool copy_values(ArrowSpans spans, size_t width, bool scalars, uint8_t *out, size_t left) {
    size_t out_width = width ? width : 1, size;
    for (size_t i = 0; i < spans.count; i++, out += size, left -= size) {
        if (i + AHEAD < spans.count) {
            const ArrowBuffer *later = buffer_of(&spans, i + AHEAD);
            __builtin_prefetch(item(later, spans.starts[i + AHEAD], stored_width(later, width)));
        }
        if (!scalars) prefetch_span(&spans, i + SPANS_AHEAD, width);
        const ArrowBuffer *values = buffer_of(&spans, i);
        uint64_t start = spans.starts[i], stop = spans.stops[i];
        if (!holds_span(values, start, stop, width)) return false;
        size_t count = scalars ? 1 : stop - start;
        if (__builtin_mul_overflow(count, out_width, &size) || size > left) return false;
        if (start == stop)
            memset(out, 0, size);
        else if (!width)
            for (size_t k = 0; k < size; k++) out[k] = bit(values, start + k);
        else if (!copy_span(values, start, count, width, out))
            return false;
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
        size_t size;
        if (!holds_span(values, start, stop, width)) return false;
        if (__builtin_mul_overflow(stop - start, width, &size) || size > slot) return false;
        uint8_t *to = left ? out + slot - size : out;
        if (size && !copy_span(values, start, stop - start, width, to)) return false;
        memcpy(left ? out : out + size, filler, slot - size);
    }
    return true;
}
