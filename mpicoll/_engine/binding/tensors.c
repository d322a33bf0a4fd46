/* Tensors are read through DLPack: by its table of C functions where torch has one, else by a
 * capsule. The structs are the parts of DLPack's stable ABI that this needs. */
#include "binding.h"

enum { DLPACK_MAJOR = 1, DLPACK_CPU = 1 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_COMPLEX = 5, DL_BOOL = 6 };

struct dl_tensor {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_exchange {
    uint32_t major, minor;
    void *older, *unused[3];
    int (*describe)(void *tensor, struct dl_tensor *out);
};

static const struct tensor_type {
    uint8_t code, bits;
    int element;
    const char *name;
} TYPES[] = {
    {DL_FLOAT, 32, FLOAT32, "float32"},       {DL_BFLOAT, 16, BFLOAT16, "bfloat16"},
    {DL_FLOAT, 64, FLOAT64, "float64"},       {DL_FLOAT, 16, FLOAT16, "float16"},
    {DL_INT, 64, INT64, "int64"},             {DL_UINT, 64, UINT64, "uint64"},
    {DL_INT, 32, INT32, "int32"},             {DL_UINT, 32, UINT32, "uint32"},
    {DL_INT, 16, INT16, "int16"},             {DL_UINT, 16, UINT16, "uint16"},
    {DL_INT, 8, INT8, "int8"},                {DL_UINT, 8, UINT8, "uint8"},
    {DL_COMPLEX, 64, COMPLEX64, "complex64"}, {DL_COMPLEX, 128, COMPLEX128, "complex128"},
    {DL_BOOL, 8, BOOL, "bool"},
};
enum { TYPE_COUNT = sizeof TYPES / sizeof *TYPES };

/* Looked up once, and kept for the life of the process. */
static struct {
    PyObject *tensor, *parameter, *is_neg, *is_conj, *storage, *to_dlpack, *empty, *empty_like;
    PyObject *offset, *cpu, *empty_keywords, *dtypes[TYPE_COUNT];
    PyObject *requires_grad, *is_grad_enabled, *increment_version;
    const struct dl_exchange *exchange;
    bool is_bound, is_unusable;
} torch;

static bool find(PyObject **found, PyObject *object, const char *const *path)
{
    Py_INCREF(object);
    for (; object && *path; path++)
        Py_SETREF(object, PyObject_GetAttrString(object, *path));
    *found = object;
    PyErr_Clear();
    return object != NULL;
}

#define FIND(found, object, ...) find(found, object, (const char *const[]){__VA_ARGS__, NULL})

static const struct dl_exchange *find_exchange(void)
{
    PyObject *capsule;
    if (!FIND(&capsule, torch.tensor, "__dlpack_c_exchange_api__"))
        return NULL;
    const struct dl_exchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    Py_DECREF(capsule);
    PyErr_Clear();
    return exchange && exchange->major == DLPACK_MAJOR && exchange->describe ? exchange : NULL;
}

static bool bind_torch(void)
{
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!module || torch.is_unusable)
        return torch.is_bound;
    torch.is_unusable = true;
    if (FIND(&torch.tensor, module, "Tensor") &&
        FIND(&torch.parameter, module, "nn", "Parameter") &&
        FIND(&torch.is_neg, torch.tensor, "is_neg") &&
        FIND(&torch.is_conj, torch.tensor, "is_conj") &&
        FIND(&torch.storage, torch.tensor, "untyped_storage") &&
        FIND(&torch.offset, torch.tensor, "storage_offset") &&
        FIND(&torch.requires_grad, torch.tensor, "requires_grad") &&
        Py_TYPE(torch.requires_grad)->tp_descr_get &&
        FIND(&torch.is_grad_enabled, module, "is_grad_enabled") &&
        FIND(&torch.increment_version, module, "_C", "_increment_version") &&
        FIND(&torch.to_dlpack, module, "utils", "dlpack", "to_dlpack") &&
        FIND(&torch.empty, module, "empty") && FIND(&torch.empty_like, module, "empty_like") &&
        (torch.cpu = PyObject_CallMethod(module, "device", "s", "cpu")) &&
        (torch.empty_keywords = Py_BuildValue("NN", PyUnicode_InternFromString("dtype"),
                                              PyUnicode_InternFromString("device")))) {
        for (int index = 0; index < TYPE_COUNT; index++)
            FIND(&torch.dtypes[index], module, TYPES[index].name);
        torch.exchange = find_exchange();
        torch.is_bound = true;
    }
    PyErr_Clear();
    return torch.is_bound;
}

