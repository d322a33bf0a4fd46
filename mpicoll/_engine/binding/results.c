/* What a call returns, once its work has ended. */
#include "binding.h"

/* A result up to this size is copied, so that it owns its memory as any new array does. */
enum { COPIED_BYTES = 16 << 10 };

PyArray_Descr *dtype_in(const struct note *note)
{
    if (note->element >= 0)
        return dtype_of(note->element, NULL, 0);
    const char *pickle = foreign_of(note)->pickle;
    return dtype_of(-1, pickle, note->bytes - (size_t)(pickle - (const char *)note));
}

static void free_capsule(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, NULL)); }

APART PyObject *wrap_result(const struct note *note, const uint64_t *rows, int axis, char **data)
{
    npy_intp shape[NPY_MAXDIMS + UINT8_MAX];
    int lead = rows != NULL;
    shape[axis] = rows ? (npy_intp)*rows : 0;
    for (int kept = 0; kept < note->ndim; kept++)
        shape[kept + (lead && kept >= axis)] = note->shape[kept];
    size_t bytes = note_payload(note) * (rows ? *rows : 1);
    PyArray_Descr *dtype = dtype_in(note);
    bool is_copied = bytes <= COPIED_BYTES;
    PyObject *array = dtype ? PyArray_NewFromDescr(&PyArray_Type, dtype, note->ndim + lead, shape,
                                                   NULL, is_copied ? NULL : *data,
                                                   is_copied ? 0 : NPY_ARRAY_CARRAY, NULL)
                            : NULL;
    if (!array)
        return NULL;
    if (is_copied) {
        memcpy(PyArray_BYTES((PyArrayObject *)array), *data, bytes);
    } else {
        PyObject *owner = PyCapsule_New(*data, NULL, free_capsule);
        *data = owner ? NULL : *data;
        if (!owner || PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) {
            Py_DECREF(array);
            return NULL;
        }
    }
    if (note->origin == ORIGIN_SCALAR)
        return PyArray_Return((PyArrayObject *)array);
    if (note->origin == ORIGIN_CPU_TENSOR)
        Py_SETREF(array, PyObject_CallOneArg(hooks.as_tensor, array));
    return array;
}

static PyObject *unpickled(struct piece piece)
{
    PyObject *view = PyMemoryView_FromMemory(piece.data, (Py_ssize_t)piece.bytes, PyBUF_READ);
    PyObject *object = view ? PyObject_CallOneArg(hooks.loads, view) : NULL;
    Py_XDECREF(view);
    return object;
}

static PyObject *as_count(Operation *operation, int peer)
{
    return PyLong_FromUnsignedLongLong(operation->work.uneven.received[peer]);
}

static PyObject *as_object(Operation *operation, int peer)
{
    return unpickled(operation->work.step.receives[peer]);
}

static PyObject *as_array(Operation *operation, int peer)
{
    struct work *work = &operation->work;
    return wrap_result(operation->row, &work->uneven.received[peer], 0,
                       &work->step.receives[peer].data);
}

static PyObject *by_rank(Operation *operation, PyObject *(*make)(Operation *, int))
{
    PyObject *list = PyList_New(operation->engine->core.address.size);
    for (int peer = 0; list && peer < Py_SIZE(list); peer++) {
        PyObject *item = make(operation, peer);
        if (item)
            PyList_SET_ITEM(list, peer, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

APART static PyObject *of_uneven(Operation *operation)
{
    struct work *work = &operation->work;
    struct step *step = &work->step;
    uint64_t rows = 0;
    if (work->uneven.blocks)
        return blocks_result(operation);
    if (operation->kind == SCATTER_OBJECT)
        return unpickled((struct piece){step->target, step->block});
    if (operation->kind > ALLTOALLV || step->movement == ALLTOALL)
        return by_rank(operation, operation->kind > ALLTOALLV ? as_object : as_array);
    for (int peer = 0; peer < (step->receives ? operation->engine->core.address.size : 1); peer++)
        rows += work->uneven.received[peer];
    return wrap_result(work->learned ? work->learned : operation->row, &rows, 0, &step->target);
}

RARE static PyObject *raise_misfit(Operation *operation)
{
    const struct half *receive = &operation->work.message.receive;
    const struct note *note = operation->work.learned;
    PyObject *error =
        PyObject_CallMethod(operation->engine->adapter, "misfit", "OiiNNO",
                            PyTuple_GET_ITEM(hooks.kinds, operation->shown_kind), receive->peer,
                            receive->flags & IS_OBJECT, dtype_in(note),
                            PyArray_IntTupleFromIntp(note->ndim, note->shape), operation->out);
    if (error)
        raise_error(error);
    Py_XDECREF(error);
    return NULL;
}

static PyObject *bare_result(Operation *operation)
{
    struct work *work = &operation->work;
    if (operation->kind == PROBE)
        return probe_result(operation);
    if (work->form == MESSAGE && work->message.is_misfit)
        return raise_misfit(operation);
    if (operation->finish && !operation->finish(operation))
        return NULL;
    if (work->has_out) {
        if (operation->scratch && PyArray_CopyInto((PyArrayObject *)operation->out,
                                                   (PyArrayObject *)operation->scratch) < 0)
            return NULL;
        return Py_NewRef(operation->given_out);
    }
    if (work->form == MANY)
        return many_result(operation);
    if (work->owns_target && work->form == UNEVEN)
        return of_uneven(operation);
    if (work->owns_target &&
        (operation->kind == BROADCAST_OBJECT || operation->kind == RECV_OBJECT))
        return unpickled((struct piece){work->step.target, note_payload(work->learned)});
    if (work->owns_target)
        return wrap_result(work->learned, NULL, 0, &work->step.target);
    if (operation->result && operation->kind < GATHERV && is_number(operation->x))
        return PyArray_Return((PyArrayObject *)Py_NewRef(operation->result));
    return Py_NewRef(operation->result ? operation->result : Py_None);
}

PyObject *make_result(Operation *operation)
{
    struct work *work = &operation->work;
    PyObject *result = bare_result(operation);
    if (!result || !operation->with_details || !(work->has_out || work->owns_target))
        return result;
    return Py_BuildValue("NN", result,
                         work->form == MESSAGE ? PyLong_FromLong(work->message.receive.peer)
                                               : by_rank(operation, as_count));
}
