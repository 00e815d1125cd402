/* Binds strings, which turns a column of text or bytes into a Python list. */
#include "binding.h"

#include <dlfcn.h>

#include "kernels/utf8_check.h"
#include "kernels/utf8_decode.h"

/* PyUnicode_FromKindAndData, which is public but not in the stable ABI, and so is looked up by
 * name. If it is missing, Python's decoder does the work.
 *
 * The look-up is there for speed. Reading, shuffling and batching lines with 15% of non-ASCII
 * bytes takes 410 ns of CPU a line with it, 510 ns with the stable ABI's best substitute
 * (PyUnicode_FromWideChar), and 810 ns with Python's decoder (CPython 3.11, AMD EPYC). */
static PyObject *(*from_codes)(int width, const void *codes, Py_ssize_t count);

/* Whether over a sixteenth of the first bytes are not ASCII. With fewer, Python's decoder is the
 * faster. */
static bool is_mixed(const uint8_t *data, size_t size) {
    size_t sample = MIN(size, 2048), others = 0;
    for (size_t i = 0; i < sample; i++) others += data[i] >> 7;
    return others > sample / 16;
}

/* The vector decoder, if it is safe and worthwhile for these spans. NULL leaves them to Python's
 * decoder, which also raises the error for bad UTF-8. */
static Widen *widener_for(const uint8_t *bytes, const int64_t *bounds, size_t count) {
    size_t size = bounds[count] - bounds[0];
    if (!widener() || !is_mixed(bytes + bounds[0], size) || !is_utf8(bytes + bounds[0], size))
        return NULL;
    for (size_t i = 1; i < count && bounds[i] < bounds[count]; i++)
        if ((bytes[bounds[i]] & 0xC0) == 0x80) return NULL; /* It begins inside a character. */
    if (!from_codes) from_codes = dlsym(RTLD_DEFAULT, "PyUnicode_FromKindAndData");
    return from_codes ? widener() : NULL;
}

static PyObject *new_text(const uint8_t *bytes, size_t size, Widen *widen) {
    enum { LONGEST = 16384 };
    uint32_t codes[LONGEST + WIDEN_SLACK];
    if (widen && size <= LONGEST) return from_codes(4, codes, widen(bytes, size, codes));
    return PyUnicode_DecodeUTF8((const char *)bytes, size, "surrogatepass");
}

/* Checks the offsets, and makes a str or a bytes object of each span. */
static PyObject *py_strings(PyObject *Py_UNUSED(module), PyObject *args) {
    VIEW data = {0}, offsets = {0};
    int text;
    if (!PyArg_ParseTuple(args, "y*O&p", &data, words_in, &offsets, &text)) return NULL;
    const uint8_t *bytes = data.buf;
    const int64_t *bounds = offsets.buf;
    Py_ssize_t count = word_count(&offsets) - 1;
    bool within = count >= 0 && bounds[0] >= 0 && bounds[count] <= data.len;
    for (Py_ssize_t i = 0; i < count; i++) within &= bounds[i] <= bounds[i + 1];
    if (!within) return value_error("a span is out of bounds");

    Widen *widen = text ? widener_for(bytes, bounds, count) : NULL;
    OWNED *list = PyList_New(count);
    if (!list) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        size_t size = bounds[i + 1] - bounds[i];
        PyObject *string = text ? new_text(bytes + bounds[i], size, widen)
                                : PyBytes_FromStringAndSize((const char *)bytes + bounds[i], size);
        if (!string) return NULL;
        PyList_SetItem(list, i, string);
    }
    return Py_NewRef(list);
}

PyMethodDef string_methods[] = {{"strings", py_strings, METH_VARARGS, NULL}, {0}};
