/* Binds the search for deflate blocks: find_deflate_block and deflate_header_bits. */
#include "binding.h"

#include "kernels/deflate_blocks.h"

static PyObject *bit_or_none(int64_t bit) {
    return bit < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(bit);
}

static PyObject *py_find_deflate_block(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW data = {0};
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    int64_t bit;
    WITHOUT_GIL(data.len, bit = find_deflate_block(data.buf, data.len));
    return bit_or_none(bit);
}

static PyObject *py_deflate_header_bits(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW data = {0};
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    return bit_or_none(deflate_header_end(data.buf, data.len, 0));
}

PyMethodDef deflate_methods[] = {
    {"find_deflate_block", py_find_deflate_block, METH_VARARGS, NULL},
    {"deflate_header_bits", py_deflate_header_bits, METH_VARARGS, NULL},
    {0},
};
