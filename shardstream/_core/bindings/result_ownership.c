/* Binds call_and_own, which calls a user's function and copies its result if anything else can
 * still reach that, such as a buffer that the function fills on every call.
 *
 * Reference counts decide. Always copying would be simpler, but takes 1.1 to 1.3 times the CPU
 * time on the `transport` benchmark's pipeline, 1.4 to 1.5 times on `windows`, and 1.7 to 1.9
 * times on a map that returns small dicts (no workers, CPython 3.11, AMD EPYC).
 *
 * A count that is too high only costs a copy. None can be too low, because every object looked
 * at is held by a strong reference that is known here: the call's result, or an entry of a
 * container. Never apply the test to an argument: from Python 3.14 on, the interpreter may lend
 * one without counting it, so a count of 1 would not show that the caller has no other use for
 * it. */
#include "binding.h"

/* Whether nothing but `array` refers to its memory, or it views one of the function's inputs.
 * Returns -1 on an error. */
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

/* Whether every dict, list, tuple and array in `value` has just the one reference by which it
 * was reached. Other objects are never copied, so they pass. Returns -1 on an error. */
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

static PyObject *py_call_and_own(PyObject *Py_UNUSED(module), PyObject *const *args,
                                 Py_ssize_t count) {
    if (count != 5 || !PySet_Check(args[2]))
        return value_error("call_and_own's arguments are wrong");
    PyObject *array_type = args[0], *copy = args[1], *inputs = args[2];
    OWNED *result = PyObject_CallFunctionObjArgs(args[3], args[4], NULL);
    int private = result ? is_private(result, (PyTypeObject *)array_type, inputs) : -1;
    if (private < 0) return NULL;
    return private ? Py_NewRef(result) : PyObject_CallFunctionObjArgs(copy, result, NULL);
}

PyMethodDef ownership_methods[] = {
    {"call_and_own", (PyCFunction)(void (*)(void))py_call_and_own, METH_FASTCALL, NULL},
    {0},
};
