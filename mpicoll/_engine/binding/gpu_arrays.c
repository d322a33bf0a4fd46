/* From a call on contiguous CuPy arrays or CUDA tensors to its launch. As in describe.c, this takes
 * only what is certainly valid, and Python adapts the rest. */
#include "gpu.h"

/* The fields of a Library, in _gpu/libraries.py. */
enum { IS_TORCH, ELEMENTS, STREAM_FINDERS, EMPTY, IS_GRAD_ENABLED, BUMP_VERSIONS };
#define FIELD(library, name) PyTuple_GET_ITEM(library, name)

/* These take over the reference, and are false for NULL. */
static bool is(PyObject *answer, PyObject *wanted)
{
    Py_XDECREF(answer);
    return answer == wanted;
}

static bool read_address_in(PyObject *number, char **address)
{
    *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return *address;
}

static bool is_own_device(const Launch *launch, PyObject *index)
{
    bool is_own = index && PyLong_CheckExact(index) && count_in(index) == count_in(launch->index);
    Py_XDECREF(index);
    return is_own;
}

static bool read_spec(PyObject *library, struct array *array, PyObject *object)
{
    PyObject *dtype = GET(object, dtype);
    PyObject *element = dtype ? PyDict_GetItemWithError(FIELD(library, ELEMENTS), dtype) : NULL;
    PyObject *shape = element ? GET(object, shape) : NULL;
    bool is_read = shape && PyTuple_Check(shape) && PyTuple_GET_SIZE(shape) < OWN_DIMS;
    if (is_read) {
        array->element = (int)count_in(PyTuple_GET_ITEM(element, 0));
        array->itemsize = (size_t)count_in(PyTuple_GET_ITEM(element, 1));
        array->key = (uint64_t)array->element + 1;
        array->dtype = NULL;
        array->shape = array->own_shape;
        array->ndim = (int)PyTuple_GET_SIZE(shape);
    }
    for (int axis = 0; is_read && axis < array->ndim; axis++) {
        PyObject *length = PyTuple_GET_ITEM(shape, axis);
        is_read = PyLong_CheckExact(length) && (array->own_shape[axis] = count_in(length)) > 0;
    }
    Py_XDECREF(dtype);
    Py_XDECREF(shape);
    return is_read;
}

static bool read_cupy(Launch *launch, struct array *array, PyObject *object)
{
    PyObject *memory = is(GET(object, _c_contiguous), Py_True) ? GET(object, data) : NULL;
    bool is_read = memory && is_own_device(launch, GET(memory, device_id)) &&
                   read_address_in(GET(memory, ptr), &array->data);
    Py_XDECREF(memory);
    return is_read;
}

static bool read_cuda_tensor(Launch *launch, PyObject *library, struct array *array,
                             PyObject *tensor)
{
    PyObject *requires_grad = GET(tensor, requires_grad);
    if (requires_grad == Py_True)
        Py_SETREF(requires_grad, PyObject_CallNoArgs(FIELD(library, IS_GRAD_ENABLED)));
    bool is_plain = is(requires_grad, Py_False) && is(CALL(is_contiguous, tensor), Py_True) &&
                    is(CALL(is_neg, tensor), Py_False) &&
                    (array->element < COMPLEX64 || is(CALL(is_conj, tensor), Py_False)) &&
                    is_own_device(launch, CALL(get_device, tensor)) &&
                    read_address_in(CALL(data_ptr, tensor), &array->data);
    /* Not the tensor alone, which lets go of its memory when its `data` is set. */
    PyObject *storage = is_plain ? CALL(untyped_storage, tensor) : NULL;
    is_plain = storage && launch_hold_storage(launch, storage);
    Py_XDECREF(storage);
    return is_plain;
}

static bool is_on_gpu(PyObject *library, PyObject *object)
{
    return FIELD(library, IS_TORCH) != Py_True || is(GET(object, is_cuda), Py_True);
}

static PyObject *library_of(PyObject *object)
{
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (!hooks.gpu_libraries || object == Py_None || PyArray_Check(object))
        return NULL;
    PyObject *library = PyDict_GetItemWithError(hooks.gpu_libraries, type);
    if (!library && !PyErr_Occurred() && succeeded(PyObject_CallOneArg(hooks.learn_library, type)))
        library = PyDict_GetItemWithError(hooks.gpu_libraries, type);
    return library && is_on_gpu(library, object) ? library : NULL;
}

static bool read_gpu_array(Launch *launch, PyObject *library, struct array *array, PyObject *object)
{
    /* CUDA loads a complex number whole, so every element lies at a multiple of its size. */
    return read_spec(library, array, object) &&
           (FIELD(library, IS_TORCH) == Py_True ? read_cuda_tensor(launch, library, array, object)
                                                : read_cupy(launch, array, object)) &&
           (uintptr_t)array->data % array->itemsize == 0;
}

/* On the current stream, to whose part of the pool the memory then belongs. */
static PyObject *allocate_like(PyObject *library, PyObject *like, const npy_intp *shape, int ndim)
{
    PyObject *lengths = PyArray_IntTupleFromIntp(ndim, shape);
    PyObject *arguments[] = {like, lengths};
    PyObject *result = lengths ? PyObject_Vectorcall(FIELD(library, EMPTY), arguments, 2, NULL)
                               : NULL;
    Py_XDECREF(lengths);
    return result;
}

