/* Memory that grows. Running out of it abandons the work, so kernels need not check for that. */
#pragma once

#include "base.h"

/* All zeros is an empty buffer. Its owner frees `data`, unless that is borrowed. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
    bool borrowed; /* Then it moves to memory of its own, if it has to grow. */
} Buffer;

/* Buffers may grow only during `work`. Returns false if memory ran out. */
bool with_memory(void (*work)(void *), void *state);

void buffer_grow(Buffer *buffer, size_t more);

/* A capacity counts one byte more than can be written, so that even no bytes have an address. */
INLINE Buffer buffer_over(void *memory, size_t size) { return (Buffer){memory, 0, size + 1, true}; }

/* Where `more` bytes may be written, past the end. */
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
