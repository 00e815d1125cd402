/* Record spans: the records that Python asks to have decoded, as pointers checked against their
 * buffers. */
#pragma once

#include "binding.h"

#include "kernels/dialect.h"

typedef struct {
    Py_buffer *buffers;
    size_t buffer_count, count, bytes;
    Record *records;
} RecordSpans;

/* Record i is `buffers[which[i]][starts[i]:stops[i]]`, where `buffers` is a tuple. Whether or
 * not this succeeds, `self` must be freed. */
bool parse_record_spans(RecordSpans *self, PyObject *buffers, const Py_buffer *which,
                        const Py_buffer *starts, const Py_buffer *stops);
void record_spans_free(RecordSpans *self);
