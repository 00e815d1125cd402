/* Binds the functions that read Arrow buffers, and those that move columns of numbers. */
#include "binding.h"

#include "kernels/arrow_buffers.h"
#include "kernels/number_columns.h"

typedef struct {
    Py_buffer batches, starts, stops;
    ArrowSpans spans;
} HeldSpans;

static void release_spans(HeldSpans *held) {
    PyBuffer_Release(&held->batches);
    PyBuffer_Release(&held->starts);
    PyBuffer_Release(&held->stops);
}

#define HELD __attribute__((cleanup(release_spans))) HeldSpans

/* An "O&" converter that fills a HELD from the tuple `(batches, buffer, starts, stops)`. */
static int spans_in(PyObject *tuple, void *out) {
    HeldSpans *held = out;
    Py_ssize_t buffer;
    if (!PyArg_ParseTuple(tuple, "O&nO&O&", words_in, &held->batches, &buffer, words_out,
                          &held->starts, words_out, &held->stops))
        return 0;
    if (buffer < 0 || held->batches.len != held->starts.len || held->starts.len != held->stops.len)
        return value_error("the spans do not match their rows"), 0;
    held->spans = (ArrowSpans){held->batches.buf, buffer, held->starts.buf, held->stops.buf,
                               word_count(&held->starts)};
    return 1;
}

static PyObject *outcome(bool done) {
    return done ? Py_NewRef(Py_None) : value_error("a row lies outside its column's buffers");
}

static PyObject *py_arrow_states(PyObject *Py_UNUSED(module), PyObject *args) {
    HELD held = {0};
    VIEW out = {0};
    if (!PyArg_ParseTuple(args, "O&w*", spans_in, &held, &out)) return NULL;
    return outcome((size_t)out.len == held.spans.count && arrow_states(held.spans, out.buf));
}

static PyObject *py_arrow_descend(PyObject *Py_UNUSED(module), PyObject *args) {
    HELD held = {0};
    VIEW out = {0};
    if (!PyArg_ParseTuple(args, "O&O&", spans_in, &held, words_out, &out)) return NULL;
    return outcome(arrow_descend(held.spans, out.buf, word_count(&out)));
}

static PyObject *py_arrow_values(PyObject *Py_UNUSED(module), PyObject *args) {
    HELD held = {0};
    VIEW out = {0};
    unsigned char width;
    int scalars;
    if (!PyArg_ParseTuple(args, "O&bpw*", spans_in, &held, &width, &scalars, &out)) return NULL;
    bool done;
    WITHOUT_GIL(out.len, done = arrow_values(held.spans, width, scalars, out.buf, out.len));
    return outcome(done);
}

static PyObject *py_arrow_padded(PyObject *Py_UNUSED(module), PyObject *args) {
    HELD held = {0};
    VIEW filler = {0}, out = {0};
    unsigned char width;
    int left;
    if (!PyArg_ParseTuple(args, "O&by*pw*", spans_in, &held, &width, &filler, &left, &out))
        return NULL;
    bool done = width && (size_t)out.len == filler.len * held.spans.count;
    WITHOUT_GIL(out.len, done = done && arrow_padded(held.spans, width, filler.buf, filler.len,
                                                     left, out.buf));
    return outcome(done);
}

/* The start of the struct by which Arrow's C data interface shares an array. */
typedef struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children;
} ArrowArray;

static PyObject *py_arrow_addresses(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    VIEW indices = {0}, out = {0};
    if (!PyArg_ParseTuple(args, "OO&O&", &capsule, words_in, &indices, words_out, &out))
        return NULL;
    const ArrowArray *batch = PyCapsule_GetPointer(capsule, "arrow_array");
    if (!batch) return NULL;
    if (indices.len != out.len) return outcome(false);
    for (size_t i = 0; i < word_count(&out); i++) {
        int64_t index = ((const int64_t *)indices.buf)[i];
        if (index < 0 || index >= batch->n_children) return outcome(false);
        const ArrowArray *column = batch->children[index];
        if (column->n_buffers != 2 || column->offset || column->null_count) return outcome(false);
        ((uint64_t *)out.buf)[i] = (uintptr_t)column->buffers[1];
    }
    Py_RETURN_NONE;
}

