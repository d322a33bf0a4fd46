/* Takes GPU calls to their end: launches those that C has described, once the ranks have met, and
 * waits for the device to finish any that is launched. */
#include "gpu.h"

enum { CHECK = 5 * MILLISECOND };

/* The first launch of each operation that is in hand here. The list owns it and its operation,
 * which counts among the works that are held. */
static struct node landing = {&landing, &landing};

void landing_reset(void) { list_init(&landing); }

static void take(Operation *operation)
{
    Launch *launch = (Launch *)Py_NewRef(launch_at(operation, 0));
    launch->operation = (Operation *)Py_NewRef(operation);
    list_append(&landing, &launch->in_landing);
    progress.held++;
}

APART bool launches_take(Operation *operation)
{
    /* Any other flag is of a rank that needs more than this one launch. */
    bool is_plain = launch_count(operation) && launch_at(operation, 0)->plain.block &&
                    operation->work.met == (DEVICE | IN_PYTHON);
    if (is_plain)
        take(operation);
    return is_plain;
}

static void pass_turn(Operation *operation)
{
    lock();
    work_pass_turn(&operation->engine->core, &operation->work);
    unlock();
    operation->is_launched = true;
}

PyObject *land(UNUSED PyObject *module, PyObject *args)
{
    Operation *operation;
    PyObject *result, *refusal;
    if (!PyArg_ParseTuple(args, "O!OO", &OperationType, &operation, &result, &refusal))
        return NULL;
    if (!launch_count(operation) || launch_at(operation, 0)->in_landing.next)
        return PyErr_Format(PyExc_ValueError, "expected an operation that has just launched");
    if (PyDict_DelItem(hooks.held, (PyObject *)operation) < 0)
        return NULL;
    operation->is_held = false;
    progress.held--;
    launch_at(operation, 0)->plain.block = 0;
    take(operation);
    if (refusal != Py_None) {
        Py_XSETREF(launch_at(operation, 0)->refusal, Py_NewRef(refusal));
        Py_RETURN_NONE;
    }
    operation_keep(operation, operation->result); /* which the engine may have been given */
    /* Python was handed a copy of the caller's container. */
    bool is_out = result == operation->out && result != Py_None;
    operation->result = Py_NewRef(is_out ? operation->given_out : result);
    pass_turn(operation);
    Py_RETURN_NONE;
}

/* Returns as `launch_query`. */
static int launch_plain(Launch *launch)
{
    struct stay stay;
    bool is_launched = launch_enter(launch, &stay) && launch_begin(launch, launch->nccl_stream) &&
                       nccl_launch(launch, &launch->plain) && launch_seal(launch);
    if (is_launched)
        pass_turn(launch->operation);
    int is_complete = is_launched ? launch_query(launch) : -1;
    return launch_leave(launch, &stay, is_complete >= 0) ? is_complete : -1;
}

static int poll_all(PyObject *launches)
{
    int is_complete = 1;
    for (Py_ssize_t index = 0; is_complete > 0 && index < Py_SIZE(launches); index++) {
        Launch *launch = (Launch *)PyTuple_GET_ITEM(launches, index);
        if ((is_complete = launch_poll(launch)) > 0 && !launch_has_its_storages(launch))
            is_complete = -1;
    }
    return is_complete;
}

/* A kernel that NCCL has given up on ends too, so completion alone proves nothing. */
static int check(Launch *first, PyObject *launches, int is_complete)
{
    int64_t now = is_complete ? 0 : coarse_now_ns();
    if (is_complete < 0 || (!is_complete && now < first->check_at))
        return is_complete;
    first->check_at = now + CHECK;
    for (Py_ssize_t index = 0; index < Py_SIZE(launches); index++) {
        Launch *launch = (Launch *)PyTuple_GET_ITEM(launches, index);
        if (launch->connection && !succeeded(CALL(check, launch->connection)))
            return -1;
    }
    return is_complete;
}

/* An aborted peer's kernel passes garbage on. That peer said goodbye first, perhaps since the last
 * look, so this one cannot wait until it is due. */