/* Other subclasses may keep their values anywhere. */
static bool is_tensor(PyObject *object)
{
    const char *name = Py_TYPE(object)->tp_name;
    if (!torch.is_bound && ((strcmp(name, "Tensor") && strcmp(name, "Parameter")) || !bind_torch()))
        return false;
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == torch.tensor || type == torch.parameter;
}

static bool read_dl_tensor(struct array *array, const struct dl_tensor *tensor)
{
    const struct tensor_type *type = TYPES;
    while (type < TYPES + TYPE_COUNT && (type->code != tensor->code || type->bits != tensor->bits))
        type++;
    if (type == TYPES + TYPE_COUNT || tensor->lanes != 1 || tensor->device_type != DLPACK_CPU ||
        tensor->ndim > OWN_DIMS)
        return false;
    int64_t count = 1;
    bool is_contiguous = true;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        int64_t length = tensor->shape[axis];
        is_contiguous &= length == 1 || !tensor->strides || tensor->strides[axis] == count;
        array->own_shape[axis] = (npy_intp)length;
        count *= length;
    }
    static max_align_t nothing; /* an empty tensor has no address */
    if (count != 0 && !(is_contiguous && tensor->data))
        return false;
    array->data = count ? tensor->data + tensor->byte_offset : (char *)&nothing;
    array->element = type->element;
    array->key = (uint64_t)type->element + 1;
    array->dtype = NULL;
    array->ndim = tensor->ndim;
    array->itemsize = tensor->bits / 8u;
    array->shape = array->own_shape;
    array->origin = ORIGIN_CPU_TENSOR;
    return ((uintptr_t)array->data & (array->itemsize - 1)) == 0;
}

static bool read_tensor(struct array *array, PyObject *object)
{
    if (torch.exchange) {
        struct dl_tensor tensor;
        return torch.exchange->describe(object, &tensor) == 0 && read_dl_tensor(array, &tensor);
    }
    PyObject *capsule = PyObject_CallOneArg(torch.to_dlpack, object);
    const struct dl_tensor *tensor = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    bool is_plain = tensor && read_dl_tensor(array, tensor);
    Py_XDECREF(capsule);
    return is_plain;
}

static bool denies(PyObject *method, PyObject *tensor)
{
    PyObject *answer = PyObject_CallOneArg(method, tensor);
    bool is_false = answer == Py_False;
    Py_XDECREF(answer);
    return is_false;
}

/* A view into a storage that was freed, as FSDP does, has its offset for an address. */
static bool has_memory(const struct array *array, PyObject *tensor)
{
    PyObject *answer = PyObject_CallOneArg(torch.offset, tensor);
    Py_ssize_t offset = answer ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return offset >= 0 && (uintptr_t)array->data != (size_t)offset * array->itemsize;
}

/* Python meets the same error. An interruption is left set, for the caller to raise. */
void forget_error(void)
{
    if (!PyErr_Occurred())
        return;
    PyObject *error = take_error(), *answer = PyObject_CallOneArg(hooks.is_interruption, error);
    if (answer == Py_True)
        raise_error(error);
    Py_XDECREF(answer);
    Py_DECREF(error);
}

static bool read_values(struct array *array, PyObject *object)
{
    /* DLPack says nothing of a lazy negation or conjugation. */
    return is_tensor(object) && read_tensor(array, object) && denies(torch.is_neg, object) &&
           (array->element < COMPLEX64 || denies(torch.is_conj, object)) &&
           has_memory(array, object);
}

static bool needs_no_history(PyObject *tensor)
{
    descrgetfunc get = Py_TYPE(torch.requires_grad)->tp_descr_get;
    PyObject *answer = get(torch.requires_grad, tensor, NULL);
    if (answer == Py_True)
        Py_SETREF(answer, PyObject_CallNoArgs(torch.is_grad_enabled));
    bool is_false = answer == Py_False;
    Py_XDECREF(answer);
    return is_false;
}

APART bool describe_tensor(struct array *array, PyObject *object)
{
    if (read_values(array, object) && needs_no_history(object))
        return true;
    forget_error();
    return false;
}

