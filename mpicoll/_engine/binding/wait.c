/* The one loop in which Python's threads wait. */
#include "binding.h"

#include <sched.h>

enum {
    /* Signal handlers, goodbyes and deadlines get their first look after this, and then one every
     * so often: less often while data moves, since taking the GIL may take long. */
    PATIENCE = 2 * MILLISECOND,
    LOOK = 5 * MILLISECOND,
    LOOK_WHILE_MOVING = 20 * MILLISECOND,
    /* Longer than a wave of a large transfer, whose progress MPI does not show. */
    YIELD = 20 * MILLISECOND,
    /* From then on the longest sleep adds at most 2% to a call that waits for a GPU. */
    YIELD_FOR_DEVICE = 200 * MILLISECOND,
    /* Releasing the GIL costs more than a small call's few polls that get somewhere. */
    MOVES_WITH_THE_GIL = 3,
    /* What one turn of Python counts for, in spins. */
    PYTHON_SPINS = 50,
    MOST_NESTED = 20,
    /* A program that looks in on its work less often than this leaves it to the progress thread. */
    GLANCE_GAP = MILLISECOND / 5,
};

_Thread_local bool is_inside __attribute__((tls_model("initial-exec")));
_Thread_local bool is_in_dummy __attribute__((tls_model("initial-exec")));
_Thread_local int callback_depth __attribute__((tls_model("initial-exec")));
int waiters;
_Atomic int64_t looked_at;
struct mpi_thread mpi_thread;

RARE void lock_slowly(void)
{
    /* Its holder may be inside MPI, in a callback of the program's that needs the GIL. */
    while (!hub_lock_within(&hub, 50 * MILLISECOND)) {
        Py_BEGIN_ALLOW_THREADS
        sched_yield();
        Py_END_ALLOW_THREADS
    }
}

bool may_enter(Engine *engine)
{
    const char *problem = NULL;
    if (!is_inside)
        is_in_dummy = engine && !engine->core.address.comm;
    if (is_inside)
        problem = "mpicoll was called from a signal handler during a wait. Set a flag in the "
                  "handler, and make the call once the wait has returned. A function that is "
                  "passed as op may make no calls either";
    else if (engine && engine->core.address.comm && !may_call_mpi())
        problem = MAIN_THREAD_ONLY;
    if (problem)
        PyErr_SetString(PyExc_RuntimeError, problem);
    return !problem;
}

static bool is_set(_Atomic bool *flag) { return atomic_load_explicit(flag, memory_order_relaxed); }

