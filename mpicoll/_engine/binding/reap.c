/* Takes the works that the engine reports: hands the held ones to Python, and gives those that
 * have ended their results. */
#include "binding.h"

/* Ended, and not yet concluded. */
static Operation *first, **last = &first;
/* Held, and not yet in Python's hands. */
static Operation *first_held, **last_held = &first_held;

/* Failed, with buffers that MPI may yet use. They outlive the interpreter, as MPI does. */
static Operation *abandoned;

/* The error that is set becomes the operation's. If it only happened to strike here, it is also
 * put in `*interruption`. */
RARE static void fail(Operation *operation, PyObject **interruption)
{
    PyObject *error = take_error(), *answer = PyObject_CallOneArg(hooks.is_interruption, error);
    if (!answer)
        Py_XSETREF(*interruption, take_error());
    else if (answer == Py_True)
        Py_XSETREF(*interruption, Py_NewRef(error));
    Py_XDECREF(answer);
    Py_XSETREF(operation->error, error);
    operation_track(operation);
}

static void settle_outcome(Operation *operation, PyObject **interruption)
{
    const struct work *work = &operation->work;
    PyObject *supervisor = operation->engine->supervisor, *result = NULL;
    if (operation->error || operation->is_abandoned ||
        (work->is_inner && (work->form == MEETING || operation->envelope)))
        return;
    if (work->is_suspect && !work->is_inner && !operation->is_answered && supervisor) {
        if (!(result = PyObject_CallMethod(supervisor, "vet", "O", operation))) {
            fail(operation, interruption);
            return;
        }
        Py_DECREF(result);
    }
    if (work->is_inner && work->met & (FAULTY | IN_PYTHON))
        result =
            PyErr_Format(PyExc_MemoryError, "some rank has no memory for the library's records");
    else
        result = operation->is_answered ? Py_NewRef(operation->result) : make_result(operation);
    /* Again, for a graph that was built while the call was pending. */
    if (result && !operation->is_blocking && !note_writes(operation))
        Py_CLEAR(result);
    if (result && operation->task)
        Py_SETREF(result, PyObject_CallMethod(operation->task, "conclude", "(O)", result));
    if (result)
        Py_XSETREF(operation->result, result);
    else
        fail(operation, interruption);
}

static void record_end(Operation *operation, PyObject **interruption)
{
    PyObject *text = operation->error ? PyObject_CallOneArg(hooks.quote, operation->error) : NULL;
    if (operation->error && !text) {
        Py_XSETREF(*interruption, take_error());
        text = PyUnicode_FromString(Py_TYPE(operation->error)->tp_name);
    }
    journal_end(operation, text);
    if (operation->trace_id) {
        PyObject *traced =
            PyObject_CallMethod(operation->engine->tracer, "end", "OLO", operation->trace_id,
                                (long long)operation->work.ended_at, text ? text : Py_None);
        if (!traced)
            Py_XSETREF(*interruption, take_error());
        Py_XDECREF(traced);
    }
    Py_XDECREF(text);
}

static void conclude(Operation *operation, PyObject **interruption)
{
    settle_outcome(operation, interruption);
    if (!operation->work.is_inner)
        record_end(operation, interruption);
    if (operation->launches)
        launches_conclude(operation);
    operation->is_concluded = true;
    PyObject *callbacks = operation->callbacks;
    operation->callbacks = NULL;
    operation->is_done = true;
    if (callbacks &&
        PyList_SetSlice(hooks.due_callbacks, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, callbacks) < 0)
        Py_XSETREF(*interruption, take_error());
    Py_XDECREF(callbacks);
    if (operation->error || operation->has_lapsed)
        operation_log_if_unseen(operation);
    if (operation->work.holds) {
        operation->next = abandoned;
        abandoned = operation;
        return;
    }
    if (operation->error)
        Py_CLEAR(operation->result);
    operation_release(operation);
    Py_DECREF(operation);
}

static bool open_envelope(Operation *operation)
{
    const struct half *receive = &operation->work.message.receive;
    if (operation->work.form != MESSAGE || !(receive->flags & IS_ENVELOPE) ||
        receive->stage != COMPLETE || operation->envelope)
        return true;
    operation->envelope = Py_BuildValue("iy#", receive->peer, receive->stream.piece.data,
                                        (Py_ssize_t)receive->stream.piece.bytes);
    return operation->envelope;
}

void take_reports(void)
{
    for (struct work *work = hub_take_reports(&hub); work; work = work->next_report) {
        Operation *operation = operation_of(work);
        work->is_reported = false;
        if (operation->engine->is_forked)
            continue;
        if (work->state == HELD) {
            operation->next_held = NULL;
            *last_held = operation;
            last_held = &operation->next_held;
            continue;
        }
        atomic_store_explicit(&operation->has_ended, true, memory_order_relaxed);
        operation->next = NULL;
        *last = operation;
        last = &operation->next;
    }
}

APART STRAIGHT int reap(void)
{
    PyObject *interruption = NULL;
    bool has_any = false;
    if (atomic_load_explicit(&hub.has_reports, memory_order_relaxed)) {
        lock();
        take_reports();
        unlock();
    }
    for (; first_held; first_held = first_held->next_held) {
        has_any = true;
        if (first_held->launches && launches_take(first_held))
            continue;
        first_held->is_held = true;
        progress.held++;
        if (PyDict_SetItem(hooks.held, (PyObject *)first_held, Py_None) < 0)
            Py_XSETREF(interruption, take_error());
    }
    last_held = &first_held;
    /* Concluding may let other threads in. They pass over this group's, to keep those in order. */
    for (Operation **at = &first, *operation; (operation = *at);) {
        Engine *engine = operation->engine;
        /* A blocking call's objects are unpickled by its own thread, with its locks and its GPU. */
        bool is_own = operation->is_blocking;
        if (engine->is_concluding ||
            (is_own && operation->thread != (unsigned long)pthread_self()) ||
            (engine->core.address.comm && !may_call_mpi())) {
            at = &operation->next;
            continue;
        }
        if (!(*at = operation->next))
            last = at;
        if (operation->is_held) {
            progress.held--;
            if (PyDict_DelItem(hooks.held, (PyObject *)operation) < 0)
                PyErr_Clear();
        }
        Py_INCREF(engine);
        engine->is_concluding = !is_own;
        if (operation->work.is_inner && !open_envelope(operation))
            fail(operation, &interruption);
        conclude(operation, &interruption);
        engine->is_concluding &= is_own;
        if (engine->is_dropped) /* it may be idle now */
            engine_summon(engine);
        Py_DECREF(engine);
        at = &first;
        has_any = true;
    }
    if (!interruption)
        return has_any;
    raise_error(interruption);
    Py_DECREF(interruption);
    return -1;
}

PyObject *read_envelope(Operation *operation, UNUSED void *closure)
{
    if (!operation->is_concluded && !open_envelope(operation))
        return NULL;
    return Py_NewRef(operation->envelope ? operation->envelope : Py_None);
}

PyObject *release_abandoned(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    Operation *freed = NULL;
    lock();
    mpi_sweep_abandoned();
    for (Operation **at = &abandoned, *operation; (operation = *at);) {
        if (operation->work.holds) {
            at = &operation->next;
            continue;
        }
        *at = operation->next;
        operation->next = freed;
        freed = operation;
    }
    unlock();
    for (Operation *operation; (operation = freed);) {
        freed = operation->next;
        operation_release(operation);
        Py_DECREF(operation);
    }
    Py_RETURN_NONE;
}
