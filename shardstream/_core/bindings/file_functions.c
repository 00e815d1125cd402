/* Binds read_files, which reads many small files and gives up the GIL only once. Threads that give
 * it up at every system call spend longer handing it over than reading. */
#include "binding.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

typedef struct {
    PyObject *path, *data; /* Both are bytes. */
    const char *name;
    char *out;
    Py_ssize_t size;
    long long stamp;
    bool done;
} Read;

/* The file is described after it is read, so that a write during the read is noticed. */
static bool read_file(const Read *file) {
    int descriptor = open(file->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return false;
    struct stat now;
    bool same = read(descriptor, file->out, file->size) == file->size &&
                fstat(descriptor, &now) == 0 && now.st_size == file->size &&
                (__int128)now.st_mtim.tv_sec * 1000000000 + now.st_mtim.tv_nsec == file->stamp;
    close(descriptor);
    return same;
}

/* Takes a tuple of a path, a size and a stamp, and makes the bytes to read into. */
static bool prepare(Read *file, PyObject *listed) {
    if (!PyTuple_Check(listed)) return value_error("a file is not a tuple");
    if (!PyArg_ParseTuple(listed, "O&nL", PyUnicode_FSConverter, &file->path, &file->size,
                          &file->stamp))
        return false;
    if (file->size < 0) return value_error("a file's size is negative");
    if (!(file->data = PyBytes_FromStringAndSize(NULL, file->size))) return false;
    file->name = PyBytes_AsString(file->path);
    file->out = PyBytes_AsString(file->data);
    return true;
}

static PyObject *py_read_files(PyObject *Py_UNUSED(module), PyObject *files) {
    OWNED *listed = PySequence_Tuple(files);
    if (!listed) return NULL;
    Py_ssize_t count = PyTuple_Size(listed), ready = 0;
    Read *reads = PyMem_Calloc(count, sizeof(Read));
    if (!reads) return PyErr_NoMemory();
    while (ready < count && prepare(reads + ready, PyTuple_GetItem(listed, ready))) ready++;
    PyObject *contents = ready == count ? PyList_New(count) : NULL;
    if (contents) {
        PyThreadState *thread = PyEval_SaveThread();
        for (Read *file = reads; file < reads + count; file++) file->done = read_file(file);
        PyEval_RestoreThread(thread);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *data = reads[i].done ? reads[i].data : Py_None;
        if (contents) PyList_SetItem(contents, i, Py_NewRef(data));
        Py_XDECREF(reads[i].path);
        Py_XDECREF(reads[i].data);
    }
    PyMem_Free(reads);
    return contents;
}

PyMethodDef file_methods[] = {
    {"read_files", py_read_files, METH_O, NULL},
    {0},
};
