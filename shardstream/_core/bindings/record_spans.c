/* Turns Python's buffers and offsets into record spans. */
#include "record_spans.h"

/* Holds every buffer until `self` is freed, so that the pointers stay valid without the GIL. */
bool parse_record_spans(RecordSpans *self, PyObject *buffers, const Py_buffer *which,
                        const Py_buffer *starts, const Py_buffer *stops) {
    size_t buffer_count = PyTuple_Size(buffers);
    self->count = word_count(which);
    if (starts->len != which->len || stops->len != which->len)
        return value_error("the arrays differ in length");
    self->buffers = PyMem_New(Py_buffer, buffer_count);
    self->records = PyMem_New(Record, self->count);
    if (!self->buffers || !self->records) return PyErr_NoMemory();
    for (size_t i = 0; i < buffer_count; i = ++self->buffer_count)
        if (PyObject_GetBuffer(PyTuple_GetItem(buffers, i), self->buffers + i, PyBUF_SIMPLE) < 0)
            return false;
    for (size_t i = 0; i < self->count; i++) {
        size_t index = ((int64_t *)which->buf)[i];
        size_t start = ((int64_t *)starts->buf)[i], stop = ((int64_t *)stops->buf)[i];
        if (index >= buffer_count || start > stop || stop > (size_t)self->buffers[index].len)
            return value_error("a record is out of bounds");
        const uint8_t *data = self->buffers[index].buf;
        self->records[i] = (Record){data + start, data + stop, data + self->buffers[index].len};
        self->bytes += stop - start;
    }
    return true;
}

void record_spans_free(RecordSpans *self) {
    for (size_t i = 0; i < self->buffer_count; i++) PyBuffer_Release(self->buffers + i);
    PyMem_Free(self->buffers);
    PyMem_Free(self->records);
}