/* Those in `out`, but for any that `kept`, which may be NULL, has in the same place. */
static bool list_tensors(PyObject *list, PyObject *out, PyObject *kept)
{
    PyObject *key, *item;
    bool is_listed = true;
    if (out == kept || PyArray_CheckExact(out))
        return true;
    if (PyDict_CheckExact(out)) {
        bool is_alike = kept && PyDict_CheckExact(kept);
        for (Py_ssize_t at = 0; is_listed && PyDict_Next(out, &at, &key, &item);)
            is_listed = list_tensors(list, item, is_alike ? PyDict_GetItem(kept, key) : NULL);
    } else if (PyList_CheckExact(out) || PyTuple_CheckExact(out)) {
        bool is_alike = kept && (PyList_CheckExact(kept) || PyTuple_CheckExact(kept)) &&
                        Py_SIZE(kept) == Py_SIZE(out);
        for (Py_ssize_t at = 0; is_listed && at < Py_SIZE(out); at++)
            is_listed = list_tensors(list, PySequence_Fast_GET_ITEM(out, at),
                                     is_alike ? PySequence_Fast_GET_ITEM(kept, at) : NULL);
    } else if (is_tensor(out)) {
        is_listed = PyList_Append(list, out) == 0;
    }
    return is_listed;
}

/* As versions.py does for the calls that Python adapts. */
APART bool bump_versions(const Operation *operation)
{
    const struct work *work = &operation->work;
    if (!torch.is_bound || operation->is_adapted)
        return true;
    bool is_source = work->is_collective && work->step.movement == BROADCAST &&
                     work->step.root == operation->engine->core.address.rank;
    PyObject *list = PyList_New(0), *done = NULL;
    if (list && list_tensors(list, operation->out, is_source ? operation->x : NULL))
        done = Py_SIZE(list) ? PyObject_CallOneArg(torch.increment_version, list) : Py_NewRef(list);
    Py_XDECREF(list);
    Py_XDECREF(done);
    return done;
}

static PyObject *empty_tensor(const struct array *array)
{
    PyObject *dtype = NULL;
    for (int index = 0; index < TYPE_COUNT; index++)
        if (TYPES[index].element == array->element)
            dtype = torch.dtypes[index];
    PyObject *shape = dtype ? PyArray_IntTupleFromIntp(array->ndim, array->shape) : NULL;
    if (!shape)
        return NULL;
    PyObject *arguments[] = {shape, dtype, torch.cpu};
    PyObject *tensor = PyObject_Vectorcall(torch.empty, arguments, 1, torch.empty_keywords);
    Py_DECREF(shape);
    return tensor;
}

APART PyObject *allocate_tensor(struct array *array, PyObject *like)
{
    /* Takes half the time of `empty`. One of torch's modes may make either return anything. */
    PyObject *result = like ? PyObject_CallOneArg(torch.empty_like, like) : empty_tensor(array);
    struct array made;
    if (result && is_tensor(result) && read_tensor(&made, result) &&
        key_of(&made, 0) == key_of(array, 0)) {
        array->data = made.data;
        return result;
    }
    Py_XDECREF(result);
    forget_error();
    return NULL;
}

/* Not the tensor, which lets go of its memory when its `data` is set. */
PyObject *storage_of(PyObject *tensor)
{
    PyObject *storage = PyObject_CallOneArg(torch.storage, tensor);
    if (storage)
        Py_SETREF(storage, claim_storage(NULL, storage));
    return storage;
}

PyObject *view_tensor(UNUSED PyObject *module, PyObject *tensor)
{
    struct array array;
    if (!read_values(&array, tensor)) {
        forget_error();
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    PyArray_Descr *dtype = dtype_of(array.element, NULL, 0);
    PyObject *view = dtype ? PyArray_NewFromDescr(&PyArray_Type, dtype, array.ndim, array.shape,
                                                  NULL, array.data, NPY_ARRAY_CARRAY, NULL)
                           : NULL;
    PyObject *storage = view ? storage_of(tensor) : NULL;
    if (!storage || PyArray_SetBaseObject((PyArrayObject *)view, storage) < 0)
        Py_CLEAR(view);
    return view;
}

PyObject *use_exchange_api(UNUSED PyObject *module, PyObject *wanted)
{
    if (bind_torch())
        torch.exchange = wanted == Py_True ? find_exchange() : NULL;
    return PyBool_FromLong(torch.exchange != NULL);
}
