/* NumPy arrays, numbers and CPU tensors, described alike. */
#include "binding.h"

/* bfloat16 has no number of NumPy's own. */
static const int TYPE_NUMBERS[ELEMENT_COUNT] = {
    NPY_BOOL, NPY_INT8, NPY_UINT8, NPY_INT16, NPY_UINT16, NPY_INT32, NPY_UINT32, NPY_INT64,
    NPY_UINT64, NPY_FLOAT16, -1, NPY_FLOAT32, NPY_FLOAT64, NPY_COMPLEX64, NPY_COMPLEX128,
};
static int elements[NPY_HALF + 1];
static PyObject *cupy_name, *torch_name;

void arrays_init(void)
{
    memset(elements, -1, sizeof elements);
    for (int element = 0; element < ELEMENT_COUNT; element++)
        if (element != BFLOAT16)
            elements[TYPE_NUMBERS[element]] = element;
    cupy_name = PyUnicode_InternFromString("cupy");
    torch_name = PyUnicode_InternFromString("torch");
}

PyArray_Descr *dtype_of(int element, const char *pickle, size_t bytes)
{
    if (element >= 0 && element != BFLOAT16)
        return PyArray_DescrFromType(TYPE_NUMBERS[element]);
    return (PyArray_Descr *)PyObject_CallFunction(hooks.dtype_of, "y#", pickle, (Py_ssize_t)bytes);
}

bool is_number(PyObject *x)
{
    /* A subclass may have arithmetic of its own. */
    return !PyArray_CheckExact(x) &&
           (PyFloat_CheckExact(x) || PyLong_CheckExact(x) || PyBool_Check(x) ||
            (!PyType_HasFeature(Py_TYPE(x), Py_TPFLAGS_HEAPTYPE) &&
             (PyArray_IsScalar(x, Number) || PyArray_IsScalar(x, Bool))));
}

static bool read_other_dtype(Operation *operation, struct array *array, bool writes)
{
    PyObject *info = PyObject_CallOneArg(hooks.element_info, (PyObject *)array->dtype);
    unsigned long long key;
    int has_gaps;
    if (!operation_keep(operation, info) || info == Py_None ||
        !PyArg_ParseTuple(info, "iKSp", &array->element, &key, &array->pickle, &has_gaps)) {
        forget_error();
        return false;
    }
    array->key = key;
    /* What lies between an out's fields is not its own, so Python writes them one by one. */
    return !(writes && has_gaps) || operation->is_adapted;
}

static inline bool read_numpy(Operation *operation, struct array *array, PyArrayObject *numpy,
                              bool writes)
{
    int number = PyArray_TYPE(numpy);
    array->data = PyArray_BYTES(numpy);
    array->dtype = PyArray_DESCR(numpy);
    array->element = number >= 0 && number <= NPY_HALF ? elements[number] : -1;
    array->key = (uint64_t)array->element + 1;
    array->origin = ORIGIN_NUMPY;
    array->ndim = PyArray_NDIM(numpy);
    array->itemsize = (size_t)PyArray_ITEMSIZE(numpy);
    array->shape = PyArray_DIMS(numpy);
    return PyArray_ISNOTSWAPPED(numpy) &&
           (array->element >= 0 || read_other_dtype(operation, array, writes));
}

/* Only where something may use the memory while the program runs on. */
static bool keep_storage(Operation *operation, PyObject *tensor)
{
    const struct engine *core = &operation->engine->core;
    if ((operation->is_blocking && core->link->is_flat) ||
        operation_keep(operation, storage_of(tensor)))
        return true;
    forget_error();
    return false;
}

bool read_array(Operation *operation, struct array *array, PyObject *object, bool writes)
{
    if (!PyArray_CheckExact(object))
        return describe_tensor(array, object) && keep_storage(operation, object);
    PyArrayObject *numpy = (PyArrayObject *)object;
    return PyArray_CHKFLAGS(numpy, writes ? NPY_ARRAY_CARRAY : NPY_ARRAY_CARRAY_RO) &&
           read_numpy(operation, array, numpy, writes);
}

bool read_input(Operation *operation, struct array *array, PyObject *object)
{
    PyObject *packed;
    if (PyArray_CheckExact(object) && !PyArray_ISCARRAY_RO((PyArrayObject *)object))
        packed = PyArray_NewCopy((PyArrayObject *)object, NPY_CORDER);
    else if (is_number(object))
        packed = PyArray_FROM_O(object);
    else
        return read_array(operation, array, object, false);
    if (!operation_keep(operation, packed)) {
        forget_error();
        return false;
    }
    if (!read_numpy(operation, array, (PyArrayObject *)packed, false))
        return false;
    array->origin = PyArray_CheckExact(object) ? ORIGIN_NUMPY : ORIGIN_SCALAR;
    return true;
}

