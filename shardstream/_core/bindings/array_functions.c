/* Binds the functions that copy and inspect arrays: gather, collect, pad, flatten and
 * are_adjacent. */
#include "record_spans.h"

#include "kernels/span_copy.h"

static const char BAD_SPANS[] = "a span is out of bounds, or the spans do not fit the output";

static PyObject *py_gather(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW values = {0}, starts = {0}, stops = {0}, out = {0};
    Py_ssize_t width;
    if (!PyArg_ParseTuple(args, "y*nO&O&w*", &values, &width, words_in, &starts, words_in, &stops,
                          &out))
        return NULL;
    if (width < 0 || starts.len != stops.len) return value_error(BAD_SPANS);
    Spans spans = {values.buf, values.len, width, starts.buf, stops.buf, word_count(&starts)};
    bool done;
    WITHOUT_GIL(out.len, done = gather(spans, out.buf, out.len));
    return done ? Py_NewRef(Py_None) : value_error(BAD_SPANS);
}

static void copy_records(const Record *records, size_t count, uint8_t *out) {
    for (size_t i = 0; i < count; i++) {
        prefetch(records, i, count);
        size_t size = records[i].stop - records[i].start;
        memcpy(out, records[i].start, size);
        out += size;
    }
}

static PyObject *py_collect(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(record_spans_free))) RecordSpans spans = {0};
    VIEW which = {0}, starts = {0}, stops = {0}, out = {0};
    PyObject *buffers;
    if (!PyArg_ParseTuple(args, "O!O&O&O&w*", &PyTuple_Type, &buffers, words_in, &which, words_in,
                          &starts, words_in, &stops, &out) ||
        !parse_record_spans(&spans, buffers, &which, &starts, &stops))
        return NULL;
    if (spans.bytes != (size_t)out.len) return value_error(BAD_SPANS);
    WITHOUT_GIL(out.len, copy_records(spans.records, spans.count, out.buf));
    return Py_NewRef(Py_None);
}

static PyObject *py_pad(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW values = {0}, starts = {0}, stops = {0}, fill = {0}, out = {0};
    Py_ssize_t width, length;
    int left;
    if (!PyArg_ParseTuple(args, "y*nO&O&y*npw*", &values, &width, words_in, &starts, words_in,
                          &stops, &fill, &length, &left, &out))
        return NULL;
    if (fill.len != width) return value_error("the fill is not one row");
    if (length < 0 || starts.len != stops.len) return value_error(BAD_SPANS);
    Spans spans = {values.buf, values.len, width, starts.buf, stops.buf, word_count(&starts)};
    bool done;
    WITHOUT_GIL(out.len, done = pad(spans, (Padding){fill.buf, length, left}, out.buf, out.len));
    return done ? Py_NewRef(Py_None) : value_error(BAD_SPANS);
}

/* Stores an item of exactly `type`. No Python code runs here, so the lists cannot change. */
INLINE bool store_item(PyObject *item, PyTypeObject *type, char *values, size_t index) {
    if (Py_TYPE(item) != type) return false;
    int overflow = 0;
    if (type == &PyLong_Type)
        ((int64_t *)values)[index] = PyLong_AsLongLongAndOverflow(item, &overflow);
    else if (type == &PyFloat_Type)
        ((double *)values)[index] = PyFloat_AsDouble(item);
    else
        values[index] = item == Py_True;
    return !overflow;
}

/* Turns lists of numbers into one array and its offsets. The first loop measures the lists and
 * takes the type from the first item; the second copies, and gives up at any other type. */
static PyObject *py_flatten(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *rows;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &rows)) return NULL;
    Py_ssize_t count = PyList_Size(rows);
    OWNED *offsets = PyByteArray_FromStringAndSize(NULL, (count + 1) * sizeof(int64_t));
    if (!offsets) return NULL;
    int64_t *bounds = (int64_t *)PyByteArray_AsString(offsets);

    bounds[0] = 0;
    PyTypeObject *type = &PyLong_Type;
    bool some_empty = false;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *row = PyList_GetItem(rows, i);
        if (!PyList_CheckExact(row)) Py_RETURN_NONE;
        if (!bounds[i] && Py_SIZE(row)) type = Py_TYPE(PyList_GetItem(row, 0));
        some_empty |= !Py_SIZE(row);
        bounds[i + 1] = bounds[i] + Py_SIZE(row);
    }
    bool bools = type == &PyBool_Type, floats = type == &PyFloat_Type;
    if (type != &PyLong_Type && (some_empty || !(bools || floats))) Py_RETURN_NONE;

    OWNED *values = PyByteArray_FromStringAndSize(NULL, bounds[count] * (bools ? 1 : 8));
    if (!values) return NULL;
    char *out = PyByteArray_AsString(values);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *row = PyList_GetItem(rows, i);
        for (int64_t first = bounds[i], length = bounds[i + 1] - first, k = 0; k < length; k++)
            if (!store_item(PyList_GetItem(row, k), type, out, first + k)) Py_RETURN_NONE;
    }
    return Py_BuildValue("sOO", bools ? "bool" : floats ? "float64" : "int64", values, offsets);
}

static PyObject *py_are_adjacent(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *arrays;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &arrays)) return NULL;
    const char *end = NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays); i++) {
        VIEW view = {0};
        if (PyObject_GetBuffer(PyTuple_GetItem(arrays, i), &view, PyBUF_STRIDES) < 0) return NULL;
        if (!PyBuffer_IsContiguous(&view, 'C') || (i && view.buf != end)) Py_RETURN_FALSE;
        end = (const char *)view.buf + view.len;
    }
    Py_RETURN_TRUE;
}

PyMethodDef array_methods[] = {
    {"gather", py_gather, METH_VARARGS, NULL},
    {"collect", py_collect, METH_VARARGS, NULL},
    {"pad", py_pad, METH_VARARGS, NULL},
    {"flatten", py_flatten, METH_VARARGS, NULL},
    {"are_adjacent", py_are_adjacent, METH_VARARGS, NULL},
    {0},
};
