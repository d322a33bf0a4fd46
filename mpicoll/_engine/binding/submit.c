/* The road of every call: describe it, or let Python adapt it; then queue its work. */
#include "binding.h"

/* A program that never has to wait still reads goodbyes this often. */
enum { LOOK = 5 * MILLISECOND };
/* Python's part of a call gets this many turns before a nonblocking call returns. */
enum { FIRST_TURNS = 8 };

enum { CALL_FIELDS = sizeof(struct call) / sizeof(PyObject *) };

static PyObject *zero;

/* The fields that `args` leaves away have Call's defaults. Returns the kind, or -1. */
static int read_call(struct call *call, PyObject *const *args, Py_ssize_t nargs)
{
    bool has_kind = nargs >= 1 && nargs <= 1 + CALL_FIELDS && PyLong_Check(args[0]);
    long kind = has_kind ? count_in(args[0]) : -1;
    if (kind < 0 || kind > SUBGROUP || (!zero && !(zero = PyLong_FromLong(0)))) {
        PyErr_SetString(PyExc_TypeError, "expected the fields of a Call");
        return -1;
    }
#define FIELD(index, otherwise) (nargs > index ? args[index] : otherwise)
    *call = (struct call){FIELD(1, Py_None), FIELD(2, Py_None), FIELD(3, Py_None), FIELD(4, zero),
                          FIELD(5, Py_None), FIELD(6, Py_None), FIELD(7, Py_None), FIELD(8, zero),
                          FIELD(9, Py_False), FIELD(10, zero)};
    return (int)kind;
}

RARE static void *refuse(Engine *self, int kind)
{
    PyObject *unexpected = PyObject_CallMethod(self->supervisor, "refuse", "O",
                                               PyTuple_GET_ITEM(hooks.kinds, kind));
    if (unexpected)
        PyErr_SetString(PyExc_SystemError, "a stopped engine took a call");
    Py_XDECREF(unexpected);
    return NULL;
}

RARE static void *refuse_second_thread(Engine *self, int kind)
{
    is_inside = true;
    PyObject *done = PyObject_CallMethod(self->supervisor, "break_for_threads", NULL);
    is_inside = false;
    Py_XDECREF(done);
    return done ? refuse(self, kind) : NULL;
}

/* Of an operation that was never queued. The error that is set stays. */
RARE static void *discard(Operation *operation)
{
    if (operation->task) {
        PyObject *error = take_error();
        Py_XDECREF(PyObject_CallMethod(operation->task, "discard", NULL));
        PyErr_Clear();
        raise_error(error);
        Py_DECREF(error);
    }
    Py_DECREF(operation);
    return NULL;
}

static bool describe_adapted(Operation *operation, PyObject *const *args, Py_ssize_t nargs)
{
    struct call call;
    struct array shown;
    operation->is_adapted = true;
    if ((operation->kind = read_call(&call, args, nargs)) >= 0 &&
        describe(operation, &call, &shown))
        return true;
    if (!PyErr_Occurred())
        PyErr_NoMemory();
    return false;
}

/* `*details` is what the history shows of the call as it was given. */
RARE static Operation *adapt(Engine *self, int kind, bool is_blocking, PyObject *const *args,
                        Py_ssize_t nargs, PyObject **details)
{
    PyObject *fault = PyErr_Occurred() ? take_error() : Py_NewRef(Py_None);
    PyObject *given = PyTuple_New(nargs), *call, *adapted = NULL;
    Operation *operation = given ? operation_new(self, kind) : NULL;
    for (Py_ssize_t index = 0; given && index < nargs; index++)
        PyTuple_SET_ITEM(given, index, Py_NewRef(args[index]));
    if (operation) {
        operation->is_blocking = is_blocking;
        operation->started = coarse_now_ns();
        operation->work.is_urgent = true;
        adapted = PyObject_CallMethod(self->adapter, "adapt", "OOO", operation, given, fault);
    }
    bool is_ready = adapted && PyArg_ParseTuple(adapted, "OiO", &call, &operation->origin, details);
    if (is_ready && call == Py_None)
        operation->work.form = PROGRAM;
    else if (is_ready)
        is_ready = describe_adapted(operation, PySequence_Fast_ITEMS(call), Py_SIZE(call));
    *details = is_ready ? Py_NewRef(*details) : NULL;
    Py_XDECREF(adapted);
    Py_XDECREF(given);
    Py_DECREF(fault);
    return is_ready || !operation ? operation : discard(operation);
}

RARE static bool trace(Operation *operation)
{
    Engine *self = operation->engine;
    is_inside = true;
    operation->trace_id =
        PyObject_CallMethod(self->tracer, "begin", "(N)",
                            journal_entry(&self->journal[operation->serial % JOURNAL_LENGTH]));
    is_inside = false;
    return operation->trace_id;
}

