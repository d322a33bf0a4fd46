/* Watches the threads that are inside CUDA or NCCL. It needs no GIL, since some of CuPy's calls
 * keep that while they wait for CUDA's own lock. */
#include "gpu.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

enum {
    TICK = 200 * MILLISECOND,
    /* A longer tick was a stop of the whole process. */
    LONGEST_TICK = 1000 * MILLISECOND,
    /* A stay may hold the compiling of a kernel. */
    GRACE_TICKS = 15,
    /* For Python to flush its output and abort the job, before the kernel ends the process. */
    LAST_SECONDS = 5,
    CAPTURE_RELAXED = 2,
};

/* What the watchdog reads of a stay. Threads take and leave slots with the GIL, and none is ever
 * freed, so that a call needs no lock. */
struct slot {
    struct slot *next;
    _Atomic uint64_t turn; /* odd while it is taken */
    _Atomic(const char *) call;
    _Atomic int64_t started;
    _Atomic double timeout;
    /* The watchdog's own. */
    uint64_t seen_turn;
    int64_t seen_at, overdue;
};

#define LOAD(field) atomic_load_explicit(&(field), memory_order_acquire)
#define STORE(field, value) atomic_store_explicit(&(field), value, memory_order_release)

static _Atomic(struct slot *) slots;
/* While any thread captures a graph in CUDA's global mode, as torch does, a poll of an event from a
 * thread that is not relaxed ruins the capture. */
static int (*exchange_capture_mode)(int *mode);

void watchdog_reset(void) { STORE(slots, NULL); }

PyObject *bind_cuda(UNUSED PyObject *module, PyObject *args)
{
    unsigned long long address;
    int is_prompt;
    if (!PyArg_ParseTuple(args, "Kp", &address, &is_prompt))
        return NULL;
    exchange_capture_mode = (int (*)(int *))(uintptr_t)address;
    launches_in_program_order = is_prompt;
    Py_RETURN_NONE;
}

void stay_begin(struct stay *stay, const char *call, int64_t started, double timeout)
{
    struct slot *slot = LOAD(slots);
    while (slot && LOAD(slot->turn) % 2)
        slot = slot->next;
    if (!slot && (slot = calloc(1, sizeof *slot))) {
        slot->next = LOAD(slots);
        STORE(slots, slot);
    }
    if (slot) {
        STORE(slot->call, call), STORE(slot->started, started), STORE(slot->timeout, timeout);
        STORE(slot->turn, LOAD(slot->turn) + 1);
    }
    *stay = (struct stay){slot, CAPTURE_RELAXED};
    if (!exchange_capture_mode || exchange_capture_mode(&stay->capture_mode))
        stay->capture_mode = CAPTURE_RELAXED;
}

void stay_end(struct stay *stay)
{
    if (stay->capture_mode != CAPTURE_RELAXED)
        exchange_capture_mode(&stay->capture_mode);
    if (stay->slot)
        STORE(stay->slot->turn, LOAD(stay->slot->turn) + 1);
}

PyObject *watched(UNUSED PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs < 3)
        return PyErr_Format(PyExc_TypeError, "expected a deed, seconds and a function");
    const char *deed = PyUnicode_AsUTF8(args[0]);
    double seconds = deed ? PyFloat_AsDouble(args[1]) : 0;
    if (PyErr_Occurred())
        return NULL;
    struct stay stay;
    stay_begin(&stay, deed, 0, seconds);
    PyObject *result = PyObject_Vectorcall(args[2], args + 3, (size_t)nargs - 3, NULL);
    stay_end(&stay);
    return result;
}

/* The call of a stuck stay, or NULL. Time before the process was last stopped does not count. */
static const char *find_stuck(int64_t now, int64_t resumed_at)
{
    for (struct slot *slot = LOAD(slots); slot; slot = slot->next) {
        uint64_t turn = LOAD(slot->turn);
        if (turn != slot->seen_turn)
            slot->seen_turn = turn, slot->seen_at = now, slot->overdue = 0;
        int64_t started = LOAD(slot->started), since = started ? started : slot->seen_at;
        double timeout = LOAD(slot->timeout);
        since = since > resumed_at ? since : resumed_at;
        if (turn % 2 && timeout > 0 && (double)(now - since) * 1e-9 > timeout &&
            ++slot->overdue > GRACE_TICKS)
            return LOAD(slot->call);
    }
    return NULL;
}

static void die_soon(void)
{
    sigset_t alarms;
    sigemptyset(&alarms);
    sigaddset(&alarms, SIGALRM);
    signal(SIGALRM, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &alarms, NULL);
    alarm(LAST_SECONDS);
}

PyObject *await_stuck(UNUSED PyObject *module, PyObject *number)
{
    long rank = PyLong_AsLong(number);
    if (PyErr_Occurred())
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    int64_t before = now_ns(), resumed_at = 0;
    const char *call = NULL;
    while (!call) {
        nanosleep(&(struct timespec){0, TICK}, NULL);
        int64_t now = now_ns();
        resumed_at = now - before > LONGEST_TICK ? now : resumed_at;
        before = now;
        call = find_stuck(now, resumed_at);
    }
    die_soon();
    dprintf(STDERR_FILENO,
            "mpicoll: %s: rank %ld of the job is stuck inside NCCL or CUDA past the deadline and "
            "cannot be interrupted, so the job ends. NCCL_DEBUG=INFO shows what it waits for; "
            "MPICOLL_TRANSPORT=mpi does without NCCL.\n",
            call, rank);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
