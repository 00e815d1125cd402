/* Binds parquet_lookup and parquet_spans, and thrift_struct, which reads Parquet's metadata. */
#include "binding.h"

#include "kernels/parquet_encodings.h"

static PyObject *damaged(void) { return value_error("a Parquet page or footer is damaged"); }

static PyObject *py_parquet_lookup(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW codes = {0}, values = {0}, out = {0};
    unsigned char bits, width;
    if (!PyArg_ParseTuple(args, "y*by*bw*", &codes, &bits, &values, &width, &out)) return NULL;
    if (!width || out.len % width) return value_error("the output does not hold whole values");
    Dictionary dictionary = {values.buf, values.len / width, width};
    bool done;
    WITHOUT_GIL(out.len, done = parquet_lookup(codes.buf, codes.len, bits, dictionary, out.buf,
                                               out.len / width));
    return done ? Py_NewRef(Py_None) : damaged();
}

static PyObject *py_parquet_spans(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW page = {0}, starts = {0}, stops = {0};
    if (!PyArg_ParseTuple(args, "y*O&O&", &page, words_out, &starts, words_out, &stops))
        return NULL;
    bool done = starts.len == stops.len &&
                parquet_spans(page.buf, page.len, starts.buf, stops.buf, word_count(&starts));
    return done ? Py_NewRef(Py_None) : damaged();
}

/* The types of Thrift's compact protocol. Parquet uses no maps. */
enum { YES = 1, NO, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, STRUCT = 12 };
enum { MAX_NESTING = 32 };

typedef struct {
    const uint8_t *start, *at, *end;
    int kept; /* How many levels of structs and lists become objects. */
} Thrift;

static PyObject *thrift_value(Thrift *in, int type, int level);

static int64_t signed_from(uint64_t zigzag) { return (zigzag >> 1) ^ -(zigzag & 1); }

/* Adds a struct's fields to a dict or, if that is NULL, passes over them. */
static bool read_fields(Thrift *in, int level, PyObject *fields) {
    for (uint64_t number = 0; in->at < in->end;) {
        int step = *in->at >> 4, type = *in->at++ & 15;
        if (!type) return true;
        if (!step && !take_varint(&in->at, in->end, &number)) break;
        number = step ? number + step : (uint64_t)signed_from(number);
        OWNED *value = type <= NO ? PyBool_FromLong(type == YES) : thrift_value(in, type, level);
        if (!value) return false;
        if (!fields) continue;
        OWNED *key = PyLong_FromLongLong(number);
        if (!key || PyDict_SetItem(fields, key, value)) return false;
    }
    return damaged(), false;
}

/* Adds a list's items to a Python list or, if that is NULL, passes over them. */
static bool read_items(Thrift *in, int level, PyObject *items) {
    if (in->at == in->end) return damaged(), false;
    uint64_t count = *in->at >> 4;
    int type = *in->at++ & 15;
    if (count == 15 && !take_varint(&in->at, in->end, &count)) return damaged(), false;
    for (; count; count--) { /* Each takes a byte at least, so a false count ends soon. */
        OWNED *item = thrift_value(in, type == YES || type == NO ? BYTE : type, level);
        if (!item || (items && PyList_Append(items, item))) return false;
    }
    return true;
}

/* Reads one value, which lies within `level` structs and lists. */
static PyObject *thrift_value(Thrift *in, int type, int level) {
    Py_ssize_t offset = in->at - in->start;
    uint64_t number = type == BYTE ? 1 : 8;
    if (type == STRUCT || type == LIST || type == SET) {
        if (level == MAX_NESTING) return damaged();
        OWNED *made = NULL;
        if (level < in->kept && !(made = type == STRUCT ? PyDict_New() : PyList_New(0)))
            return NULL;
        if (!(type == STRUCT ? read_fields : read_items)(in, level + 1, made)) return NULL;
        if (made) return Py_NewRef(made);
        return level == in->kept ? PyLong_FromSsize_t(offset) : Py_NewRef(Py_None);
    }
    if (type < BYTE || type > BINARY) return damaged();
    if (type != BYTE && type != DOUBLE && !take_varint(&in->at, in->end, &number)) return damaged();
    if (type >= I16 && type <= I64)
        return level <= in->kept ? PyLong_FromLongLong(signed_from(number)) : Py_NewRef(Py_None);
    if (number > (size_t)(in->end - in->at)) return damaged();
    in->at += number;
    Py_RETURN_NONE;
}

static PyObject *py_thrift_struct(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW data = {0};
    Py_ssize_t start;
    int levels;
    if (!PyArg_ParseTuple(args, "y*ni", &data, &start, &levels)) return NULL;
    if (start < 0 || start > data.len) return damaged();
    const uint8_t *bytes = data.buf;
    Thrift in = {bytes, bytes + start, bytes + data.len, levels};
    OWNED *fields = thrift_value(&in, STRUCT, 0);
    return fields ? Py_BuildValue("On", fields, in.at - bytes) : NULL;
}

PyMethodDef parquet_methods[] = {
    {"parquet_lookup", py_parquet_lookup, METH_VARARGS, NULL},
    {"parquet_spans", py_parquet_spans, METH_VARARGS, NULL},
    {"thrift_struct", py_thrift_struct, METH_VARARGS, NULL},
    {0},
};