/* Each axis steps over all of the later ones, so no two elements meet. */
static bool has_simple_strides(PyArrayObject *numpy)
{
    npy_intp extent = PyArray_ITEMSIZE(numpy);
    for (int axis = PyArray_NDIM(numpy) - 1; axis >= 0; axis--) {
        npy_intp length = PyArray_DIM(numpy, axis), stride = labs(PyArray_STRIDE(numpy, axis));
        if (length > 1 && stride < extent)
            return false;
        extent += length > 1 ? stride * (length - 1) : 0;
    }
    return true;
}

bool read_out(Operation *operation, struct array *array, PyObject *object)
{
    PyArrayObject *numpy = (PyArrayObject *)object;
    if (!PyArray_CheckExact(object) || PyArray_ISCARRAY_RO(numpy))
        return read_array(operation, array, object, true);
    if (!PyArray_ISWRITEABLE(numpy) || !has_simple_strides(numpy) ||
        !read_numpy(operation, array, numpy, true))
        return false;
    operation->scratch = allocate(operation, array, NULL);
    return operation->scratch;
}

bool read_in_place(Operation *operation, struct array *array, PyObject *object)
{
    PyArrayObject *numpy = (PyArrayObject *)object;
    if (!PyArray_CheckExact(object))
        return read_array(operation, array, object, true);
    bool is_apart = PyArray_ISONESEGMENT(numpy) || operation->is_adapted;
    return PyArray_ISWRITEABLE(numpy) && (is_apart || has_simple_strides(numpy)) &&
           read_numpy(operation, array, numpy, true);
}

PyObject *allocate(Operation *operation, struct array *array, PyObject *like)
{
    PyObject *result;
    if (array->origin == ORIGIN_CPU_TENSOR) {
        result = allocate_tensor(array, like);
        if (result && !keep_storage(operation, result))
            Py_CLEAR(result);
        return result;
    }
    result = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(array->dtype),
                                  array->ndim, array->shape, NULL, NULL, 0, NULL);
    if (result)
        array->data = PyArray_BYTES((PyArrayObject *)result);
    else
        forget_error();
    return result;
}

size_t bytes_of(const struct array *array, int first_axis)
{
    size_t bytes = array->itemsize;
    for (int axis = first_axis; axis < array->ndim; axis++)
        bytes *= (size_t)array->shape[axis];
    return bytes;
}

uint64_t key_of(const struct array *array, int first_axis)
{
    return data_key(array->key, array->shape + first_axis, array->ndim - first_axis);
}

const struct note *write_note(Operation *operation, const struct array *array, int first_axis)
{
    size_t ndim = (size_t)(array->ndim - first_axis);
    size_t pickle_bytes = array->element < 0 ? (size_t)PyBytes_GET_SIZE(array->pickle) : 0;
    size_t bytes = sizeof(struct note) + ndim * sizeof(int64_t) +
                   (array->element < 0 ? sizeof(struct foreign) + pickle_bytes : 0);
    struct note *note = bytes <= LONGEST_NOTE ? operation_allocate(operation, bytes) : NULL;
    if (!note)
        return NULL;
    int origin = operation->is_adapted ? operation->origin : array->origin;
    *note = (struct note){(uint32_t)round_up(bytes, 16), (uint8_t)origin, (uint8_t)ndim,
                          (int16_t)array->element};
    for (size_t axis = 0; axis < ndim; axis++)
        note->shape[axis] = array->shape[(size_t)first_axis + axis];
    if (array->element < 0) {
        *foreign_of(note) = (struct foreign){array->key, array->itemsize};
        memcpy(foreign_of(note)->pickle, PyBytes_AS_STRING(array->pickle), pickle_bytes);
    }
    return note;
}

/* Then Python has to note the caller's stream now: it is not the caller's thread that goes on. */
bool may_get_gpu_array(const Operation *operation)
{
    if (operation->is_blocking || operation->is_adapted)
        return false;
    PyObject *modules = PyImport_GetModuleDict();
    return PyDict_GetItem(modules, cupy_name) || PyDict_GetItem(modules, torch_name);
}