typedef struct {
    Py_buffer *views;
    NumberColumn *columns;
    size_t count, row_size;
} HeldColumns;

static void release_columns(HeldColumns *held) {
    for (size_t c = 0; c < held->count; c++) PyBuffer_Release(&held->views[c]);
    PyMem_Free(held->views);
    PyMem_Free(held->columns);
}

#define HELD_COLUMNS __attribute__((cleanup(release_columns))) HeldColumns

/* Fills a HELD_COLUMNS from a tuple of arrays, each of which must have `rows` numbers. */
static bool hold_columns(PyObject *arrays, size_t rows, int flags, HeldColumns *held) {
    size_t count = PyTuple_Size(arrays);
    held->views = PyMem_Calloc(count, sizeof(Py_buffer));
    held->columns = PyMem_Calloc(count, sizeof(NumberColumn));
    if (!held->views || !held->columns) return PyErr_NoMemory(), false;
    for (size_t c = 0; c < count; c++) {
        Py_buffer *view = &held->views[c];
        if (PyObject_GetBuffer(PyTuple_GetItem(arrays, c), view, flags)) return false;
        held->count++;
        size_t width = view->itemsize;
        if (!width || width > 8 || width & (width - 1) || view->len / width != rows)
            return value_error("a column does not have one number for each row"), false;
        held->columns[c] = (NumberColumn){view->buf, width};
        held->row_size += width;
    }
    return true;
}

static PyObject *py_interleave_numbers(PyObject *Py_UNUSED(module), PyObject *args) {
    HELD_COLUMNS held = {0};
    VIEW out = {0};
    PyObject *arrays;
    Py_ssize_t rows;
    if (!PyArg_ParseTuple(args, "O!nw*", &PyTuple_Type, &arrays, &rows, &out)) return NULL;
    if (!hold_columns(arrays, rows, PyBUF_CONTIG_RO, &held)) return NULL;
    if ((size_t)out.len != rows * held.row_size) return outcome(false);
    NumberColumns from = {held.columns, held.count, rows};
    WITHOUT_GIL(out.len, interleave_numbers(from, out.buf));
    Py_RETURN_NONE;
}

static PyObject *py_gather_numbers(PyObject *Py_UNUSED(module), PyObject *args) {
    HELD_COLUMNS held = {0};
    VIEW batches = {0}, rows = {0};
    PyObject *arrays;
    if (!PyArg_ParseTuple(args, "O&O&O!", words_in, &batches, words_in, &rows, &PyTuple_Type,
                          &arrays))
        return NULL;
    if (batches.len != rows.len) return outcome(false);
    if (!hold_columns(arrays, word_count(&rows), PyBUF_CONTIG, &held)) return NULL;
    NumberColumns to = {held.columns, held.count, word_count(&rows)};
    WITHOUT_GIL(to.rows * held.row_size, gather_numbers(batches.buf, rows.buf, to));
    Py_RETURN_NONE;
}

PyMethodDef arrow_methods[] = {
    {"arrow_addresses", py_arrow_addresses, METH_VARARGS, NULL},
    {"arrow_padded", py_arrow_padded, METH_VARARGS, NULL},
    {"interleave_numbers", py_interleave_numbers, METH_VARARGS, NULL},
    {"gather_numbers", py_gather_numbers, METH_VARARGS, NULL},
    {"arrow_states", py_arrow_states, METH_VARARGS, NULL},
    {"arrow_descend", py_arrow_descend, METH_VARARGS, NULL},
    {"arrow_values", py_arrow_values, METH_VARARGS, NULL},
    {0},
};
