/* The Memory type, which hands a kernel's Buffer to Python without a copy and frees it later. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    Buffer buffer;
} Memory;

PyObject *memory_type;

PyObject *memory_from(Buffer *buffer) {
    Memory *self = (Memory *)PyType_GenericAlloc((PyTypeObject *)memory_type, 0);
    if (!self) return NULL;
    self->buffer = *buffer;
    *buffer = (Buffer){0};
    return (PyObject *)self;
}

static void memory_dealloc(Memory *self) {
    OWNED *type = (PyObject *)Py_TYPE((PyObject *)self);
    free(self->buffer.data);
    PyObject_Free(self);
}

static int memory_buffer(Memory *self, Py_buffer *view, int flags) {
    void *data = self->buffer.data ? (void *)self->buffer.data : self;
    return PyBuffer_FillInfo(view, (PyObject *)self, data, self->buffer.size, 0, flags);
}

static PyType_Slot slots[] = {
    {Py_tp_dealloc, memory_dealloc}, {Py_bf_getbuffer, memory_buffer}, {0}};

PyType_Spec memory_spec = {
    .name = "shardstream._core.native.Memory",
    .basicsize = sizeof(Memory),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
