/* Binds scan and decode, which serve every dialect, and find_header and skip_json. */
#include "binding.h"

#include "record_spans.h"
#include "kernels/json_skip.h"
#include "kernels/tfrecord_framing.h"

/* Each is defined as NAME_dialect. */
#define DIALECTS(each)                                                                             \
    each(lines) each(filled_lines) each(json_lines) each(json_array) each(examples) each(payloads) \
        each(msgpack) each(json_values) each(json_items)

#define DECLARE(name) extern const Dialect name##_dialect;
DIALECTS(DECLARE)

static int dialect_named(PyObject *name, void *out) {
#define ADDRESS(name) &name##_dialect,
    static const Dialect *const dialects[] = {DIALECTS(ADDRESS) NULL};
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    for (const Dialect *const *dialect = dialects; text && *dialect; dialect++)
        if (!strcmp(text, (*dialect)->name)) return *(const Dialect **)out = *dialect, 1;
    if (text) value_error("no such dialect");
    return 0;
}

#define NAME(kind) #kind,
static const char *const kind_names[] = {KINDS(NAME)[INEXACT] = "INEXACT"};

static int kind_named(PyObject *name, void *out) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    for (Kind kind = KIND_NULL + 1; text && kind < KIND_COUNT; kind++)
        if (!strcmp(text, kind_names[kind])) return *(Kind *)out = kind, 1;
    if (text) value_error("no such kind of column");
    return 0;
}

/* Appends a new reference, which may be NULL after an error. */
static bool append(PyObject *list, PyObject *item) {
    OWNED *owned = item;
    return list && item && PyList_Append(list, item) == 0;
}

static void tape_free(Tape *tape) {
    free(tape->tokens.data);
    free(tape->values.data);
    paths_free(&tape->scratch);
}

typedef struct {
    const Dialect *dialect;
    Scan scan;
    size_t consumed;
} ScanCall;

static void scan_call_run(void *state) {
    ScanCall *self = state;
    survey_clear(&self->scan.survey);
    self->consumed = self->dialect->scan(&self->scan) - self->scan.data;
}

static void scan_call_free(ScanCall *self) {
    tape_free(&self->scan.tape);
    paths_free(&self->scan.survey.paths);
    free(self->scan.survey.stats.data);
    free(self->scan.starts.data);
    free(self->scan.bad.data);
}

/* One path's statistics as a tuple: `_PathStats` in native.pyi. */
static PyObject *stats_tuple(const Survey *survey, size_t node) {
    const Path *path = ITEMS(&survey->paths.nodes, Path) + node;
    const PathStats *stats = ITEMS(&survey->stats, PathStats) + node;
    OWNED *kinds = PyList_New(0), *histogram = PyList_New(0);
    for (int kind = 0; kind <= INEXACT; kind++)
        if (stats->kinds >> kind & 1 && !append(kinds, PyUnicode_FromString(kind_names[kind])))
            return NULL;
    bool measured = stats->shortest <= stats->longest;
    for (int bits = 0; measured && bits <= bit_length(stats->longest); bits++)
        if (!append(histogram, PyLong_FromUnsignedLongLong(stats->histogram[bits]))) return NULL;
    const uint8_t *name = path->named ? survey->paths.names.data + path->name : NULL;
    return Py_BuildValue("Iz#OKKKKO", path->parent, name, path->size, kinds, stats->count,
                         measured ? stats->shortest : 0, stats->longest, stats->total, histogram);
}

