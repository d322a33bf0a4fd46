/* Contiguous NumPy arrays and CPU tensors, described alike. Nothing here links against torch. */
#ifndef MPICOLL_ARRAYS_H
#define MPICOLL_ARRAYS_H

#include "binding.h"

enum { TENSOR_DIMS = 8 };

/* Origin in arrays.py. */
enum { ORIGIN_NUMPY = 0, ORIGIN_CPU_TENSOR = 4 };

/* Not to be copied: a tensor's `shape` points at `own_shape`. */
struct array {
    char *data;
    int type_number, ndim;
    size_t itemsize;
    const npy_intp *shape;
    bool is_tensor;
    npy_intp own_shape[TENSOR_DIMS];
};

bool describe_tensor(struct array *array, PyObject *object);

/* False, with no error set, unless the object holds numbers that can be used as they lie. */
static inline bool describe(struct array *array, PyObject *object, bool writes)
{
    if (!PyArray_CheckExact(object))
        return describe_tensor(array, object);
    PyArrayObject *numpy = (PyArrayObject *)object;
    array->data = PyArray_BYTES(numpy);
    array->type_number = PyArray_TYPE(numpy);
    array->ndim = PyArray_NDIM(numpy);
    array->itemsize = (size_t)PyArray_ITEMSIZE(numpy);
    array->shape = PyArray_DIMS(numpy);
    array->is_tensor = false;
    return PyArray_CHKFLAGS(numpy, writes ? NPY_ARRAY_CARRAY : NPY_ARRAY_CARRAY_RO) &&
           PyArray_ISNOTSWAPPED(numpy) &&
           (PyTypeNum_ISNUMBER(array->type_number) || PyTypeNum_ISUSERDEF(array->type_number));
}

static inline size_t bytes_of(const struct array *array)
{
    size_t bytes = array->itemsize;
    for (int axis = 0; axis < array->ndim; axis++)
        bytes *= (size_t)array->shape[axis];
    return bytes;
}

static inline bool is_alike(const struct array *a, const struct array *b)
{
    if (a->type_number != b->type_number || a->ndim != b->ndim)
        return false;
    for (int axis = 0; axis < a->ndim; axis++)
        if (a->shape[axis] != b->shape[axis])
            return false;
    return true;
}

/* Whether the process has imported torch. */
bool has_torch(void);

/* A new array of that kind, dtype and shape, whose memory goes into `array->data`. `like`, if not
 * NULL, is such an array. NULL, with no error set, on failure: the general path then reports it to
 * all ranks. */
PyObject *allocate(struct array *array, PyObject *like);

PyObject *view_tensor(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *use_exchange_api(PyObject *module, PyObject *wanted);

#endif
