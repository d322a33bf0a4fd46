/* A work as a Python object. While it is pending the engine owns a reference to it, so neither a
 * signal nor a dropped handle can free its buffers. */
#include "binding.h"

RARE PyObject *take_error(void)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback)
        PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

RARE void raise_error(PyObject *error)
{
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), Py_NewRef(error), PyException_GetTraceback(error));
}

/* Operations are too large for Python's own quick allocator. */
static Operation *spares[32];
static size_t spare_count;

Operation *operation_new(Engine *engine, int kind)
{
    Operation *self =
        spare_count ? (Operation *)PyObject_Init((PyObject *)spares[--spare_count], &OperationType)
                    : PyObject_GC_New(Operation, &OperationType);
    if (!self)
        return NULL;
    /* Volatile, or the compiler would use `rep stos`, which is slow to start. */
    static volatile size_t bytes = offsetof(Operation, room) - offsetof(Operation, work);
    memset(&self->work, 0, bytes);
    self->kind = self->shown_kind = kind;
    self->work.is_collective = kind < SEND;
    if (engine) {
        self->engine = (Engine *)Py_NewRef(engine);
        self->label = Py_NewRef(engine->label);
        self->label_key = engine->label_key;
        self->timeout = engine->timeout;
    }
    return self;
}

bool operation_keep(Operation *self, PyObject *object)
{
    if (!object)
        return false;
    for (int index = 0; index < INLINE_REFERENCES; index++) {
        if (!self->references[index]) {
            self->references[index] = object;
            return true;
        }
    }
    bool is_kept = (self->more_references || (self->more_references = PyList_New(0))) &&
                   PyList_Append(self->more_references, object) == 0;
    Py_DECREF(object);
    return is_kept;
}

void *operation_allocate(Operation *self, size_t bytes)
{
    bytes = round_up(bytes, 16);
    if (self->room_used + bytes <= INLINE_ROOM) {
        self->room_used += bytes;
        char *memory = self->room + self->room_used - bytes;
        return bytes == 16 ? memset(memory, 0, 16) : memset(memory, 0, bytes); /* most notes */
    }
    void **block = PyMem_Calloc(1, 16 + bytes);
    if (!block)
        return NULL;
    *block = self->blocks;
    self->blocks = block;
    return (char *)block + 16;
}

/* Only an operation with an error or a callback can be in a cycle, and tracking is not free. */
void operation_track(Operation *self)
{
    if (!self->is_tracked)
        PyObject_GC_Track(self);
    self->is_tracked = true;
}

/* Lets go of all but the outcome. */
void operation_release(Operation *self)
{
    if (self->engine)
        work_free(&self->work, self->engine->core.address.size);
    for (void **block; (block = self->blocks); PyMem_Free(block))
        self->blocks = *block;
    Py_CLEAR(self->x);
    Py_CLEAR(self->out);
    Py_CLEAR(self->given_out);
    Py_CLEAR(self->counts);
    Py_CLEAR(self->given_dst);
    Py_CLEAR(self->scratch);
    Py_CLEAR(self->old_dtype);
    Py_CLEAR(self->task);
    Py_CLEAR(self->receive);
    for (int index = 0; index < INLINE_REFERENCES && self->references[index]; index++)
        Py_CLEAR(self->references[index]);
    Py_CLEAR(self->more_references);
}

RARE void operation_log_if_unseen(Operation *self)
{
    bool is_lost = self->has_lapsed && !self->is_followed;
    if (!self->is_dropped || !self->is_done || !(self->error || is_lost) ||
        (self->excused && PyErr_GivenExceptionMatches(self->error, self->excused)))
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *logged =
        self->error ? PyObject_CallOneArg(hooks.log_unseen, self->error)
                    : PyObject_CallFunction(hooks.log_unseen, "s",
                                            "its message came after its wait had timed out, and "
                                            "is lost. Wait for a receive before you drop it");
    if (!logged)
        PyErr_WriteUnraisable(hooks.log_unseen);
    Py_XDECREF(logged);
    PyErr_Restore(type, value, traceback);
}

static int traverse(Operation *self, visitproc visit, void *arg)
{
    Py_VISIT(self->engine);
    Py_VISIT(self->result);
    Py_VISIT(self->error);
    Py_VISIT(self->callbacks);
    return 0;
}

static int clear(Operation *self)
{
    Py_CLEAR(self->result);
    Py_CLEAR(self->error);
    Py_CLEAR(self->callbacks);
    return 0;
}

