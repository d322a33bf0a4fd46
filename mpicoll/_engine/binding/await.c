/* What it means that the program waits for a nonblocking call, or has stopped waiting. */
#include "binding.h"

/* Between looks at a receive that is about to end. */
#define MOMENT 1e-3

/* The operation in which the engine receives for this one; or NULL. */
static Operation *receive_of(Operation *self)
{
    if (self->work.form != MESSAGE)
        return (Operation *)self->receive;
    return self->src == NO_PEER ? NULL : self;
}

void operation_insist(Operation *self, bool claims)
{
    struct engine *core = &self->engine->core;
    lock();
    Operation *receive = receive_of(self);
    if (receive && claims)
        message_claim(core, &receive->work);
    if (receive)
        message_insist(core, &receive->work);
    unlock();
}

/* So that MPI does not have `out` in hand when the wait times out. */
static void expect_lapse(Operation *self)
{
    lock();
    Operation *receive = receive_of(self);
    if (receive && receive->work.has_out)
        receive->work.message.receive.stream.stages = true;
    unlock();
}

/* False for one that is too far gone to be put back: it has ended, a GPU's array is coming, or MPI
 * is filling its `out`. */
static bool lapse(Operation *self)
{
    lock();
    Operation *receive = receive_of(self);
    bool is_safe = !receive || self->waiters || self->is_followed;
    if (!is_safe) {
        self->has_lapsed = self->engine->has_lapses = true;
        is_safe = message_lapse(&self->engine->core, &receive->work);
    }
    unlock();
    return is_safe;
}

static int await_message(const struct goal *goal, double seconds, bool is_glance)
{
    Operation *self = goal->operation;
    bool is_first = !is_glance && !self->awaited_at, was_blocked = self->is_blocked;
    self->asks++;
    if (self->engine->has_lapses)
        operation_insist(self, true);
    if (seconds >= 0 && !is_glance)
        expect_lapse(self);
    if (is_first)
        self->awaited_at = coarse_now_ns();
    self->is_blocked |= seconds < 0;
    int outcome = wait_for(goal, seconds);
    while (!outcome && (self->has_lapsed || !is_glance) && !lapse(self) &&
           (!is_glance || self->work.state == ENDED))
        outcome = wait_for(goal, MOMENT);
    self->has_lapsed &= !self->is_done;
    if (seconds < 0)
        self->is_blocked = was_blocked;
    if (is_first && !self->is_done) {
        /* Any more is time in which this rank was stopped. */
        double waited = (double)(coarse_now_ns() - self->awaited_at), most = (seconds + 0.01) * 1e9;
        self->waited += (int64_t)(seconds >= 0 && most < waited ? most : waited);
        self->awaited_at = 0;
    }
    return outcome;
}

int await_operation(Operation *self, double seconds, bool is_launch_enough, bool is_glance)
{
    Engine *engine = self->engine;
    const struct goal goal = {engine, self, is_launch_enough};
    if (!self->work.is_collective)
        return await_message(&goal, seconds, is_glance);
    /* Waiting for another thread's call is no sign that two threads issue them. */
    bool enters = !is_glance && !engine->caller && !callback_depth &&
                  self->thread == (unsigned long)pthread_self();
    if (enters)
        engine->caller = this_thread(), engine->awaited = self;
    int outcome = wait_for(&goal, seconds);
    if (enters && engine->awaited == self)
        engine->caller = engine->awaited = NULL;
    return outcome;
}

RARE bool operation_give_up(Operation *self)
{
    if (self->is_done || self->engine->is_forked)
        return false;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *error = PyObject_CallFunction(hooks.withdrawn, "s",
                                            "it was dropped after its wait had timed out");
    lock();
    Operation *receive = error ? receive_of(self) : NULL;
    bool is_withdrawn = receive && message_drop(&self->engine->core, &receive->work);
    unlock();
    if (is_withdrawn) {
        receive->error = Py_NewRef(error);
        operation_track(receive);
        leave_engine();
    }
    Py_XDECREF(error);
    PyErr_Restore(type, value, traceback);
    return is_withdrawn;
}
