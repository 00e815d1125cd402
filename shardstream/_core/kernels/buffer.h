/* A growable array of bytes. When memory runs out, control jumps back to `with_memory`, so
 * kernels need not check each append. */
#pragma once

#include "common.h"

/* All zeros is an empty buffer. Its owner frees `data`, unless that is borrowed. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
    bool borrowed; /* `data` is the caller's. To grow, it is copied to new memory. */
} Buffer;

/* Calls `work(state)`, and returns false if memory ran out. Buffers may grow only inside it. */
bool with_memory(void (*work)(void *), void *state);

void buffer_grow(Buffer *buffer, size_t more);

/* An empty buffer that writes into the caller's memory. A capacity counts one byte more than can
 * be written, so that a reservation of zero bytes still has an address. */
INLINE Buffer buffer_over(void *memory, size_t size) { return (Buffer){memory, 0, size + 1, true}; }

/* Makes space for `more` bytes past the end, and returns their address. The size is unchanged. */
INLINE void *buffer_reserve(Buffer *buffer, size_t more) {
    if (UNLIKELY(more >= buffer->capacity - buffer->size)) buffer_grow(buffer, more);
    return buffer->data + buffer->size;
}

INLINE void *buffer_extend(Buffer *buffer, size_t more) {
    void *added = buffer_reserve(buffer, more);
    buffer->size += more;
    return added;
}

INLINE void buffer_append(Buffer *buffer, const void *bytes, size_t size) {
    memcpy(buffer_extend(buffer, size), bytes, size);
}

#define PUSH(buffer, Type) ((Type *)buffer_extend(buffer, sizeof(Type)))
#define ITEMS(buffer, Type) ((Type *)(buffer)->data)
#define COUNT(buffer, Type) ((buffer)->size / sizeof(Type))
