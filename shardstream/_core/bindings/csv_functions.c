/* Binds csv_scan and csv_decode. */
#include "record_spans.h"

#include "kernels/csv_parser.h"

enum { MOST_COLUMNS = 1 << 20 };

/* An "O&" converter that fills a Csv from its settings. The texts that mean null are not copied:
 * the call's arguments keep them alive. */
static int parse_csv_settings(PyObject *settings, void *out) {
    Csv *csv = out;
    int quoted, spaced, escape_unquoted, lenient;
    PyObject *nulls;
    if (!PyArg_Parse(settings, "(bbppppnnO!)", &csv->delimiter, &csv->escape, &quoted, &spaced,
                     &escape_unquoted, &lenient, &csv->columns, &csv->width, &PyTuple_Type, &nulls))
        return 0;
    if (csv->columns > MOST_COLUMNS) return value_error("too many columns") != NULL;
    csv->quoted = quoted;
    csv->spaced = spaced;
    csv->escape_unquoted = escape_unquoted;
    csv->lenient = lenient;
    csv->null_count = PyTuple_Size(nulls);
    if (!(csv->nulls = PyMem_New(Cell, csv->null_count))) return PyErr_NoMemory() != NULL;
    for (size_t i = 0; i < csv->null_count; i++) {
        char *text;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(nulls, i), &text, &size) < 0) return 0;
        csv->nulls[i] = (Cell){.start = (uint8_t *)text, .stop = (uint8_t *)text + size};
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
} ScanCall;

static void scan_call_run(void *state) {
    ScanCall *self = state;
    self->consumed = csv_scan(&self->csv, &self->scan) - self->scan.data;
}

static void scan_call_free(ScanCall *self) {
    csv_free(&self->csv);
    free(self->scan.starts.data);
    free(self->scan.tallies.data);
    free(self->scan.bad.data);
}

/* Scans part of a CSV file without the GIL, and hands the kernel's buffers to Python. */
static PyObject *py_csv_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(scan_call_free))) ScanCall call = {0};
    CsvScan *scan = &call.scan;
    VIEW data = {0};
    int final;
    if (!PyArg_ParseTuple(args, "O&y*pn", parse_csv_settings, &call.csv, &data, &final,
                          &scan->max_record_bytes))
        return NULL;
    scan->data = data.buf;
    scan->end = scan->data + data.len;
    scan->final = final;
    bool done;
    WITHOUT_GIL(data.len, done = with_memory(scan_call_run, &call));
    if (!done) return PyErr_NoMemory();
    return Py_BuildValue("NnNN", memory_from(&scan->starts), call.consumed,
                         memory_from(&scan->tallies), memory_from(&scan->bad));
}

typedef struct {
    Csv csv;
    RecordSpans spans;
    CsvColumn *columns;
    size_t wanted;
    bool fits;
} DecodeCall;

static void decode_call_run(void *state) {
    DecodeCall *self = state;
    self->fits =
        csv_decode(&self->csv, self->spans.records, self->spans.count, self->columns, self->wanted);
}

static void decode_call_free(DecodeCall *self) {
    csv_free(&self->csv);
    record_spans_free(&self->spans);
    for (size_t i = 0; i < self->wanted; i++) {
        free(self->columns[i].words.data);
        free(self->columns[i].text.data);
        free(self->columns[i].nulls.data);
    }
    PyMem_Free(self->columns);
}

static bool parse_columns(DecodeCall *self, const Py_buffer *wanted) {
    const uint64_t *pair = wanted->buf;
    size_t count = word_count(wanted) / 2;
    if (!(self->columns = PyMem_Calloc(count, sizeof(CsvColumn)))) return PyErr_NoMemory();
    for (; self->wanted < count; pair += 2) {
        if (pair[0] >= self->csv.columns || pair[1] > AS_BOOL)
            return value_error("no such column");
        self->columns[self->wanted++] = (CsvColumn){.index = pair[0], .type = pair[1]};
    }
    return true;
}

/* Decodes the wanted columns of the given rows without the GIL. */
static PyObject *py_csv_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(decode_call_free))) DecodeCall call = {0};
    VIEW which = {0}, starts = {0}, stops = {0}, wanted = {0};
    PyObject *buffers;
    if (!PyArg_ParseTuple(args, "O&O!O&O&O&O&", parse_csv_settings, &call.csv, &PyTuple_Type,
                          &buffers, words_in, &which, words_in, &starts, words_in, &stops, words_in,
                          &wanted) ||
        !parse_record_spans(&call.spans, buffers, &which, &starts, &stops) ||
        !parse_columns(&call, &wanted))
        return NULL;
    bool done;
    WITHOUT_GIL(call.spans.bytes, done = with_memory(decode_call_run, &call));
    if (!done) return PyErr_NoMemory();
    if (!call.fits) return value_error("its cells are not those that were surveyed");

    OWNED *columns = PyList_New(call.wanted);
    for (size_t i = 0; columns && i < call.wanted; i++) {
        CsvColumn *column = call.columns + i;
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
