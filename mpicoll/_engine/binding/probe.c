/* A probe is a receive that leaves its message there, and may have a timeout of its own. */
#include "binding.h"

/* Python sees a poll pending this often, and so notices a rank that has died. */
enum { LOOK = 100 * MILLISECOND };

/* The timeout comes as the call's `x`. */
APART bool describe_probe(Operation *operation, const struct call *call)
{
    operation->work.message.receive.flags = IS_PROBE;
    if (call->x == Py_None)
        return true;
    double seconds = PyFloat_CheckExact(call->x)  ? PyFloat_AS_DOUBLE(call->x)
                     : PyLong_CheckExact(call->x) ? (double)count_in(call->x) : -1;
    operation->has_limit = true;
    operation->is_warned = true;
    operation->is_poll = seconds == 0;
    operation->timeout = 0;
    return seconds >= 0;
}

/* Its message may be behind any number of others. */
static void take_in_backlog(Operation *operation)
{
    struct engine *core = &operation->engine->core;
    for (uint64_t seen = 0; operation->work.state == RUNNING && seen != core->matcher.arrivals;) {
        seen = core->matcher.arrivals;
        hub_poll(&hub, may_call_mpi());
    }
}

/* With the lock, as `submit` leaves it. */
APART int wait_for_probe(Operation *operation)
{
    Engine *engine = operation->engine;
    struct goal goal = {engine, operation, .has_polled = true};
    take_in_backlog(operation);
    bool is_due = operation->started > engine->probed_at + LOOK;
    if (operation->work.state == RUNNING && (is_due || !operation->is_poll)) {
        unlock();
        engine->probed_at = operation->started;
        engine_summon(engine);
        goal.has_polled = false;
        int outcome = wait_for(&goal, PyFloat_AsDouble(operation->x));
        if (outcome)
            return outcome;
        goal.has_polled = true;
        lock();
    }
    if (operation->work.state == RUNNING && !engine->core.is_stopped)
        message_withdraw(&engine->core, &operation->work);
    return wait_for(&goal, -1);
}

APART PyObject *probe_result(Operation *operation)
{
    const struct half *probe = &operation->work.message.receive;
    const struct note *note = operation->work.learned;
    struct piece envelope = probe->stream.piece;
    if (!note)
        Py_RETURN_NONE;
    if (envelope.bytes)
        return PyObject_CallFunction(hooks.status_of_gpu, "iiy#", probe->peer, probe->tag,
                                     envelope.data, (Py_ssize_t)envelope.bytes);
    PyObject *fields =
        probe->flags & IS_OBJECT
            ? Py_BuildValue("((iiOO))", probe->peer, probe->tag, Py_None, Py_None)
            : Py_BuildValue("((iiNN))", probe->peer, probe->tag, dtype_in(note),
                            PyArray_IntTupleFromIntp(note->ndim, note->shape));
    /* As `Status._make`, without its frame. */
    PyObject *status =
        fields ? PyTuple_Type.tp_new((PyTypeObject *)hooks.status_type, fields, NULL) : NULL;
    Py_XDECREF(fields);
    return status;
}
