/* Growing a Buffer, and the jump that abandons a kernel when memory runs out. */
#include "buffer.h"

#include <setjmp.h>

static _Thread_local jmp_buf out_of_memory;

bool with_memory(void (*work)(void *), void *state) {
    if (_setjmp(out_of_memory)) return false;
    work(state);
    return true;
}

/* Capacities are powers of two, so that the allocator can reuse those of earlier calls. */
void buffer_grow(Buffer *buffer, size_t more) {
    enum { SMALLEST = 64, MOST_BITS = 48 };
    int bits = more >> MOST_BITS ? 64 : bit_length((buffer->size + more) | (SMALLEST - 1));
    uint8_t *own = buffer->borrowed ? NULL : buffer->data;
    uint8_t *data = bits <= MOST_BITS ? realloc(own, (size_t)1 << bits) : NULL;
    if (!data) _longjmp(out_of_memory, 1);
    if (buffer->borrowed) memcpy(data, buffer->data, buffer->size);
    *buffer = (Buffer){data, buffer->size, (size_t)1 << bits, false};
}
