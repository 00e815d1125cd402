/* Telling by reference counts whether anyone else can reach what a function returned. A count
 * that is too high only costs a copy. */
#include "py.h"

/* Whether nothing but `array` refers to its memory, or it views one of the function's inputs. */
static int has_own_memory(PyObject *array, PyObject *inputs) {
    OWNED *base = PyObject_GetAttrString(array, "base");
    if (!base) return -1;
    if (base == Py_None) return 1;
    if (Py_REFCNT(base) > 2) { /* The array's, and ours. */
        OWNED *id = PyLong_FromVoidPtr(base);
        return id ? PySet_Contains(inputs, id) : -1;
    }
    return Py_TYPE(base) == Py_TYPE(array) ? has_own_memory(base, inputs)
                                           : !PyMemoryView_Check(base);
}

static int is_private(PyObject *value, PyTypeObject *array_type, PyObject *inputs) {
    PyTypeObject *type = Py_TYPE(value);
    bool dict = type == &PyDict_Type, list = type == &PyList_Type;
    if (!dict && !list && type != array_type && !PyTuple_Check(value)) return 1;
    if (Py_REFCNT(value) > 1) return 0;
    if (type == array_type) return has_own_memory(value, inputs);
    if (Py_EnterRecursiveCall("")) return -1;
    int result = 1;
    PyObject *item;
    if (dict)
        for (Py_ssize_t at = 0; result == 1 && PyDict_Next(value, &at, NULL, &item);)
            result = is_private(item, array_type, inputs);
    else
        for (Py_ssize_t at = 0; result == 1 && at < Py_SIZE(value); at++) {
            item = list ? PyList_GetItem(value, at) : PyTuple_GetItem(value, at);
            if (!PyLong_CheckExact(item)) result = is_private(item, array_type, inputs);
        }
    Py_LeaveRecursiveCall();
    return result;
}

/* Arguments come in an array, since a tuple of them would be one more reference. */
static PyObject *py_kept(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !PySet_Check(args[2])) return value_error("kept's arguments are wrong");
    PyObject *copy = args[1], *value = args[3];
    int result = is_private(value, (PyTypeObject *)args[0], args[2]);
    if (result < 0) return NULL;
    return result ? Py_NewRef(value) : PyObject_CallFunctionObjArgs(copy, value, NULL);
}

PyMethodDef owning_methods[] = {
    {"kept", (PyCFunction)(void (*)(void))py_kept, METH_FASTCALL, NULL},
    {0},
};