STRAIGHT static void dealloc(Operation *self)
{
    if (self->is_tracked)
        PyObject_GC_UnTrack(self);
    if (!self->is_done) /* else it has been released */
        operation_release(self);
    clear(self);
    Py_XDECREF(self->label);
    Py_XDECREF(self->task);
    Py_XDECREF(self->launches);
    Py_XDECREF(self->trace_id);
    Py_XDECREF(self->envelope);
    Py_XDECREF(self->excused);
    Py_XDECREF(self->engine);
    if (spare_count < sizeof spares / sizeof *spares)
        spares[spare_count++] = self;
    else
        PyObject_GC_Del(self);
}

static PyObject *end_if(Operation *self, bool withdraws, PyObject *result, PyObject *error)
{
    struct engine *core = &self->engine->core;
    struct work *work = &self->work;
    lock();
    bool may_end =
        work->state != ENDED && (withdraws ? !core->is_stopped && message_withdraw(core, work)
                                           : core->is_stopped || work->state == HELD);
    if (may_end && !withdraws)
        work_end(core, work);
    unlock();
    if (!may_end)
        Py_RETURN_FALSE;
    self->is_answered = true;
    if (error != Py_None) {
        Py_XSETREF(self->error, Py_NewRef(error));
        operation_track(self);
    } else {
        /* Python was handed a copy of the caller's container. */
        PyObject *shown = result == self->out && result != Py_None ? self->given_out : result;
        Py_XSETREF(self->result, Py_NewRef(shown));
    }
    Py_RETURN_TRUE;
}

static PyObject *end(Operation *self, PyObject *args)
{
    PyObject *result, *error;
    return PyArg_ParseTuple(args, "OO", &result, &error) ? end_if(self, false, result, error)
                                                         : NULL;
}

static PyObject *withdraw(Operation *self, PyObject *error)
{
    return end_if(self, true, Py_None, error);
}

static int await_end(Operation *self, PyObject *timeout, bool is_launch_enough)
{
    double seconds = timeout == Py_None ? -1 : PyFloat_AsDouble(timeout);
    if (timeout != Py_None && !(seconds >= 0)) {
        if (!PyErr_Occurred())
            PyErr_Format(PyExc_ValueError, "timeout must be None or at least 0 seconds; got %R",
                         timeout);
        return -1;
    }
    if (self->is_done) {
        self->has_lapsed = false;
        return 1;
    }
    if (self->engine->is_forked) {
        Py_XDECREF(PyObject_CallMethod(self->engine->supervisor, "refuse", "O",
                                       PyTuple_GET_ITEM(hooks.kinds, self->kind)));
        return -1;
    }
    if (!may_enter(self->engine))
        return -1;
    return await_operation(self, seconds, is_launch_enough, false);
}

