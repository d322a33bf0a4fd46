/* A halo exchange's work, and what Python needs to explain one that has gone wrong. */
#include "binding.h"

_Static_assert(NPY_MAXDIMS <= MOST_AXES, "a box has room for every axis");

/* It is the first field of the call's `counts`: a Halo of grid_layout.py. */
static const struct halo_table *table_of(const struct call *call)
{
    bool has_fields = PyTuple_Check(call->counts) && Py_SIZE(call->counts);
    PyObject *table = has_fields ? PyTuple_GET_ITEM(call->counts, 0) : Py_None;
    return PyBytes_CheckExact(table) && (size_t)Py_SIZE(table) >= sizeof(struct halo_table)
               ? (const void *)PyBytes_AS_STRING(table)
               : NULL;
}

APART bool describe_halo(Operation *operation, const struct call *call, struct array *x)
{
    struct work *work = &operation->work;
    const struct engine *core = &operation->engine->core;
    const struct halo_table *table = table_of(call);
    if (!table || table->rank != core->address.rank || table->size != core->address.size ||
        !read_in_place(operation, x, call->x) || x->ndim < table->axes)
        return false;
    /* A copy, since the program may give a pending call's array another shape. */
    int64_t *shape = operation_allocate(operation, 2 * (size_t)x->ndim * sizeof *shape);
    if (!shape)
        return false;
    int64_t *strides = shape + x->ndim, packed = (int64_t)x->itemsize;
    for (int axis = x->ndim - 1; axis >= 0; packed *= shape[axis--]) {
        shape[axis] = x->shape[axis];
        strides[axis] = x->dtype ? PyArray_STRIDE((PyArrayObject *)call->x, axis) : packed;
        if (axis < table->axes && shape[axis] != table->words[axis])
            return false;
    }
    /* An inner work has no label, and is given its call's as its tag. */
    uint64_t label_key =
        work->is_inner ? PyLong_AsUnsignedLongLongMask(call->tag) : operation->label_key;
    uint64_t key = mix(mix(table->key, label_key), key_of(x, (int)table->axes));
    work->form = HALO;
    work->has_out = true;
    work->signature.data_key = table->key ? nonzero(key) : 0;
    work->halo.table = table;
    work->halo.field = (struct field){x->data, x->itemsize, (int)table->axes, x->ndim, shape,
                                      strides};
    return true;
}

PyObject *engine_dissenters(Engine *self, UNUSED PyObject *nothing)
{
    uint64_t failures;
    int *ranks = PyMem_Malloc((size_t)self->core.address.size * sizeof *ranks);
    if (!ranks)
        return PyErr_NoMemory();
    lock();
    size_t count = halo_dissenters(&self->core, ranks, &failures);
    unlock();
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t index = 0; list && index < count; index++) {
        PyObject *rank = PyLong_FromLong(ranks[index]);
        if (rank)
            PyList_SET_ITEM(list, (Py_ssize_t)index, rank);
        else
            Py_CLEAR(list);
    }
    PyMem_Free(ranks);
    return Py_BuildValue("NK", list, failures);
}

PyObject *engine_stray_face(Engine *self, UNUSED PyObject *nothing)
{
    uint64_t number;
    lock();
    struct work *turn = self->core.turn;
    int rank = halo_stray(&self->core, turn && operation_of(turn)->kind == FILL_HALO, &number);
    unlock();
    return rank < 0 ? Py_NewRef(Py_None) : Py_BuildValue("iK", rank, number);
}
