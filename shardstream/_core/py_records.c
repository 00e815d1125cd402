#include "py.h"

#include "py_places.h"
#include "tfrecord.h"

/* Each is defined as NAME_dialect. */
#define DIALECTS(each)                                                                             \
    each(lines) each(filled_lines) each(json_lines) each(json_array) each(examples) each(payloads) \
        each(msgpack)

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
} Scanning;

static void scanning_run(void *state) {
    Scanning *self = state;
    survey_clear(&self->scan.survey);
    self->consumed = self->dialect->scan(&self->scan) - self->scan.data;
}

static void scanning_free(Scanning *self) {
    tape_free(&self->scan.tape);
    paths_free(&self->scan.survey.paths);
    free(self->scan.survey.seen.data);
    free(self->scan.starts.data);
    free(self->scan.bad.data);
}

static PyObject *row_of(const Survey *survey, size_t node) {
    const Path *path = ITEMS(&survey->paths.nodes, Path) + node;
    const Seen *seen = ITEMS(&survey->seen, Seen) + node;
    OWNED *kinds = PyList_New(0), *histogram = PyList_New(0);
    for (int kind = 0; kind <= INEXACT; kind++)
        if (seen->kinds >> kind & 1 && !append(kinds, PyUnicode_FromString(kind_names[kind])))
            return NULL;
    bool measured = seen->shortest <= seen->longest;
    for (int bits = 0; measured && bits <= bit_length(seen->longest); bits++)
        if (!append(histogram, PyLong_FromUnsignedLongLong(seen->histogram[bits]))) return NULL;
    const uint8_t *name = path->named ? survey->paths.names.data + path->name : NULL;
    return Py_BuildValue("Iz#OKKKKO", path->parent, name, path->size, kinds, seen->count,
                         measured ? seen->shortest : 0, seen->longest, seen->total, histogram);
}

static PyObject *py_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(scanning_free))) Scanning scanning = {0};
    Scan *scan = &scanning.scan;
    VIEW data = {0};
    int final;
    if (!PyArg_ParseTuple(args, "O&y*pnn", dialect_named, &scanning.dialect, &data, &final,
                          &scan->max_record_bytes, &scan->tape.max_depth))
        return NULL;
    scan->data = data.buf;
    scan->end = scan->tape.readable = scan->data + data.len;
    scan->final = final;
    bool done;
    WITHOUT_GIL(data.len, done = with_memory(scanning_run, &scanning));
    if (!done) return PyErr_NoMemory();

    OWNED *rows = PyList_New(0), *bad = PyList_New(0);
    for (size_t node = 0; node < COUNT(&scan->survey.seen, Seen); node++)
        if (!append(rows, row_of(&scan->survey, node))) return NULL;
    for (size_t i = 0; i < COUNT(&scan->bad, Bad); i++) {
        Bad one = ITEMS(&scan->bad, Bad)[i];
        if (!append(bad, Py_BuildValue("nsL", one.offset, one.fault, one.within))) return NULL;
    }
    return Py_BuildValue("NnOOz", memory_from(&scan->starts), scanning.consumed, rows, bad,
                         scan->fatal);
}

typedef struct {
    const char *name;
    Py_ssize_t size;
    uint32_t parent;
    Py_buffer memory; /* Where its values are to go, if anywhere. */
} Entry;

typedef struct {
    const Dialect *dialect;
    Places places;
    Entry *entries; /* Of the plan: one for each column. */
    Columns columns;
    Tape tape;
    Fault fault;
} Decoding;

static void decoding_run(void *state) {
    Decoding *self = state;
    for (const Entry *entry = self->entries; entry < self->entries + self->columns.count; entry++)
        paths_add(&self->columns.paths, entry->parent, (const uint8_t *)entry->name, entry->size);
    self->fault = decode(self->dialect, self->places.records, self->places.count, &self->tape,
                         &self->columns);
}

static void decoding_free(Decoding *self) {
    places_free(&self->places);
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

static bool take_room(Column *column, PyObject *room) {
    int pad_left, cut_left;
    if (!PyArg_Parse(room, "(nKpp)", &column->room.length, &column->room.fill, &pad_left,
                     &cut_left))
        return false;
    column->room.pad_left = pad_left, column->room.cut_left = cut_left;
    bool numbers = column->kind == KIND_LIST && column->length == ANY_LENGTH &&
                   width_of(column[column->extent - 1].kind) && column->extent == 2;
    bool paddable = (numbers || column->kind == KIND_BYTES) && !column->nullable;
    return (paddable && column->room.length <= ALL_NUMBERS) || value_error("a bad plan");
}

static bool take_memory(Column *column, PyObject *memory, Py_buffer *view) {
    if (PyObject_GetBuffer(memory, view, PyBUF_WRITABLE) < 0) return false;
    column->values = buffer_over(view->buf, view->len);
    return true;
}

/* Takes the column at `index` and those below it. Returns how many they are, or 0 on an error. */
static size_t take_column(Decoding *self, PyObject *plan, size_t index, uint32_t parent,
                          int depth) {
    if (index >= self->columns.count || depth > DEEPEST_PATH)
        return (size_t)value_error("a bad plan");
    Column *column = self->columns.all + index;
    Entry *entry = self->entries + index;
    int nullable;
    Py_ssize_t children;
    PyObject *room, *memory;
    if (!PyArg_Parse(PyTuple_GetItem(plan, index), "(z#O&pLnOO)", &entry->name, &entry->size,
                     kind_named, &column->kind, &nullable, &column->length, &children, &room,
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
        size_t extent = take_column(self, plan, index + column->extent, index, depth + 1);
        if (!extent) return 0;
        column->extent += extent;
    }
    if (room != Py_None && !take_room(column, room)) return 0;
    if (memory != Py_None && !take_memory(column, memory, &entry->memory)) return 0;
    return column->extent;
}

static bool take_plan(Decoding *self, PyObject *plan) {
    size_t count = PyTuple_Size(plan);
    self->entries = PyMem_Calloc(count, sizeof(Entry));
    self->columns.all = PyMem_Calloc(count, sizeof(Column));
    if (!self->entries || !self->columns.all) return PyErr_NoMemory();
    self->columns.count = count;
    size_t taken = take_column(self, plan, ROOT, ROOT, 0);
    return taken && (taken == count || value_error("a bad plan"));
}

static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    __attribute__((cleanup(decoding_free))) Decoding decoding = {0};
    VIEW which = {0}, starts = {0}, stops = {0};
    PyObject *buffers, *plan;
    if (!PyArg_ParseTuple(args, "O&O!O&O&O&O!", dialect_named, &decoding.dialect, &PyTuple_Type,
                          &buffers, words_in, &which, words_in, &starts, words_in, &stops,
                          &PyTuple_Type, &plan) ||
        !take_places(&decoding.places, buffers, &which, &starts, &stops) ||
        !take_plan(&decoding, plan))
        return NULL;
    bool done;
    WITHOUT_GIL(decoding.places.bytes, done = with_memory(decoding_run, &decoding));
    if (!done) return PyErr_NoMemory();
    if (decoding.fault) return value_error(decoding.fault);

    OWNED *columns = PyList_New(0);
    for (size_t i = 0; i < decoding.columns.count; i++) {
        Column *column = decoding.columns.all + i;
        PyObject *values =
            column->values.borrowed
                ? PySequence_GetSlice(decoding.entries[i].memory.obj, 0, column->values.size)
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

PyMethodDef records_methods[] = {
    {"scan", py_scan, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"find_header", py_find_header, METH_VARARGS, NULL},
    {0},
};