/* Scans part of a file without the GIL, and converts the survey and the bad records for Python. */
static PyObject *py_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(scan_call_free))) ScanCall call = {0};
    Scan *scan = &call.scan;
    VIEW data = {0};
    int final;
    if (!PyArg_ParseTuple(args, "O&y*pnn", dialect_named, &call.dialect, &data, &final,
                          &scan->max_record_bytes, &scan->tape.max_depth))
        return NULL;
    scan->data = data.buf;
    scan->end = scan->tape.readable = scan->data + data.len;
    scan->final = final;
    bool done;
    WITHOUT_GIL(data.len, done = with_memory(scan_call_run, &call));
    if (!done) return PyErr_NoMemory();

    OWNED *rows = PyList_New(0), *bad = PyList_New(0);
    for (size_t node = 0; node < COUNT(&scan->survey.stats, PathStats); node++)
        if (!append(rows, stats_tuple(&scan->survey, node))) return NULL;
    for (size_t i = 0; i < COUNT(&scan->bad, BadRecord); i++) {
        BadRecord one = ITEMS(&scan->bad, BadRecord)[i];
        if (!append(bad, Py_BuildValue("nsL", one.offset, one.fault, one.within))) return NULL;
    }
    PyObject *checksum =
        scan->has_checksum ? PyLong_FromUnsignedLong(scan->checksum) : Py_NewRef(Py_None);
    return Py_BuildValue("NnOOzN", memory_from(&scan->starts), call.consumed, rows, bad,
                         scan->fatal, checksum);
}

typedef struct {
    const char *name;
    Py_ssize_t size;
    uint32_t parent;
    Py_buffer memory; /* Where its values are to go, if anywhere. */
} PlanEntry;

typedef struct {
    const Dialect *dialect;
    RecordSpans spans;
    PlanEntry *entries; /* One for each column of the plan. */
    Columns columns;
    Tape tape;
    Fault fault;
} DecodeCall;

static void decode_call_run(void *state) {
    DecodeCall *self = state;
    for (const PlanEntry *entry = self->entries; entry < self->entries + self->columns.count;
         entry++)
        paths_add(&self->columns.paths, entry->parent, (const uint8_t *)entry->name, entry->size);
    self->fault =
        decode(self->dialect, self->spans.records, self->spans.count, &self->tape, &self->columns);
}

static void decode_call_free(DecodeCall *self) {
    record_spans_free(&self->spans);
    for (size_t i = 0; i < self->columns.count; i++) {
        if (!self->columns.all[i].values.borrowed) free(self->columns.all[i].values.data);
        PyBuffer_Release(&self->entries[i].memory);
        free(self->columns.all[i].offsets.data);
        free(self->columns.all[i].states.data);
    }
    free(self->columns.needs.data);
    PyMem_Free(self->entries);
    PyMem_Free(self->columns.all);
    paths_free(&self->columns.paths);
    tape_free(&self->tape);
}

/* Reads a column's pad target. Only bytes and flat lists of numbers can have one, and only if
 * they are never null. */
static bool parse_pad_target(Column *column, PyObject *pad_target) {
    int pad_left, cut_left;
    if (!PyArg_Parse(pad_target, "(nKpp)", &column->pad_target.length, &column->pad_target.fill,
                     &pad_left, &cut_left))
        return false;
    column->pad_target.pad_left = pad_left, column->pad_target.cut_left = cut_left;
    bool numbers = column->kind == KIND_LIST && column->length == ANY_LENGTH &&
                   width_of(column[column->extent - 1].kind) && column->extent == 2;
    bool paddable = (numbers || column->kind == KIND_BYTES) && !column->nullable;
    return (paddable && column->pad_target.length <= ALL_NUMBERS) || value_error("a bad plan");
}

static bool borrow_memory(Column *column, PyObject *memory, Py_buffer *view) {
    if (PyObject_GetBuffer(memory, view, PyBUF_WRITABLE) < 0) return false;
    column->values = buffer_over(view->buf, view->len);
    return true;
}

/* Reads and checks the plan's column at `index` and those below it. Returns how many they are,
 * or 0 on an error. */