/* Takes the lock, and leaves it to the caller. False if the engine has stopped meanwhile. */
static bool enqueue(Operation *operation)
{
    struct engine *core = &operation->engine->core;
    lock();
    bool is_open = !core->is_stopped;
    if (is_open) {
        Py_INCREF(operation);
        core->last_kind = operation->work.is_inner ? core->last_kind : operation->kind;
        if (operation->launches)
            launches_enlist(operation);
        engine_submit(core, &operation->work);
        if (core->unclaimed && operation->is_blocking && operation->work.form == MESSAGE)
            message_insist(core, &operation->work);
    }
    /* A message that only has to be posted leaves the look for others to its wait. */
    if (operation->work.form != MESSAGE || operation->is_blocking) {
        hub_poll(&hub, may_call_mpi());
        count_up(&progress.visits);
    }
    return is_open;
}

RARE static bool look_around(Engine *self)
{
    is_inside = true;
    int served = serve(true);
    is_inside = false;
    if (served < 0)
        interrupt(self);
    return served >= 0;
}

/* An operation comes back with the lock held. */
static Operation *submit(Engine *self, PyObject *const *args, Py_ssize_t nargs, bool is_blocking,
                         bool *has_entered)
{
    struct call call;
    int kind = read_call(&call, args, nargs);
    int64_t now = coarse_now_ns();
    if (kind < 0 || (!self->is_forked && !may_enter(self)) ||
        (now > looked_at + LOOK && !self->is_halted && !look_around(self)))
        return NULL;
    if (self->is_halted)
        return refuse(self, kind);
    /* A callback's calls follow from earlier ones, on whichever thread it runs. */
    if (kind < SEND && !callback_depth) {
        if ((*has_entered = !self->caller || (self->awaited && self->awaited->has_ended)))
            self->caller = this_thread(), self->awaited = NULL;
        else if (self->caller != this_thread())
            return refuse_second_thread(self, kind);
    }
    Operation *operation = operation_new(self, kind);
    if (!operation)
        return NULL;
    struct array shown;
    PyObject *details = NULL;
    shown.ndim = NO_ARRAY;
    operation->is_blocking = is_blocking;
    operation->started = now;
    if (!describe(operation, &call, &shown) || !note_writes(operation)) {
        PyObject *fault = PyErr_Occurred() ? take_error() : NULL;
        Py_DECREF(operation);
        if (fault)
            raise_error(fault);
        Py_XDECREF(fault);
        shown.ndim = NO_ARRAY;
        if (!(operation = adapt(self, kind, is_blocking, args, nargs, &details)))
            return NULL;
    }
    operation->thread = (unsigned long)pthread_self();
    if (operation->work.form == MESSAGE) {
        operation->dst = operation->work.message.send.peer;
        operation->src = operation->work.message.receive.peer;
        operation->tag = operation->work.message.send.tag;
    }
    /* A trace has the call before any peer can. Else it is noted while its post is on its way. */
    bool is_traced = self->tracer && !operation->is_poll;
    if (is_traced)
        journal_begin(operation, &shown, details);
    Py_XDECREF(is_traced ? details : NULL);
    if (is_traced && !trace(operation))
        return discard(operation);
    bool is_queued = enqueue(operation);
    if (is_queued && !is_traced && !operation->is_poll)
        journal_begin(operation, &shown, details);
    Py_XDECREF(is_traced ? NULL : details);
    if (is_queued)
        return operation;
    unlock();
    refuse(self, kind);
    return discard(operation);
}

STRAIGHT PyObject *engine_run(Engine *self, PyObject *const *args, Py_ssize_t nargs)
{
    bool has_entered = false;
    Operation *operation = submit(self, args, nargs, true, &has_entered);
    struct goal goal = {self, operation, .has_polled = true};
    int outcome = !operation             ? -1
                  : operation->has_limit ? wait_for_probe(operation)
                                         : wait_for(&goal, -1);
    if (has_entered)
        self->caller = NULL;
    if (!operation)
        return NULL;
    PyObject *result = NULL;
    operation->is_blocking = false; /* if it was cut short, any thread may now conclude it */
    if (outcome > 0) {
        if (operation->error)
            raise_error(operation->error);
        else
            result = Py_NewRef(operation->result);
    }
    Py_DECREF(operation);
    return result;
}

