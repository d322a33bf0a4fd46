/* The fast path of a fused call: its vote, and then each bundle. As in direct.c, it posts what the
 * general path would, and hands a step that does not end promptly to `resume`. */
#include "batch.h"

struct fused {
    PyArrayObject *ballot, *tally, *bucket;
    PyObject *steps, *table, *resume;
};

/* Fills in the step, and packs its bucket. `*indices` are its rows. False on an error. */
static bool load(Channel *self, const struct fused *call, Py_ssize_t number, PyObject **indices)
{
    struct step *step = &self->channel.step;
    PyObject *signature;
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(call->steps, number), "O!O!", &PyTuple_Type, &signature,
                          &PyTuple_Type, indices) ||
        !read_signature(self, step, self->label_key, signature))
        return false;
    bool sends = step->movement != BROADCAST || step->root == self->channel.rank;
    struct row whole = {PyArray_BYTES(call->ballot), PyArray_BYTES(call->tally),
                        (size_t)PyArray_NBYTES(call->ballot)};
    const struct row *row = &whole;
    if (PyTuple_GET_SIZE(*indices) == 1) {
        row = row_at(call->table, PyTuple_GET_ITEM(*indices, 0));
    } else if (number > 0) {
        Py_ssize_t bytes = copy_rows(call->table, *indices, call->bucket, sends ? PACK : COUNT);
        whole.source = whole.target = PyArray_BYTES(call->bucket);
        whole.bytes = (size_t)bytes;
        row = bytes < 0 ? NULL : row;
    }
    if (!row)
        return false;
    step->source = sends ? row->source : NULL;
    step->target = row->target;
    step->block = row->bytes;
    return true;
}

static bool is_unanimous(const struct fused *call)
{
    return !memcmp(PyArray_BYTES(call->ballot), PyArray_BYTES(call->tally),
                   (size_t)PyArray_NBYTES(call->ballot));
}

/* Returns the number of the step that is left to `resume`; their count if none; -1 on an error. */
static Py_ssize_t run_steps(Channel *self, const struct fused *call)
{
    Py_ssize_t count = PyTuple_GET_SIZE(call->steps);
    int64_t start = now_ns();
    for (Py_ssize_t number = 0; number < count; number++) {
        PyObject *indices;
        if (!load(self, call, number, &indices))
            return -1;
        channel_begin(&self->channel);
        if (run_briefly(self) != DONE)
            return number;
        bool must_stop = channel_is_broken(&self->channel) || now_ns() - start > TURN_NS;
        if ((number == 0 && !is_unanimous(call)) || (must_stop && number + 1 < count)) {
            self->is_over = true;
            return number;
        }
        if (PyTuple_GET_SIZE(indices) > 1 &&
            copy_rows(call->table, indices, call->bucket, UNPACK) < 0)
            return -1;
    }
    return count;
}

PyObject *direct_call_many(Channel *self, PyObject *args)
{
    struct fused call;
    if (!PyArg_ParseTuple(args, "O!O!O!SO!O", &PyArray_Type, &call.ballot, &PyArray_Type,
                          &call.tally, &PyTuple_Type, &call.steps, &call.table, &PyArray_Type,
                          &call.bucket, &call.resume))
        return NULL;
    if (!self->general || !may_start(self))
        Py_RETURN_FALSE;
    self->busy = true;
    self->issued++;
    Py_ssize_t number = run_steps(self, &call);
    if (number == PyTuple_GET_SIZE(call.steps)) {
        self->busy = false;
        Py_RETURN_TRUE;
    }
    PyObject *resumed = number < 0 ? NULL : PyObject_CallFunction(call.resume, "n", number);
    if (!resumed && self->busy)
        report_interruption(self);
    Py_XDECREF(resumed);
    return resumed ? Py_NewRef(Py_True) : NULL;
}
