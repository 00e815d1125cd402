/* The records that Python asks a decoder for, checked against their buffers. */
#pragma once

#include "py.h"

#include "records.h"

typedef struct {
    Py_buffer *buffers;
    size_t buffer_count, count, bytes;
    Record *records;
} Places;

/* `buffers` is a tuple. Whether or not this succeeds, `self` must be freed. */
bool take_places(Places *self, PyObject *buffers, const Py_buffer *which, const Py_buffer *starts,
                 const Py_buffer *stops);
void places_free(Places *self);