static PyObject *wait(Operation *self, PyObject *timeout)
{
    int outcome = await_end(self, timeout, false);
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

static PyObject *poll(Operation *self, UNUSED PyObject *nothing)
{
    if (!self->is_done && !is_inside && !self->engine->is_forked &&
        (!may_enter(self->engine) || await_operation(self, 0, false, true) < 0))
        return NULL;
    self->has_lapsed &= !self->is_done;
    return PyBool_FromLong(self->is_done);
}

static PyObject *insist(Operation *self, PyObject *claims)
{
    if (!self->is_done && !self->engine->is_forked)
        operation_insist(self, claims == Py_True);
    Py_RETURN_NONE;
}

static PyObject *add_callback(Operation *self, PyObject *callback)
{
    if (self->is_done)
        Py_RETURN_FALSE;
    if (!self->callbacks) {
        PyObject *list = PyList_New(0); /* which may run the collector, and so other threads */
        if (!list || self->is_done || self->callbacks) {
            Py_XDECREF(list);
            return list ? add_callback(self, callback) : NULL;
        }
        self->callbacks = list;
    }
    if (PyList_Append(self->callbacks, callback) < 0)
        return NULL;
    operation_track(self);
    self->work.is_urgent = true;
    Py_RETURN_TRUE;
}

static PyObject *get_kind(Operation *self, UNUSED void *closure)
{
    return Py_NewRef(PyTuple_GET_ITEM(hooks.kinds, self->shown_kind));
}

static PyObject *get_done(Operation *self, UNUSED void *closure)
{
    return PyBool_FromLong(self->is_done);
}

static PyObject *get_started(Operation *self, UNUSED void *closure)
{
    struct timespec tick; /* by which the coarse clock lags, so that no deadline comes early */
    clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
    return PyFloat_FromDouble((double)(self->started + tick.tv_nsec) * 1e-9);
}

static PyObject *get_waits(Operation *self, UNUSED void *closure)
{
    return Py_BuildValue("dd", (double)self->waited * 1e-9, (double)self->awaited_at * 1e-9);
}

static PyObject *get_timeout(Operation *self, UNUSED void *closure)
{
    return self->timeout > 0 ? PyFloat_FromDouble(self->timeout) : Py_NewRef(Py_None);
}

static PyObject *or_none(PyObject *object) { return object ? object : Py_None; }

static PyObject *get_call(Operation *self, UNUSED void *closure)
{
    bool has_op = self->work.is_collective && is_reduction(self->work.step.movement);
    return Py_BuildValue("OOOOiOOOiOi", PyTuple_GET_ITEM(hooks.kinds, self->kind), or_none(self->x),
                         or_none(self->out),
                         has_op ? PyTuple_GET_ITEM(hooks.op_names, self->op) : Py_None,
                         self->work.step.root, or_none(self->counts), or_none(self->given_dst),
                         Py_None, 0, self->with_details ? Py_True : Py_False, self->axis);
}

static PyObject *get_transfers(Operation *self, UNUSED void *closure)
{
    const struct work *work = &self->work;
    struct half halves[2] = {{.stage = ABSENT}, {.stage = ABSENT}};
    size_t settled = 0, count = 0;
    lock();
    if (work->form == MESSAGE)
        halves[0] = work->message.send, halves[1] = work->message.receive;
    if (work->form == TRADE && work->state != ENDED)
        settled = work->trade.settled, count = work->trade.count;
    unlock();
    PyObject *list = PyList_New(0);
    for (size_t index = 0; list && index < 2 + count - settled; index++) {
        const struct half *half = index < 2 ? &halves[index] : NULL;
        if (half ? half->stage == ABSENT || half->peer == NO_PEER : self->is_concluded)
            continue;
        PyObject *item =
            half ? Py_BuildValue("iiLii", half->peer, half->tag,
                                 index ? -1 : (long long)half->number,
                                 half->stage != (index ? WAITING : OFFERED),
                                 half->stage == COMPLETE)
                 : Py_BuildValue("iiLii", work->trade.transfers[settled + index - 2].peer, -1, -1LL,
                                 true, false);
        if (!item || PyList_Append(list, item) < 0)
            Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

#define MEMBER(name, type, field, flags) {name, type, offsetof(Operation, field), flags, NULL}

PyTypeObject OperationType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mpicoll._engine._native.Operation",
    .tp_basicsize = sizeof(Operation),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_traverse = (traverseproc)traverse,
    .tp_clear = (inquiry)clear,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("end", end, METH_VARARGS),
        METHOD("withdraw", withdraw, METH_O),
        METHOD("wait", wait, METH_O),
        METHOD("poll", poll, METH_NOARGS),
        METHOD("insist", insist, METH_O),
        METHOD("add_callback", add_callback, METH_O),
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"kind", (getter)get_kind}, {"done", (getter)get_done}, {"started", (getter)get_started},
        {"timeout", (getter)get_timeout}, {"call", (getter)get_call},
        {"transfers", (getter)get_transfers}, {"envelope", (getter)read_envelope},
        {"waits", (getter)get_waits}, {0},
    },
    .tp_members = (PyMemberDef[]){
        MEMBER("engine", T_OBJECT, engine, READONLY),
        MEMBER("number", T_ULONGLONG, work.number, READONLY),
        MEMBER("met", T_USHORT, work.met, READONLY),
        MEMBER("lacks_memory", T_BOOL, work.lacks_memory, READONLY),
        MEMBER("is_inner", T_BOOL, work.is_inner, READONLY),
        MEMBER("is_blocking", T_BOOL, is_blocking, READONLY),
        MEMBER("is_blocked", T_BOOL, is_blocked, READONLY),
        MEMBER("is_dropped", T_BOOL, is_dropped, READONLY),
        MEMBER("has_lapsed", T_BOOL, has_lapsed, READONLY),
        MEMBER("has_limit", T_BOOL, has_limit, READONLY),
        MEMBER("callbacks", T_OBJECT, callbacks, READONLY),
        MEMBER("asks", T_UINT, asks, READONLY),
        MEMBER("is_followed", T_BOOL, is_followed, 0),
        MEMBER("receive", T_OBJECT, receive, 0),
        MEMBER("thread", T_ULONG, thread, READONLY),
        MEMBER("label", T_OBJECT, label, READONLY),
        MEMBER("label_key", T_ULONGLONG, label_key, READONLY),
        MEMBER("result", T_OBJECT, result, READONLY),
        MEMBER("error", T_OBJECT, error, READONLY),
        MEMBER("launched", T_BOOL, is_launched, READONLY),
        MEMBER("task", T_OBJECT, task, 0),
        MEMBER("launches", T_OBJECT, launches, READONLY),
        MEMBER("warned", T_BOOL, is_warned, 0),
        MEMBER("excused", T_OBJECT, excused, 0),
        {0},
    },
};