static bool end(Operation *operation, PyObject *refusal)
{
    struct engine *core = &operation->engine->core;
    lock();
    if (!core->is_stopped)
        engine_take_in(core, true);
    if (core->is_wary || !list_is_empty(&core->records)) {
        unlock();
        if (!succeeded(PyObject_CallMethod(operation->engine->supervisor, "breaks_by_departure",
                                           "O", operation)))
            return false;
        lock();
    }
    bool ends = !core->is_stopped && operation->work.state == HELD;
    if (ends)
        work_end(core, &operation->work);
    unlock();
    operation->is_answered |= ends;
    if (ends && refusal) {
        Py_XSETREF(operation->error, Py_NewRef(refusal));
        operation_track(operation);
    }
    return true;
}

/* With the lock of the group's state. 1 if it got further; -1 on an error. */
static int step(Launch *launch)
{
    Operation *operation = launch->operation;
    bool launches = launch->plain.block && !operation->is_launched;
    PyObject *all = Py_NewRef(operation->launches);
    int is_complete = check(launch, all, launches ? launch_plain(launch) : poll_all(all));
    Py_DECREF(all);
    if (is_complete > 0 && !end(operation, launch->refusal))
        return -1;
    return is_complete ? is_complete : launches;
}

static bool is_over(const Operation *operation)
{
    return operation->is_answered || operation->is_done || operation->engine->is_halted;
}

/* No other thread may abort a communicator that this one is inside, which the lock sees to. */
static int advance(Launch *launch)
{
    Engine *engine = launch->operation->engine;
    PyObject *guard = GET(engine->supervisor, lock);
    PyObject *has_it = guard ? CALL(acquire, guard, Py_False) : NULL;
    int moved = has_it ? 0 : -1;
    if (has_it == Py_True) {
        if (!is_over(launch->operation) && (moved = step(launch)) < 0) {
            PyObject *error = take_error();
            moved = succeeded(PyObject_CallMethod(engine->adapter, "fail", "O", error)) ? 1 : -1;
            Py_DECREF(error);
        }
        bool is_sound = moved >= 0;
        FINALLY(is_sound, CALL(release, guard));
        moved = is_sound ? moved : -1;
    }
    Py_XDECREF(has_it);
    Py_XDECREF(guard);
    return moved;
}

int launches_advance(void)
{
    int moved = 0;
    const Engine *waiting = NULL; /* its collectives end in order, so one poll serves them all */
    struct node over = {&over, &over};
    /* Only the thread that has a launch in hand takes it out, so its neighbour can be read. */
    for (struct node *at = landing.next, *next; moved >= 0 && at != &landing; at = next) {
        Launch *launch = OWNER(at, Launch, in_landing);
        Operation *operation = launch->operation;
        const Engine *engine = operation->engine;
        bool is_in_line = operation->is_launched && operation->work.number;
        if (!launch->is_busy && !is_over(operation) && !(is_in_line && engine == waiting) &&
            (may_call_mpi() || !engine->core.address.comm)) {
            launch->is_busy = true;
            int outcome = advance(launch);
            launch->is_busy = false;
            moved = outcome < 0 ? -1 : moved | outcome;
            waiting = is_in_line && !is_over(operation) ? engine : waiting;
        }
        next = at->next;
        if (!launch->is_busy && is_over(operation)) {
            list_remove(at);
            list_append(&over, at);
            progress.held--;
        }
    }
    EACH(at, &over) {
        Launch *launch = OWNER(at, Launch, in_landing);
        list_remove(at);
        Py_DECREF(launch->operation);
        Py_DECREF(launch);
    }
    return moved;
}

APART bool launches_order_streams(Operation *operation)
{
    PyObject *launches = Py_XNewRef(operation->launches);
    bool is_sound = true;
    for (Py_ssize_t index = 0; is_sound && launches && index < Py_SIZE(launches); index++) {
        Launch *launch = (Launch *)PyTuple_GET_ITEM(launches, index);
        struct stay stay;
        if (launch->completion)
            is_sound = launch_leave(launch, &stay,
                                    launch_enter(launch, &stay) && launch_precede(launch));
    }
    Py_XDECREF(launches);
    return is_sound;
}
