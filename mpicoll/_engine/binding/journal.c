/* The flight recorder: a ring of a group's last calls, which history.py describes. */
#include "binding.h"

#include <time.h>

/* The precise clock would add a tenth to a small call. */
int64_t coarse_now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void replace(PyObject **field, PyObject *value)
{
    if (*field != value)
        Py_XSETREF(*field, Py_XNewRef(value));
}

void journal_begin(Operation *operation, const struct array *shown, PyObject *details)
{
    Engine *engine = operation->engine;
    const struct work *work = &operation->work;
    struct record *record =
        &engine->journal[(operation->serial = ++engine->serial) % JOURNAL_LENGTH];
    record->serial = operation->serial;
    record->number = work->number ? work->number : engine->core.issued + work->is_collective;
    record->started = operation->started;
    record->kind = operation->shown_kind;
    record->op = operation->op;
    record->root = work->step.root;
    record->dst = operation->dst, record->src = operation->src, record->tag = operation->tag;
    record->axis = operation->axis, record->to_axis = operation->to_axis;
    record->has_ended = false;
    record->ndim = shown->ndim;
    record->element = shown->element;
    for (int axis = 0; axis < shown->ndim && axis < OWN_DIMS; axis++)
        record->shape[axis] = shown->shape[axis];
    PyObject *dtype = shown->ndim < 0 ? NULL : (PyObject *)shown->dtype;
    if (record->dtype != dtype) { /* The lock may be held, and a dtype may own any object. */
        operation->old_dtype = record->dtype;
        record->dtype = Py_XNewRef(dtype);
    }
    replace(&record->label, operation->label);
    replace(&record->error, NULL);
    replace(&record->details, details);
}

void journal_end(Operation *operation, PyObject *error_text)
{
    struct record *record = &operation->engine->journal[operation->serial % JOURNAL_LENGTH];
    if (operation->serial && record->serial == operation->serial) {
        record->has_ended = true;
        replace(&record->error, error_text);
    }
}

static PyObject *as_peer(int peer)
{
    return peer == NO_PEER ? Py_NewRef(Py_None)
           : peer == ANY_PEER ? Py_NewRef(hooks.any_source) : PyLong_FromLong(peer);
}

static PyObject *as_tag(int tag)
{
    return tag == ANY_TAG ? Py_NewRef(hooks.any_tag) : PyLong_FromLong(tag);
}

static PyObject *details_of(const struct record *record)
{
    bool has_array = record->ndim >= 0, has_shape = has_array && record->ndim <= OWN_DIMS;
    PyObject *dtype = record->dtype ? Py_NewRef(record->dtype)
                      : has_array   ? PyLong_FromLong(record->element)
                      : record->ndim == NO_ARRAY ? Py_NewRef(Py_None)
                      : record->ndim == A_DICT   ? PyUnicode_FromString("dict")
                      : PyUnicode_FromString(record->ndim == A_LIST ? "list" : "tuple");
    return Py_BuildValue("NNOiNNN(ii)", dtype,
                         has_shape ? PyArray_IntTupleFromIntp(record->ndim, record->shape)
                                   : Py_NewRef(Py_None),
                         PyTuple_GET_ITEM(hooks.op_names, record->op), record->root,
                         as_peer(record->dst), as_peer(record->src), as_tag(record->tag),
                         record->axis, record->to_axis);
}

PyObject *journal_entry(const struct record *live)
{
    /* Making objects may run the collector, and so let in a thread that makes further calls. */
    struct record record = *live;
    PyObject *held[] = {record.dtype, record.label, record.details, record.error};
    for (int index = 0; index < 4; index++)
        Py_XINCREF(held[index]);
    PyObject *entry = Py_BuildValue(
        "KKONOdOO", record.serial, record.number, PyTuple_GET_ITEM(hooks.kinds, record.kind),
        record.details ? Py_NewRef(record.details) : details_of(&record), record.label,
        (double)record.started * 1e-9, record.has_ended ? Py_True : Py_False,
        record.error ? record.error : Py_None);
    for (int index = 0; index < 4; index++)
        Py_XDECREF(held[index]);
    return entry;
}

PyObject *journal_read(Engine *engine, UNUSED PyObject *nothing)
{
    PyObject *list = PyList_New(0);
    for (int index = 0; list && index < JOURNAL_LENGTH; index++) {
        if (!engine->journal[index].serial)
            continue;
        PyObject *entry = journal_entry(&engine->journal[index]);
        if (!entry || PyList_Append(list, entry) < 0)
            Py_CLEAR(list);
        Py_XDECREF(entry);
    }
    return list;
}

void journal_clear(Engine *engine)
{
    for (struct record *record = engine->journal; record < engine->journal + JOURNAL_LENGTH;
         record++) {
        record->serial = 0;
        Py_CLEAR(record->dtype);
        Py_CLEAR(record->label);
        Py_CLEAR(record->details);
        Py_CLEAR(record->error);
    }
}
