/* A limit on the rest of a process's life. It holds inside MPI, with no interpreter left. */
#include "binding.h"

#include <signal.h>
#include <time.h>

enum { TICKS_A_SECOND = 20 };

static _Atomic double ticks;

/* Unlike an alarm, it counts naps. So a stop, as by `scontrol suspend`, costs one at most. */
static void *count_down(UNUSED void *nothing)
{
    for (double tick = 0; tick < ticks; tick++)
        nanosleep(&(struct timespec){0, 1000 * MILLISECOND / TICKS_A_SECOND}, NULL);
    sigset_t alarm;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    signal(SIGALRM, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &alarm, NULL);
    raise(SIGALRM);
    return NULL;
}

PyObject *die_within(UNUSED PyObject *module, PyObject *args)
{
    double seconds;
    if (!PyArg_ParseTuple(args, "d", &seconds))
        return NULL;
    ticks = seconds * TICKS_A_SECOND;
    sigset_t all, previous; /* a signal would cut a nap short */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, count_down, NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    errno = error ? error : pthread_detach(thread);
    return errno ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}