STRAIGHT PyObject *engine_start(Engine *self, PyObject *const *args, Py_ssize_t nargs)
{
    bool has_entered = false;
    Operation *operation = submit(self, args, nargs, false, &has_entered);
    if (has_entered)
        self->caller = NULL;
    if (!operation)
        return NULL;
    take_reports();
    unlock();
    is_inside = true;
    int served = serve(false);
    for (int turn = 0; served > 0 && progress.held && turn < FIRST_TURNS; turn++)
        served = serve(false);
    is_inside = false;
    if (served >= 0 && operation->launches && launches_are_prompt(operation))
        served = await_operation(operation, -1, true, false);
    PyObject *handle = served < 0 || run_callbacks(false) < 0 ? NULL : handle_new(operation);
    if (!handle)
        interrupt(self);
    leave_engine();
    Py_DECREF(operation);
    return handle;
}

static Operation *inner_operation(Engine *self, int kind)
{
    Operation *operation = operation_new(self, kind);
    if (operation) {
        operation->work.is_inner = operation->work.is_urgent = true;
        operation->label_key = 0;
        operation->timeout = 0;
        operation->is_warned = true;
    }
    return operation;
}

/* On a stopped engine it stays pending, as the held operation is about to be failed. */
static PyObject *enqueue_inner(Operation *operation, bool is_described)
{
    if (!is_described) {
        Py_DECREF(operation);
        return NULL;
    }
    enqueue(operation);
    unlock();
    return (PyObject *)operation;
}

PyObject *engine_step(Engine *self, PyObject *const *args, Py_ssize_t nargs)
{
    struct call call;
    int kind = nargs > 2 ? read_call(&call, args + 2, nargs - 2) : read_call(&call, args, 0);
    Operation *operation = kind < 0 ? NULL : inner_operation(self, kind);
    if (!operation)
        return NULL;
    operation->shown_kind = (int)PyLong_AsLong(args[0]);
    int origin = (int)PyLong_AsLong(args[1]); /* below 0 for an envelope */
    operation->origin = origin < 0 ? ORIGIN_NUMPY : origin;
    bool is_described = describe_adapted(operation, args + 2, nargs - 2);
    if (is_described && origin < 0)
        operation->work.message.send.flags |= IS_ENVELOPE;
    return enqueue_inner(operation, is_described);
}

PyObject *engine_meet(Engine *self, PyObject *args)
{
    unsigned long long label_key, key;
    int kind, op, root;
    unsigned short flags;
    if (!PyArg_ParseTuple(args, "KiiiKH", &label_key, &kind, &op, &root, &key, &flags))
        return NULL;
    Operation *operation = inner_operation(self, kind);
    if (!operation)
        return NULL;
    operation->work.form = MEETING;
    operation->work.signature = (struct signature){0, call_key(label_key, kind, op, root), key,
                                                   flags | IN_PYTHON};
    return enqueue_inner(operation, true);
}

static bool read_transfer(Operation *operation, struct transfer_by_mpi *transfer, PyObject *item)
{
    PyObject *buffer;
    int sends;
    if (!PyArg_ParseTuple(item, "piO", &sends, &transfer->peer, &buffer))
        return false;
    PyObject *view = PyMemoryView_FromObject(buffer);
    if (!operation_keep(operation, view))
        return false;
    const Py_buffer *bytes = PyMemoryView_GET_BUFFER(view);
    transfer->piece = (struct piece){bytes->buf, (size_t)bytes->len};
    transfer->sends = sends;
    if (transfer->peer >= 0 && transfer->peer < operation->engine->core.address.size &&
        bytes->len <= INT_MAX && (sends || !bytes->readonly) && PyBuffer_IsContiguous(bytes, 'C'))
        return true;
    PyErr_SetString(PyExc_ValueError, "expected a peer, and a contiguous buffer below 2 GiB");
    return false;
}

PyObject *engine_trade(Engine *self, PyObject *args)
{
    PyObject *items;
    int kind, tag;
    if (!PyArg_ParseTuple(args, "iO!i", &kind, &PyTuple_Type, &items, &tag))
        return NULL;
    Operation *operation = inner_operation(self, kind);
    if (!operation)
        return NULL;
    struct work *work = &operation->work;
    work->form = TRADE;
    work->is_collective = false;
    work->trade.tag = tag;
    work->trade.count = (size_t)PyTuple_GET_SIZE(items);
    work->trade.transfers =
        operation_allocate(operation, work->trade.count * sizeof *work->trade.transfers);
    bool is_described = work->trade.transfers || PyErr_NoMemory();
    for (size_t index = 0; is_described && index < work->trade.count; index++)
        is_described = read_transfer(operation, &work->trade.transfers[index],
                                     PyTuple_GET_ITEM(items, (Py_ssize_t)index));
    return enqueue_inner(operation, is_described);
}