/* Returns the call's result. `given` is the input, or on a rank with none, `out`. */
static PyObject *read_target(Operation *operation, Launch *launch, PyObject *library,
                             PyObject *given, const struct array *x)
{
    struct collective *plain = &launch->plain;
    int size = operation->engine->core.address.size, rank = operation->engine->core.address.rank;
    int in_axis = scatters(plain->movement), out_axis = gathers(plain->movement);
    int ndim = x->ndim - in_axis + out_axis;
    npy_intp shape[OWN_DIMS] = {size};
    memcpy(shape + out_axis, x->shape + in_axis, (size_t)(x->ndim - in_axis) * sizeof *shape);
    if (operation->out == given && in_axis == out_axis) {
        plain->target = x->data;
        return Py_NewRef(given);
    }
    PyObject *result = operation->out == Py_None ? allocate_like(library, given, shape, ndim)
                                                 : Py_NewRef(operation->out);
    struct array out;
    bool fits = result && library_of(result) == library &&
                read_gpu_array(launch, library, &out, result) && out.key == x->key &&
                out.ndim == ndim && !memcmp(out.shape, shape, (size_t)ndim * sizeof *shape);
    if (fits && plain->source) {
        struct piece input = {x->data, bytes_of(x, 0)}, output = {out.data, bytes_of(&out, 0)};
        size_t own = (size_t)rank * plain->block;
        fits = !overlap(input, output) ||
               input.data + (in_axis ? own : 0) == output.data + (out_axis ? own : 0);
    }
    if (fits)
        plain->target = out.data;
    else
        Py_CLEAR(result);
    return result;
}

static bool read_arrays(Operation *operation, Launch *launch, PyObject *library, PyObject *given,
                        struct array *x)
{
    struct collective *plain = &launch->plain;
    const struct address *address = &operation->engine->core.address;
    int in_axis = scatters(plain->movement);
    bool is_root = address->rank == plain->root;
    if (!read_gpu_array(launch, library, x, given) ||
        (in_axis && !(x->ndim && x->shape[0] == address->size)))
        return false;
    launch->input = Py_NewRef(given);
    plain->element = x->element;
    plain->block = bytes_of(x, in_axis);
    plain->source = plain->movement != BROADCAST || is_root ? x->data : NULL;
    if (!is_nccls_own(plain))
        return false;
    operation->work.signature.data_key = key_of(x, in_axis);
    if (plain->movement == REDUCE && !is_root)
        return (operation->result = Py_NewRef(Py_None));
    if (!(operation->result = read_target(operation, launch, library, given, x)))
        return false;
    launch->output = Py_NewRef(operation->result);
    bool is_kept = plain->movement == BROADCAST && is_root && operation->out == given;
    if (FIELD(library, IS_TORCH) != Py_True || operation->out == Py_None || is_kept)
        return true;
    PyObject *written = PyTuple_Pack(1, operation->out);
    bool is_noted =
        written && succeeded(PyObject_CallOneArg(FIELD(library, BUMP_VERSIONS), written));
    Py_XDECREF(written);
    return is_noted;
}

/* The handle of the current stream, unless that is capturing a graph. */
static PyObject *find_stream(Launch *launch, PyObject *library)
{
    launch->stream_finders = Py_NewRef(FIELD(library, STREAM_FINDERS));
    launch->found_stream =
        PyObject_CallOneArg(PyTuple_GET_ITEM(launch->stream_finders, 0), launch->index);
    PyObject *stream = launch->found_stream ? stream_handle(launch->found_stream) : NULL;
    if (stream && PyObject_IsTrue(stream) &&
        !is(CUDA(launch, streamIsCapturing, stream), Py_False))
        Py_CLEAR(stream);
    return stream;
}

static bool prepare(Operation *operation, Launch *launch, PyObject *library, PyObject *given,
                    struct array *x)
{
    launch->connection = Py_NewRef(operation->engine->connection);
    launch->started = operation->started, launch->timeout = operation->timeout;
    PyObject *call_names = GET(launch->connection, call_names);
    launch->call = call_names ? PySequence_GetItem(call_names, operation->kind) : NULL;
    PyObject *gpu = launch->call ? GET(launch->connection, gpu) : NULL;
    bool is_bound = gpu && launch_bind(launch, gpu);
    Py_XDECREF(call_names);
    Py_XDECREF(gpu);
    if (!is_bound)
        return false;
    struct stay stay;
    PyObject *stream = launch_enter(launch, &stay) ? find_stream(launch, library) : NULL;
    bool is_ready = stream && read_arrays(operation, launch, library, given, x) &&
                    launch_mark_ready(launch, stream);
    Py_XDECREF(stream);
    return launch_leave(launch, &stay, is_ready || !PyErr_Occurred()) && is_ready;
}

APART bool describe_launch(Operation *operation, struct array *shown)
{
    struct work *work = &operation->work;
    struct collective plain = {work->step.movement, FLOAT32, OP_SUM, work->step.root};
    if (!operation->engine->connection || operation->is_adapted || PyErr_Occurred() ||
        !is_nccls_own(&plain))
        return false;
    bool may_have_no_x =
        plain.movement == BROADCAST && plain.root != operation->engine->core.address.rank;
    PyObject *given = may_have_no_x && operation->x == Py_None ? operation->out : operation->x;
    PyObject *library = library_of(given);
    Launch *launch = library ? launch_new() : NULL;
    plain.op = (int)work->op;
    if (launch) {
        launch->plain = plain;
        if (prepare(operation, launch, library, given, shown))
            operation->launches = PyTuple_Pack(1, launch);
        Py_DECREF(launch);
    }
    if (!operation->launches) {
        forget_error();
        return false;
    }
    work->form = MEETING;
    work->has_out = false;
    work->signature.flags = DEVICE | IN_PYTHON;
    return true;
}