static size_t parse_column(DecodeCall *self, PyObject *plan, size_t index, uint32_t parent,
                           int depth) {
    if (index >= self->columns.count || depth > DEEPEST_PATH)
        return (size_t)value_error("a bad plan");
    Column *column = self->columns.all + index;
    PlanEntry *entry = self->entries + index;
    int nullable;
    Py_ssize_t children;
    PyObject *pad_target, *memory;
    if (!PyArg_Parse(PyTuple_GetItem(plan, index), "(z#O&pLnOO)", &entry->name, &entry->size,
                     kind_named, &column->kind, &nullable, &column->length, &children, &pad_target,
                     &memory))
        return 0;
    bool in_map = index != ROOT && self->columns.all[parent].kind == KIND_MAP;
    bool in_list = index != ROOT && !in_map;
    if ((column->kind != KIND_MAP && children != (column->kind == KIND_LIST)) ||
        in_map != (entry->name != NULL) || column->length < ANY_LENGTH ||
        (in_list && (nullable || column->kind == KIND_OTHER || column->kind == KIND_MAP)))
        return (size_t)value_error("a bad plan");
    entry->parent = parent;
    column->nullable = nullable;
    for (column->extent = 1; children > 0; children--) {
        size_t extent = parse_column(self, plan, index + column->extent, index, depth + 1);
        if (!extent) return 0;
        column->extent += extent;
    }
    if (pad_target != Py_None && !parse_pad_target(column, pad_target)) return 0;
    if (memory != Py_None && !borrow_memory(column, memory, &entry->memory)) return 0;
    return column->extent;
}

static bool parse_plan(DecodeCall *self, PyObject *plan) {
    size_t count = PyTuple_Size(plan);
    self->entries = PyMem_Calloc(count, sizeof(PlanEntry));
    self->columns.all = PyMem_Calloc(count, sizeof(Column));
    if (!self->entries || !self->columns.all) return PyErr_NoMemory();
    self->columns.count = count;
    size_t taken = parse_column(self, plan, ROOT, ROOT, 0);
    return taken && (taken == count || value_error("a bad plan"));
}

/* Decodes records without the GIL, into the columns that the plan describes. Values that stayed
 * in the caller's memory come back as a slice of it. */
static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(decode_call_free))) DecodeCall call = {0};
    VIEW which = {0}, starts = {0}, stops = {0};
    PyObject *buffers, *plan;
    if (!PyArg_ParseTuple(args, "O&O!O&O&O&O!", dialect_named, &call.dialect, &PyTuple_Type,
                          &buffers, words_in, &which, words_in, &starts, words_in, &stops,
                          &PyTuple_Type, &plan) ||
        !parse_record_spans(&call.spans, buffers, &which, &starts, &stops) ||
        !parse_plan(&call, plan))
        return NULL;
    bool done;
    WITHOUT_GIL(call.spans.bytes, done = with_memory(decode_call_run, &call));
    if (!done) return PyErr_NoMemory();
    if (call.fault) return value_error(call.fault);

    OWNED *columns = PyList_New(0);
    for (size_t i = 0; i < call.columns.count; i++) {
        Column *column = call.columns.all + i;
        PyObject *values = column->values.borrowed ? PySequence_GetSlice(call.entries[i].memory.obj,
                                                                         0, column->values.size)
                                                   : memory_from(&column->values);
        if (!append(columns, Py_BuildValue("NNN", values, memory_from(&column->offsets),
                                           memory_from(&column->states))))
            return NULL;
    }
    return Py_NewRef(columns);
}

static PyObject *py_find_header(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW data = {0};
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    const uint8_t *start = data.buf, *found;
    WITHOUT_GIL(data.len, found = find_header(start, start + data.len));
    return found ? PyLong_FromSsize_t(found - start) : Py_NewRef(Py_None);
}

static PyObject *py_skip_json(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW data = {0};
    Py_ssize_t depth;
    int quoted;
    if (!PyArg_ParseTuple(args, "y*np", &data, &depth, &quoted)) return NULL;
    Nesting nesting = {depth, quoted};
    const uint8_t *start = data.buf, *stop;
    WITHOUT_GIL(data.len, stop = json_skip(start, start + data.len, &nesting));
    return Py_BuildValue("nnN", stop - start, nesting.depth, PyBool_FromLong(nesting.quoted));
}

PyMethodDef record_methods[] = {
    {"scan", py_scan, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"find_header", py_find_header, METH_VARARGS, NULL},
    {"skip_json", py_skip_json, METH_VARARGS, NULL},
    {0},
};
