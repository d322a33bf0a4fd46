#define IMPORTS_NUMPY
#include "binding.h"

#include "../core/shm.h"

struct hub hub;
struct progress progress;
struct hooks hooks;

static PyObject *install(UNUSED PyObject *module, UNUSED PyObject *args, PyObject *keywords)
{
    PyObject *value;
#define INSTALL(name)                                                                            \
    if (keywords && (value = PyDict_GetItemString(keywords, #name)))                             \
        Py_XSETREF(hooks.name, Py_NewRef(value));
    HOOKS(INSTALL)
    Py_RETURN_NONE;
}

static PyObject *bind_mpi(UNUSED PyObject *module, PyObject *args)
{
    unsigned long long addresses[6], byte, comm;
    Py_ssize_t source_at;
    int any_source, level;
    if (!PyArg_ParseTuple(args, "(KKKKKK)KinKi", addresses, addresses + 1, addresses + 2,
                          addresses + 3, addresses + 4, addresses + 5, &byte, &any_source,
                          &source_at, &comm, &level))
        return NULL;
    if (source_at < 0 || source_at > STATUS_BYTES - 4)
        Py_RETURN_FALSE;
    lock();
#define FUNCTION(name, index) .name = (__typeof__(mpi.name))(uintptr_t)addresses[index]
    mpi = (struct mpi){FUNCTION(isend, 0),     FUNCTION(irecv, 1),
                       FUNCTION(test, 2),      FUNCTION(iprobe, 3),
                       FUNCTION(get_count, 4), FUNCTION(cancel, 5),
                       (uintptr_t)byte,        any_source,
                       (size_t)source_at,      true};
    bool works = mpi.is_on = mpi_works((uintptr_t)comm);
    unlock();
    mpi_thread = (struct mpi_thread){(unsigned)level, this_thread()};
    return PyBool_FromLong(works);
}

static PyObject *unbind_mpi(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    lock();
    mpi.is_on = false;
    unlock();
    Py_RETURN_NONE;
}

static PyObject *stage_receives(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    lock();
    stages_receives = true;
    unlock();
    Py_RETURN_NONE;
}

static PyObject *start_progress(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    errno = progress_start(&progress);
    return errno ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *stop_progress(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    Py_BEGIN_ALLOW_THREADS
    progress_stop(&progress);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *serve_when_summoned(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    bool goes_on;
    Py_BEGIN_ALLOW_THREADS
    goes_on = progress_await_summons(&progress);
    Py_END_ALLOW_THREADS
    if (!goes_on)
        Py_RETURN_FALSE;
    is_inside = true;
    int served = serve(coarse_now_ns() > looked_at + 5 * MILLISECOND);
    is_inside = false;
    if (served < 0 || run_callbacks(false) < 0 ||
        (progress.held && wait_for(&(struct goal){0}, -1) < 0))
        return NULL;
    Py_RETURN_TRUE;
}

static PyObject *poll_until(UNUSED PyObject *module, PyObject *args)
{
    PyObject *predicate, *timeout;
    if (!PyArg_ParseTuple(args, "OO", &predicate, &timeout))
        return NULL;
    double seconds = timeout == Py_None ? -1 : PyFloat_AsDouble(timeout);
    int outcome = PyErr_Occurred() ? -1 : wait_for(&(struct goal){.predicate = predicate}, seconds);
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

static PyObject *poll_once(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    return !is_inside && wait_for(&(struct goal){0}, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *catch_up(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    if (is_inside)
        Py_RETURN_NONE;
    is_inside = true;
    int served = serve(false);
    is_inside = false;
    return served < 0 || run_callbacks(false) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *check_entry(UNUSED PyObject *module, PyObject *engine)
{
    return may_enter(Py_IS_TYPE(engine, &EngineType) ? (Engine *)engine : NULL) ? Py_NewRef(Py_None)
                                                                                : NULL;
}

static PyObject *get_is_inside(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    return PyBool_FromLong(is_inside);
}

static PyObject *is_in_callback(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    return PyBool_FromLong(callback_depth);
}

static PyObject *is_waiting(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    return PyBool_FromLong(waiters > 0);
}

static PyObject *array_key(UNUSED PyObject *module, PyObject *args)
{
    unsigned long long key;
    PyObject *dimensions;
    npy_intp shape[NPY_MAXDIMS];
    if (!PyArg_ParseTuple(args, "KO!", &key, &PyTuple_Type, &dimensions))
        return NULL;
    int ndim = PyArray_IntpFromSequence(dimensions, shape, NPY_MAXDIMS);
    if (ndim > NPY_MAXDIMS)
        return PyErr_Format(PyExc_ValueError, "an array has at most %d axes", NPY_MAXDIMS);
    return ndim < 0 ? NULL : PyLong_FromUnsignedLongLong(data_key(key, shape, ndim));
}

static PyObject *segment_offset(UNUSED PyObject *module, PyObject *args)
{
    int rank, size;
    return PyArg_ParseTuple(args, "ii", &rank, &size) ? PyLong_FromSize_t(shm_offset(rank, size))
                                                      : NULL;
}

static PyObject *get_traffic(UNUSED PyObject *module, UNUSED PyObject *nothing)
{
    uint64_t sends = traffic.sends, receives = traffic.receives, bytes = traffic.sent_bytes;
    return Py_BuildValue("KKK", sends, receives, bytes);
}

static PyObject *select_kernels(UNUSED PyObject *module, PyObject *args)
{
    const char *name;
    return PyArg_ParseTuple(args, "z", &name) ? Py_BuildValue("z", kernels_select(name)) : NULL;
}

static void before_fork(void) { hub_lock(&hub); }

static void in_parent(void) { unlock(); }

/* A child shares its parent's segments, and must not touch MPI. Only engines without it go on. */
static void in_child(void)
{
    mpi.is_on = false;
    mpi_thread.level = ANY_THREAD;
    hub.lock_seekers = waiters = 0;
    progress_init(&progress, &hub);
    EACH(at, &hub.open) {
        Engine *engine = OWNER(at, Engine, core.in_open);
        engine->is_tended = engine->is_concluding = false;
        engine->caller = engine->awaited = NULL;
        if (engine->core.address.comm) {
            engine->is_forked = engine->is_halted = engine->core.is_stopped = true;
            list_remove(&engine->core.in_open);
            list_remove(&engine->core.in_busy);
        }
    }
    hub.is_busy = !list_is_empty(&hub.busy);
    unlock();
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_native",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        METHOD("install", install, METH_VARARGS | METH_KEYWORDS),
        METHOD("bind_mpi", bind_mpi, METH_VARARGS),
        METHOD("unbind_mpi", unbind_mpi, METH_NOARGS),
        METHOD("die_within", die_within, METH_VARARGS),
        METHOD("install_mpi4py", install_mpi4py, METH_VARARGS),
        METHOD("mpi4py_runner", mpi4py_runner, METH_VARARGS),
        METHOD("mpi4py_receiver", mpi4py_receiver, METH_VARARGS),
        METHOD("stage_receives", stage_receives, METH_NOARGS),
        METHOD("start_progress", start_progress, METH_NOARGS),
        METHOD("stop_progress", stop_progress, METH_NOARGS),
        METHOD("serve_when_summoned", serve_when_summoned, METH_NOARGS),
        METHOD("poll_until", poll_until, METH_VARARGS),
        METHOD("poll_once", poll_once, METH_NOARGS),
        METHOD("catch_up", catch_up, METH_NOARGS),
        METHOD("check_entry", check_entry, METH_O),
        METHOD("is_inside", get_is_inside, METH_NOARGS),
        METHOD("is_in_callback", is_in_callback, METH_NOARGS),
        METHOD("is_waiting", is_waiting, METH_NOARGS),
        METHOD("release_abandoned", release_abandoned, METH_NOARGS),
        METHOD("ended_work", ended_work, METH_VARARGS),
        METHOD("array_key", array_key, METH_VARARGS),
        METHOD("entries_key", entries_key, METH_VARARGS),
        METHOD("segment_offset", segment_offset, METH_VARARGS),
        METHOD("map_bytes", map_bytes, METH_VARARGS),
        METHOD("seal_bytes", seal_bytes, METH_VARARGS),
        METHOD("traffic", get_traffic, METH_NOARGS),
        METHOD("select_kernels", select_kernels, METH_VARARGS),
        METHOD("fold_key", fold_key, METH_VARARGS),
        METHOD("find_window", find_window, METH_VARARGS),
        METHOD("add_columns", add_columns, METH_VARARGS),
        METHOD("round_sums", round_sums, METH_VARARGS),
        METHOD("in_ieee_mode", in_ieee_mode, METH_FASTCALL),
        METHOD("claim_storage", claim_storage, METH_O),
        METHOD("view_tensor", view_tensor, METH_O),
        METHOD("use_exchange_api", use_exchange_api, METH_O),
        {0},
    },
};

PyMODINIT_FUNC PyInit__native(void)
{
    import_array();
    kernels_select(NULL);
    arrays_init();
    hub_init(&hub);
    progress_init(&progress, &hub);
    pthread_atfork(before_fork, in_parent, in_child);
    PyObject *module = PyModule_Create(&definition);
#define ADD(name) (PyModule_AddIntConstant(module, #name, name) < 0)
    if (module &&
        (PyModule_AddType(module, &EngineType) < 0 ||
         PyModule_AddType(module, &OperationType) < 0 ||
         PyModule_AddType(module, &HandleType) < 0 || PyModule_AddType(module, &PortType) < 0 ||
         !gpu_init(module) || PyType_Ready(&FramelessType) < 0 ||
         PyModule_AddObjectRef(module, "Frameless", (PyObject *)&FramelessType) < 0 ||
         ADD(FAULTY) || ADD(UNSIZED) || ADD(HOST) || ADD(DEVICE) || ADD(IN_PLACE) || ADD(EXACT) ||
         ADD(IN_PYTHON) ||
         ADD(QUESTION) || ADD(BARE_ANSWER) || ADD(ENGINE_TAGS) || ADD(LONGEST_NOTE) ||
         ADD(JOURNAL_LENGTH) || ADD(ALONE_BYTES) || ADD(BUCKET_BYTES) || ADD(LAST_TAG) ||
         ADD(ANY_TAG) || PyModule_AddStringMacro(module, MAIN_THREAD_ONLY) < 0))
        Py_CLEAR(module);
    return module;
}
