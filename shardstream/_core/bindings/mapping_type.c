/* The Mapping type: a memory map that holds no file descriptor. Python's mmap keeps one open for
 * each map, and a corpus has more files than a process may have descriptors. */
#include "binding.h"

#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    PyObject_HEAD
    char *pages;
    Py_ssize_t skipped; /* A map begins at a page, and the caller's bytes this much later. */
    Py_ssize_t length;
    int writable;
} Mapping;

/* Nothing of size 0 can be mapped. */
static size_t mapped_size(const Mapping *self) {
    return MAX((size_t)self->skipped + self->length, 1);
}

/* Maps `length` bytes from `offset`, which need not be at the start of a page. */
static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"fd", "offset", "length", "writable", NULL};
    int fd, writable;
    Py_ssize_t offset, length;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "innp", names, &fd, &offset, &length,
                                     &writable))
        return NULL;
    if (offset < 0 || length < 0) return value_error("the offset or the length is negative");
    OWNED *object = PyType_GenericAlloc(type, 0);
    if (!object) return NULL;
    Mapping *self = (Mapping *)object;
    self->skipped = offset % sysconf(_SC_PAGESIZE);
    self->length = length;
    self->writable = writable;
    int protection = PROT_READ | (writable ? PROT_WRITE : 0);
    void *pages = mmap(NULL, mapped_size(self), protection, MAP_SHARED, fd, offset - self->skipped);
    if (pages == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    self->pages = pages;
    return Py_NewRef(object);
}

static void mapping_dealloc(Mapping *self) {
    OWNED *type = (PyObject *)Py_TYPE((PyObject *)self);
    if (self->pages) munmap(self->pages, mapped_size(self));
    PyObject_Free(self);
}

static int mapping_buffer(Mapping *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->pages + self->skipped, self->length,
                             !self->writable, flags);
}

static Py_ssize_t mapping_length(Mapping *self) { return self->length; }

static PyObject *mapping_advise(PyObject *object, PyObject *args) {
    Mapping *self = (Mapping *)object;
    int advice, failed;
    Py_ssize_t start, length;
    if (!PyArg_ParseTuple(args, "inn", &advice, &start, &length)) return NULL;
    if (start < 0 || length < 0 || length > self->length - start)
        return value_error("the bytes are not all in the mapping");
    if (!length) Py_RETURN_NONE;
    size_t first = self->skipped + start, before = first % sysconf(_SC_PAGESIZE);
    WITHOUT_GIL(length, failed = madvise(self->pages + first - before, before + length, advice));
    return failed ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyMethodDef mapping_methods[] = {{"advise", mapping_advise, METH_VARARGS, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, mapping_new},         {Py_tp_dealloc, mapping_dealloc},
    {Py_tp_methods, mapping_methods}, {Py_bf_getbuffer, mapping_buffer},
    {Py_sq_length, mapping_length},   {0},
};

PyType_Spec mapping_spec = {
    .name = "shardstream._core.native.Mapping",
    .basicsize = sizeof(Mapping),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = slots,
};
