/* Helpers for every binding. Bindings check Python's arguments, call the kernels and build the
 * results, using only the stable ABI. native.pyi describes each function. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels/buffer.h"

/* Locals that are released when their function returns. */
#define VIEW __attribute__((cleanup(PyBuffer_Release))) Py_buffer
#define OWNED __attribute__((cleanup(drop))) PyObject

static inline void drop(PyObject **object) { Py_XDECREF(*object); }

/* Lets other threads run during `statement`, unless `bytes` of work take less time than to get the
 * lock back from one of them. */
#define WITHOUT_GIL(bytes, statement)                                         \
    do {                                                                      \
        PyThreadState *thread = (bytes) > 16384 ? PyEval_SaveThread() : NULL; \
        statement;                                                            \
        if (thread) PyEval_RestoreThread(thread);                             \
    } while (0)

/* "O&" converters that fill a VIEW from an input or output array of int64 or uint64. */
int words_in(PyObject *array, void *view);
int words_out(PyObject *array, void *view);

/* A writable Python buffer that takes over this one's memory, and leaves it empty. */
PyObject *memory_from(Buffer *buffer);

static inline size_t word_count(const Py_buffer *view) { return view->len / sizeof(int64_t); }

static inline PyObject *value_error(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}
