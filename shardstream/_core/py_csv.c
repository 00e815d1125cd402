#include "py_places.h"

#include "csv.h"

enum { MOST_COLUMNS = 1 << 20 };

/* An "O&" converter. The nulls stay in their tuple, which the caller's arguments hold. */
static int take_csv(PyObject *settings, void *out) {
    Csv *csv = out;
    int quoted, spaced;
    PyObject *nulls;
    if (!PyArg_Parse(settings, "(bppnnO!)", &csv->delimiter, &quoted, &spaced, &csv->columns,
                     &csv->width, &PyTuple_Type, &nulls))
        return 0;
    if (csv->columns > MOST_COLUMNS) return value_error("too many columns") != NULL;
    csv->quoted = quoted;
    csv->spaced = spaced;
    csv->null_count = PyTuple_Size(nulls);
    if (!(csv->nulls = PyMem_New(Cell, csv->null_count))) return PyErr_NoMemory() != NULL;
    for (size_t i = 0; i < csv->null_count; i++) {
        char *text;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(nulls, i), &text, &size) < 0) return 0;
        csv->nulls[i] = (Cell){(uint8_t *)text, (uint8_t *)text + size, false};
    }
    return 1;
}

static void csv_free(Csv *csv) {
    PyMem_Free(csv->nulls);
    free(csv->cells.data);
}

typedef struct {
    Csv csv;
    CsvScan scan;
    size_t consumed;
} Scanning;

static void scanning_run(void *state) {
    Scanning *self = state;
    self->consumed = csv_scan(&self->csv, &self->scan) - self->scan.data;
}

static void scanning_free(Scanning *self) {
    csv_free(&self->csv);
    free(self->scan.starts.data);
    free(self->scan.tallies.data);
    free(self->scan.bad.data);
}

static PyObject *py_csv_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(scanning_free))) Scanning scanning = {0};
    CsvScan *scan = &scanning.scan;
    VIEW data = {0};
    int final;
    if (!PyArg_ParseTuple(args, "O&y*pn", take_csv, &scanning.csv, &data, &final,
                          &scan->max_record_bytes))
        return NULL;
    scan->data = data.buf;
    scan->end = scan->data + data.len;
    scan->final = final;
    bool done;
    WITHOUT_GIL(data.len, done = with_memory(scanning_run, &scanning));
    if (!done) return PyErr_NoMemory();
    return Py_BuildValue("NnNN", memory_from(&scan->starts), scanning.consumed,
                         memory_from(&scan->tallies), memory_from(&scan->bad));
}

typedef struct {
    Csv csv;
    Places places;
    CsvColumn *columns;
    size_t wanted;
    bool fits;
} Decoding;

static void decoding_run(void *state) {
    Decoding *self = state;
    self->fits = csv_decode(&self->csv, self->places.records, self->places.count, self->columns,
                            self->wanted);
}

static void decoding_free(Decoding *self) {
    csv_free(&self->csv);
    places_free(&self->places);
    for (size_t i = 0; i < self->wanted; i++) {
        free(self->columns[i].words.data);
        free(self->columns[i].text.data);
        free(self->columns[i].nulls.data);
    }
    PyMem_Free(self->columns);
}

static bool take_columns(Decoding *self, const Py_buffer *wanted) {
    const uint64_t *pair = wanted->buf;
    size_t count = word_count(wanted) / 2;
    if (!(self->columns = PyMem_Calloc(count, sizeof(CsvColumn)))) return PyErr_NoMemory();
    for (; self->wanted < count; pair += 2) {
        if (pair[0] >= self->csv.columns || pair[1] > AS_FLOAT)
            return value_error("no such column");
        self->columns[self->wanted++] = (CsvColumn){.index = pair[0], .type = pair[1]};
    }
    return true;
}

static PyObject *py_csv_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(decoding_free))) Decoding decoding = {0};
    VIEW which = {0}, starts = {0}, stops = {0}, wanted = {0};
    PyObject *buffers;
    if (!PyArg_ParseTuple(args, "O&O!O&O&O&O&", take_csv, &decoding.csv, &PyTuple_Type, &buffers,
                          words_in, &which, words_in, &starts, words_in, &stops, words_in,
                          &wanted) ||
        !take_places(&decoding.places, buffers, &which, &starts, &stops) ||
        !take_columns(&decoding, &wanted))
        return NULL;
    bool done;
    WITHOUT_GIL(decoding.places.bytes, done = with_memory(decoding_run, &decoding));
    if (!done) return PyErr_NoMemory();
    if (!decoding.fits) return value_error("its cells are not those that were surveyed");

    OWNED *columns = PyList_New(decoding.wanted);
    for (size_t i = 0; columns && i < decoding.wanted; i++) {
        CsvColumn *column = decoding.columns + i;
        PyObject *parts = Py_BuildValue("NNN", memory_from(&column->words),
                                        memory_from(&column->text), memory_from(&column->nulls));
        if (!parts) return NULL;
        PyList_SetItem(columns, i, parts);
    }
    return Py_XNewRef(columns);
}

PyMethodDef csv_methods[] = {
    {"csv_scan", py_csv_scan, METH_VARARGS, NULL},
    {"csv_decode", py_csv_decode, METH_VARARGS, NULL},
    {0},
};
