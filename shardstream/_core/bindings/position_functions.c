/* Binds the arithmetic on positions: permute, runs_at and scale. */
#include "binding.h"

#include "kernels/position_math.h"

static PyObject *py_permute(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW positions = {0}, sizes = {0}, keys = {0}, out = {0};
    if (!PyArg_ParseTuple(args, "O&O&O&O&", words_in, &positions, words_in, &sizes, words_in, &keys,
                          words_out, &out))
        return NULL;
    Shuffles shuffles = {sizes.buf, keys.buf, word_count(&sizes) != 1, word_count(&keys) != 1};
    if (out.len != positions.len || (shuffles.size_step && sizes.len != positions.len) ||
        (shuffles.key_step && keys.len != positions.len))
        return value_error("the arrays differ in length");
    bool done;
    WITHOUT_GIL(out.len, done = permute(positions.buf, word_count(&out), shuffles, out.buf));
    return done ? Py_NewRef(Py_None) : value_error("a position or a size is out of range");
}

static PyObject *py_runs_at(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW bounds = {0}, values = {0}, out = {0};
    if (!PyArg_ParseTuple(args, "O&O&O&", words_in, &bounds, words_in, &values, words_out, &out))
        return NULL;
    if (out.len != values.len) return value_error("the arrays differ in length");
    bool done;
    WITHOUT_GIL(out.len, done = runs_at(bounds.buf, word_count(&bounds), values.buf,
                                        word_count(&out), out.buf));
    return done ? Py_NewRef(Py_None) : value_error("a value is out of bounds");
}

static PyObject *py_scale(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW values = {0}, out = {0};
    long long multiplier, addend, divisor;
    if (!PyArg_ParseTuple(args, "O&LLLO&", words_in, &values, &multiplier, &addend, &divisor,
                          words_out, &out))
        return NULL;
    if (out.len != values.len) return value_error("the arrays differ in length");
    bool done;
    WITHOUT_GIL(out.len,
                done = scale(values.buf, word_count(&out), multiplier, addend, divisor, out.buf));
    return done ? Py_NewRef(Py_None) : value_error("an operand or a result is out of range");
}

PyMethodDef position_methods[] = {
    {"permute", py_permute, METH_VARARGS, NULL},
    {"runs_at", py_runs_at, METH_VARARGS, NULL},
    {"scale", py_scale, METH_VARARGS, NULL},
    {0},
};
