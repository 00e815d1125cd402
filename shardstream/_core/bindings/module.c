/* Defines the module `shardstream._core.native` from the other bindings' method tables. */
#include "binding.h"

#include "kernels/crc32c.h"
#include "kernels/field_survey.h"
#include "kernels/utf8_decode.h"

/* Gets the buffer of a contiguous, aligned array of 64-bit integers, or raises TypeError. */
static int words(PyObject *array, Py_buffer *view, int flags) {
    if (!array) { /* A later argument was refused. */
        PyBuffer_Release(view);
        return 1;
    }
    if (PyObject_GetBuffer(array, view, flags | PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) < 0) return 0;
    const char *type = view->format + strspn(view->format, "@=<");
    bool aligned = !view->len || (uintptr_t)view->buf % sizeof(int64_t) == 0;
    if (view->itemsize == sizeof(int64_t) && strchr("lqLQ", *type) && aligned)
        return Py_CLEANUP_SUPPORTED;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_TypeError, "expected an aligned array of 64-bit integers");
    return 0;
}

int words_in(PyObject *array, void *view) { return words(array, view, 0); }
int words_out(PyObject *array, void *view) { return words(array, view, PyBUF_WRITABLE); }

static PyObject *py_use_vectors(PyObject *Py_UNUSED(module), PyObject *wanted) {
    choose_kernels(wanted == Py_True);
    Py_RETURN_NONE;
}

static PyObject *py_crc32c(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"data", "crc", NULL};
    VIEW data = {0};
    unsigned int crc = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "y*|I", names, &data, &crc)) return NULL;
    WITHOUT_GIL(data.len, crc = crc32c(crc, data.buf, data.len));
    return PyLong_FromUnsignedLong(crc);
}

static PyMethodDef module_methods[] = {
    {"use_vectors", py_use_vectors, METH_O, NULL},
    {"crc32c", (PyCFunction)(void (*)(void))py_crc32c, METH_VARARGS | METH_KEYWORDS, NULL},
    {0},
};

extern PyMethodDef array_methods[], csv_methods[], ownership_methods[], position_methods[],
    record_methods[], string_methods[], arrow_methods[], deflate_methods[], parquet_methods[],
    file_methods[];
extern PyType_Spec mapping_spec, memory_spec;
extern PyObject *memory_type;

/* Prepares the kernels, and adds the functions, types and constants to the module. */
static int fill_module(PyObject *module) {
    choose_kernels(true);
    crc32c_prepare();
    widen_prepare();
    PyMethodDef *tables[] = {array_methods,    csv_methods,    ownership_methods,
                             position_methods, record_methods, string_methods,
                             arrow_methods,    deflate_methods, parquet_methods,
                             file_methods};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0) return -1;
    if (!(memory_type = PyType_FromSpec(&memory_spec))) return -1;
    if (PyModule_AddIntMacro(module, MOST_FIELDS) < 0 ||
        PyModule_AddIntMacro(module, MOST_PATHS) < 0)
        return -1;
    OWNED *mapping = PyType_FromSpec(&mapping_spec);
    return PyModule_AddObjectRef(module, "Mapping", mapping);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardstream._core.native",
    .m_methods = module_methods,
    .m_slots = (PyModuleDef_Slot[]){{Py_mod_exec, fill_module}, {0}},
};

PyMODINIT_FUNC PyInit_native(void) { return PyModuleDef_Init(&definition); }
