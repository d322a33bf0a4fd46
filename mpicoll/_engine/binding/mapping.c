/* The memory of a shared array. Python's mmap would keep a descriptor open for each. */
#include "binding.h"

#include <sys/mman.h>

static void unmap(PyObject *capsule)
{
    munmap(PyCapsule_GetPointer(capsule, NULL), (size_t)PyCapsule_GetContext(capsule));
}

void *map_file(int descriptor, size_t bytes)
{
    int flags = descriptor < 0 ? MAP_SHARED | MAP_ANONYMOUS : MAP_SHARED;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
    return memory == MAP_FAILED ? PyErr_SetFromErrno(PyExc_OSError) : memory;
}

PyObject *map_bytes(UNUSED PyObject *module, PyObject *args)
{
    int descriptor;
    npy_intp length;
    if (!PyArg_ParseTuple(args, "in", &descriptor, &length))
        return NULL;
    size_t bytes = larger((size_t)length, 1);
    void *memory = map_file(descriptor, bytes);
    PyObject *owner = memory ? PyCapsule_New(memory, NULL, unmap) : NULL;
    if (!owner) {
        if (memory)
            munmap(memory, bytes);
        return NULL;
    }
    PyCapsule_SetContext(owner, (void *)bytes);
    PyObject *array = PyArray_SimpleNewFromData(1, &length, NPY_UINT8, memory);
    if (!array)
        Py_DECREF(owner);
    else if (PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0)
        Py_CLEAR(array);
    return array;
}

PyObject *seal_bytes(UNUSED PyObject *module, PyObject *args)
{
    PyArrayObject *array;
    if (!PyArg_ParseTuple(args, "O!", &PyArray_Type, &array))
        return NULL;
    if (mprotect(PyArray_DATA(array), (size_t)PyArray_NBYTES(array), PROT_READ) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    PyArray_CLEARFLAGS(array, NPY_ARRAY_WRITEABLE);
    Py_RETURN_NONE;
}