PyObject *handle_new(Operation *operation)
{
    PyTypeObject *type = (PyTypeObject *)hooks.work_type;
    Handle *handle = (Handle *)type->tp_alloc(type, 0);
    if (handle) {
        handle->operation = (Operation *)Py_NewRef(operation);
        handle->reports = true;
    }
    return (PyObject *)handle;
}

PyObject *ended_work(UNUSED PyObject *module, PyObject *args)
{
    int kind;
    PyObject *result, *error;
    if (!PyArg_ParseTuple(args, "iOO", &kind, &result, &error))
        return NULL;
    Operation *operation = operation_new(NULL, kind);
    if (!operation)
        return NULL;
    operation->result = Py_NewRef(result);
    operation->error = error == Py_None ? NULL : Py_NewRef(error);
    operation->work.state = ENDED;
    operation->is_done = true;
    operation_track(operation);
    PyObject *handle = handle_new(operation);
    Py_DECREF(operation);
    return handle;
}

static PyObject *handle_settle(Handle *self, PyObject *timeout)
{
    Operation *operation = self->operation;
    int outcome = await_end(operation, timeout, false);
    if (outcome > 0 && operation->launches && !launches_order_streams(operation))
        outcome = -1; /* of a captured call, which no device has run */
    /* An exception that has ended it is one that the program now gets. */
    self->reports &= !operation->is_done;
    if (outcome == 0) {
        PyObject *format = PyUnicode_FromString("%s is still pending after %g s");
        PyObject *values = Py_BuildValue("NO", get_kind(operation, NULL), timeout);
        PyObject *text = format && values ? PyUnicode_Format(format, values) : NULL;
        if (text)
            PyErr_SetObject(PyExc_TimeoutError, text);
        Py_XDECREF(format);
        Py_XDECREF(values);
        Py_XDECREF(text);
    }
    return outcome > 0 ? Py_NewRef(or_none(operation->error)) : NULL;
}

static PyObject *handle_take(Handle *self, PyObject *timeout)
{
    PyObject *error = handle_settle(self, timeout);
    if (error && error != Py_None)
        raise_error(error);
    Py_XDECREF(error);
    return error == Py_None ? Py_NewRef(or_none(self->operation->result)) : NULL;
}

static PyObject *handle_order_stream(Handle *self, UNUSED PyObject *nothing)
{
    bool is_sound =
        await_end(self->operation, Py_None, true) >= 0 && launches_order_streams(self->operation);
    return is_sound ? Py_NewRef(Py_None) : NULL;
}

static PyObject *handle_take_for_stream(Handle *self, UNUSED PyObject *nothing)
{
    PyObject *ordered = handle_order_stream(self, NULL);
    if (!ordered)
        return NULL;
    Py_DECREF(ordered);
    return self->operation->is_done ? handle_take(self, Py_None)
                                    : Py_NewRef(or_none(self->operation->result));
}

static PyObject *handle_create(PyTypeObject *type, PyObject *args, UNUSED PyObject *keywords)
{
    Handle *inner = PyTuple_GET_SIZE(args) ? (Handle *)PyTuple_GET_ITEM(args, 0) : NULL;
    if (!inner || !PyObject_TypeCheck(inner, &HandleType))
        return PyErr_Format(PyExc_TypeError, "a Work comes from a call such as iallreduce");
    Handle *self = (Handle *)type->tp_alloc(type, 0);
    if (self) { /* wrappers hold on to the inner one, so only this shows that the program let go */
        self->operation = (Operation *)Py_NewRef(inner->operation);
        self->reports = inner->reports;
        inner->reports = false;
    }
    return (PyObject *)self;
}

static void handle_finalize(Handle *self)
{
    if (self->reports && !(self->operation->has_lapsed && operation_give_up(self->operation))) {
        self->operation->is_dropped = true;
        operation_log_if_unseen(self->operation);
    }
}

static int handle_traverse(Handle *self, visitproc visit, void *arg)
{
    Py_VISIT(self->operation);
    return 0;
}

static void handle_dealloc(Handle *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->operation);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject HandleType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mpicoll._engine._native.Handle",
    .tp_basicsize = sizeof(Handle),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = handle_create,
    .tp_traverse = (traverseproc)handle_traverse,
    .tp_finalize = (destructor)handle_finalize,
    .tp_dealloc = (destructor)handle_dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("_settle", handle_settle, METH_O),
        METHOD("_take", handle_take, METH_O),
        METHOD("_order_stream", handle_order_stream, METH_NOARGS),
        METHOD("_take_for_stream", handle_take_for_stream, METH_NOARGS),
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"_operation", T_OBJECT, offsetof(Handle, operation), READONLY, NULL},
        {"_reports", T_BOOL, offsetof(Handle, reports), 0, NULL},
        {0},
    },
};