static int tend_engine(Engine *engine)
{
    PyObject *done = engine->supervisor ? PyObject_CallMethod(engine->supervisor, "tend", NULL)
                                        : Py_NewRef(Py_None);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

/* Lets Python look after each engine that has news, and if it `is_due` each that has work. */
RARE static int tend(bool is_due)
{
    Engine *first = NULL, **last = &first;
    bool has_mpi = may_call_mpi(), is_left = false;
    lock();
    if (is_due)
        hub_listen(&hub, has_mpi);
    EACH(at, &hub.open) {
        Engine *engine = OWNER(at, Engine, core.in_open);
        if (!engine->core.has_news && !(is_due && engine->core.in_busy.next))
            continue;
        if (engine->is_tended || !Py_REFCNT(engine) || (!has_mpi && engine->core.address.comm)) {
            is_left |= engine->core.has_news && has_mpi;
            continue;
        }
        engine->core.has_news = false;
        engine->is_tended = true;
        *last = (Engine *)Py_NewRef(engine);
        *(last = &engine->next_to_tend) = NULL;
    }
    hub.has_news = is_left;
    unlock();
    int outcome = 0;
    for (Engine *engine; (engine = first);) {
        if (outcome < 0 || (outcome = tend_engine(engine)) < 0) {
            lock();
            hub.has_news = engine->core.has_news = true;
            unlock();
        }
        first = engine->next_to_tend;
        engine->is_tended = false;
        Py_DECREF(engine);
    }
    return outcome;
}

/* They run outside the wait, so they may make calls of their own. To keep those calls in order, one
 * callback starts inside another only if that `is_blocked`, perhaps for want of it. */
int run_callbacks(bool is_blocked)
{
    if (!PyList_GET_SIZE(hooks.due_callbacks) ||
        (callback_depth && (!is_blocked || callback_depth > MOST_NESTED)))
        return 0;
    bool was_inside = is_inside, was_in_dummy = is_in_dummy;
    is_inside = false;
    callback_depth++;
    PyObject *done = PyObject_CallNoArgs(hooks.run_callbacks);
    callback_depth--;
    is_inside = was_inside, is_in_dummy = was_in_dummy;
    Py_XDECREF(done);
    return done ? 0 : -1;
}

RARE static int advance_held(void)
{
    int launched = launches_advance();
    if (launched < 0 || !PyDict_GET_SIZE(hooks.held))
        return launched;
    PyObject *answer = PyObject_CallOneArg(hooks.advance, may_call_mpi() ? Py_True : Py_False);
    int moved = answer ? launched || answer == Py_True : -1;
    Py_XDECREF(answer);
    return moved;
}

static int run_handlers(void)
{
    PyObject *done = PyObject_CallNoArgs(hooks.waiting);
    Py_XDECREF(done);
    return done ? PyErr_CheckSignals() : -1;
}

int serve(bool is_due)
{
    int moved = reap(), more = 0;
    if (moved >= 0 && (is_due || is_set(&hub.has_news) || progress.held)) {
        if (is_due)
            looked_at = coarse_now_ns();
        if ((is_due && run_handlers() < 0) ||
            ((is_due || is_set(&hub.has_news)) && tend(is_due) < 0) ||
            (progress.held && (more = advance_held()) < 0))
            return -1;
        moved |= more | reap();
    }
    return moved;
}

RARE void interrupt(Engine *engine)
{
    if (!engine || engine->is_forked || !engine->supervisor)
        return;
    PyObject *error = take_error();
    /* Before any Python, which a second signal could cut short. A later look then does the rest. */
    if (!engine->core.is_stopped) {
        Py_XSETREF(engine->interruption, Py_NewRef(error));
        engine_halt(engine, true);
    }
    bool was_inside = is_inside;
    is_inside = true;
    if (tend_engine(engine) < 0 || reap() < 0 || run_callbacks(false) < 0) {
        PyObject *second = take_error();
        if (second != error)
            PyException_SetContext(second, Py_NewRef(error));
        Py_SETREF(error, second);
    }
    is_inside = was_inside;
    raise_error(error);
    Py_DECREF(error);
}

void leave_engine(void)
{
    if (is_set(&hub.is_busy))
        progress_hand_off(&progress);
}

static int is_reached(const struct goal *goal)
{
    if (goal->operation)
        return goal->operation->is_done || (goal->is_launch_enough && goal->operation->is_launched);
    if (!goal->predicate)
        return !progress.held || waiters || progress.is_stopping;
    PyObject *answer = PyObject_CallNoArgs(goal->predicate);
    int is_true = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return is_true;
}

static bool needs_python(const struct goal *goal)
{
    return is_set(&hub.has_reports) || is_set(&hub.has_news) || !goal->operation ||
           is_set(&goal->operation->has_ended) ||
           atomic_load_explicit(&progress.held, memory_order_relaxed);
}

static bool is_rare_glance(int64_t now)
{
    static int64_t glanced_at;
    bool is_rare = now - glanced_at > GLANCE_GAP;
    glanced_at = now;
    return is_rare;
}

/* Polls of many requests are slow, so a spin also ends with the clock's next tick. */
static void limit_spin(struct pace *pace, int64_t *tick)
{
    if (pace->spins % 4 != 3)
        return;
    int64_t now = coarse_now_ns();
    if (*tick && now != *tick)
        pace->spins = pace->most_spins;
    *tick = now;
}

int wait_for(const struct goal *goal, double seconds)
{
    struct pace pace = {.most_spins = goal->engine ? goal->engine->spins : 0, .yield_ns = YIELD};
    PyThreadState *released = NULL;
    bool was_inside = is_inside, has_mpi = may_call_mpi(), moved = false;
    bool has_polled = goal->has_polled;
    bool is_locked = goal->has_polled; /* it stays so while this thread spins with the GIL */
    bool is_timed = seconds >= 0 && seconds < 1e9;
    int outcome = 0, moves = 0;
    int64_t start = pace.now = is_timed ? now_ns() : 0, look_at = 0, tick = 0;
    bool is_visit = seconds != 0 || !is_rare_glance(start);
    is_inside = true;
    if (goal->operation)
        waiters++, goal->operation->waiters++;
    for (;;) {
        bool has_expired = is_timed && has_polled && (double)(pace.now - start) * 1e-9 >= seconds;
        bool is_due =
            has_expired ? coarse_now_ns() > looked_at + LOOK : look_at && pace.now > look_at;
        if (has_expired || is_due || ((has_polled || !is_timed) && needs_python(goal))) {
            if (is_locked) {
                take_reports();
                unlock();
                is_locked = false;
            }
            if (released) {
                progress.pollers--; /* the progress thread steps in if the GIL is long in coming */
                PyEval_RestoreThread(released);
                released = NULL;
            }
            int served = serve(is_due);
            bool has_failed = served < 0 || run_callbacks(is_due && !has_expired) < 0;
            if ((outcome = has_failed ? -1 : is_reached(goal)) || has_expired)
                break;
            if (is_due)
                look_at = (pace.now = now_ns()) + (pace.still_since ? LOOK : LOOK_WHILE_MOVING);
            moved |= served;
            pace.spins += PYTHON_SPINS;
            /* The background thread's polls of a GPU would keep taking the program's GIL. */
            pace.yield_ns = !progress.held || PyDict_GET_SIZE(hooks.held) ? YIELD
                            : goal->operation || goal->predicate          ? YIELD_FOR_DEVICE
                                                                          : 0;
        }
        moves += moved;
        if (!released)
            limit_spin(&pace, &tick);
        if (!released && has_polled && (moves > MOVES_WITH_THE_GIL || !pace_is_spinning(&pace))) {
            if (is_locked)
                unlock();
            is_locked = false;
            if (goal->engine && goal->engine->never_sleeps)
                pace.yield_ns = INT64_MAX;
            released = PyEval_SaveThread();
            progress.pollers++;
        }
        if (released || is_timed) {
            pace.now = now_ns();
            look_at = look_at ? look_at : pace.now + PATIENCE;
        }
        if (has_polled)
            pace_rest(&pace, moved);
        if (released)
            hub_lock(&hub);
        else if (!is_locked)
            lock();
        moved = pace_poll(&pace, &hub, has_mpi);
        if (!(is_locked = !released))
            unlock();
        if (is_visit)
            count_up(&progress.visits);
        has_polled = true;
    }
    if (goal->operation)
        waiters--, goal->operation->waiters--;
    is_inside = was_inside;
    if (outcome < 0)
        interrupt(goal->engine);
    leave_engine();
    return outcome;
}
