/* One call's dealings with a GPU: what it waits for, what it holds, and when it is over. */
#include "gpu.h"

enum { NOT_READY = 600, LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };

struct names names;

/* On NCCL's stream: the last launch to be sealed, and the last that a stream of the program's waits
 * for, which then waits for all before it too. */
static uint64_t sealed, awaited;

Launch *launch_new(void) { return (Launch *)PyType_GenericAlloc(&LaunchType, 0); }

bool launch_bind(Launch *self, PyObject *gpu)
{
    if (self->gpu)
        return true;
    Py_XSETREF(self->for_engine, GET(gpu, for_engine));
    if (!self->for_engine)
        return false;
    PyObject **fields = PySequence_Fast_ITEMS(self->for_engine);
    self->runtime = fields[0], self->index = fields[1];
    self->spare_events = fields[2], self->nccl_stream = fields[3];
    self->gpu = Py_NewRef(gpu);
    return true;
}

PyObject *call_runtime(Launch *self, PyObject *name, PyObject *const *arguments, size_t count)
{
    PyObject *function = Py_XNewRef(PyDict_GetItemWithError(self->runtime, name));
    PyObject *result = function ? PyObject_Vectorcall(function, arguments, count, NULL)
                                : PyErr_Format(PyExc_AttributeError, "CuPy lacks %U", name);
    Py_XDECREF(function);
    return result;
}

/* To a list that is made when it is first needed, which for most calls is never. */
static bool append(PyObject **list, PyObject *item)
{
    return (*list || (*list = PyList_New(0))) && PyList_Append(*list, item) == 0;
}

static void watch(Launch *self, struct stay *stay)
{
    const char *call = self->call ? PyUnicode_AsUTF8(self->call) : NULL;
    if (self->call && !call)
        PyErr_Clear();
    stay_begin(stay, call ? call : "a call", self->started, self->timeout);
}

bool launch_enter(Launch *self, struct stay *stay)
{
    watch(self, stay);
    if (!self->gpu) {
        PyErr_SetString(PyExc_SystemError, "a launch has no GPU");
        return false;
    }
    PyObject *current = call_runtime(self, names.getDevice, NULL, 0);
    int is_own = current ? PyObject_RichCompareBool(current, self->index, Py_EQ) : -1;
    Py_XDECREF(current);
    return is_own > 0 || (!is_own && (stay->previous_device = CALL(select, self->gpu)));
}

bool after_finally(PyObject *error, PyObject *result)
{
    bool is_sound = succeeded(result) && !error;
    if (error)
        raise_error(error);
    Py_XDECREF(error);
    return is_sound;
}

bool launch_leave(Launch *self, struct stay *stay, bool is_sound)
{
    if (stay->previous_device && stay->previous_device != Py_None)
        FINALLY(is_sound, CUDA(self, setDevice, stay->previous_device));
    Py_XDECREF(stay->previous_device);
    stay_end(stay);
    return is_sound;
}

/* An event that is done when all that is now queued on the stream is. */
static PyObject *mark(Launch *self, PyObject *stream)
{
    PyObject *spares = self->spare_events, *event;
    Py_ssize_t count = PyList_GET_SIZE(spares);
    if (count) {
        event = PyList_GET_ITEM(spares, count - 1);
        Py_SET_SIZE(spares, count - 1);
    } else {
        event = CALL(new_event, self->gpu);
    }
    if (event && !succeeded(CUDA(self, eventRecord, event, stream)))
        Py_CLEAR(event);
    return event;
}

bool launch_mark_ready(Launch *self, PyObject *stream)
{
    PyObject *event = mark(self, stream);
    if (!self->ready)
        return (self->ready = event);
    bool is_marked = event && append(&self->more_ready, event);
    Py_XDECREF(event);
    return is_marked;
}

bool launch_hold_storage(Launch *self, PyObject *storage)
{
    PyObject *address = CALL(data_ptr, storage);
    PyObject *pair = address ? PyTuple_Pack(2, storage, address) : NULL;
    bool is_held = pair && append(&self->storages, pair);
    Py_XDECREF(pair);
    if (is_held && PyObject_Not(address)) {
        PyErr_SetString(PyExc_TypeError, "the tensor has no memory of its own");
        is_held = false;
    }
    Py_XDECREF(address);
    return is_held;
}

/* No reference keeps a storage from being resized, as FSDP does, which frees its memory. That is
 * in order only once the program's stream waits for the call. */
bool launch_has_its_storages(Launch *self)
{
    if (!self->storages || self->is_blocking || self->is_awaited ||
        (self->serial && self->serial <= awaited))
        return true;
    PyObject *storages = Py_NewRef(self->storages);
    int is_same = 1;
    for (Py_ssize_t index = 0; is_same > 0 && index < PyList_GET_SIZE(storages); index++) {
        PyObject **pair = PySequence_Fast_ITEMS(PyList_GET_ITEM(storages, index));
        PyObject *address = CALL(data_ptr, pair[0]);
        is_same = address ? PyObject_RichCompareBool(address, pair[1], Py_EQ) : -1;
        Py_XDECREF(address);
    }
    Py_DECREF(storages);
    if (!is_same)
        PyErr_SetString(PyExc_RuntimeError,
                        "a tensor's storage was resized while a call was using it. Call the "
                        "work's wait() or wait_stream() first");
    return is_same > 0;
}

bool launch_begin(Launch *self, PyObject *stream)
{
    bool is_sound = launch_has_its_storages(self);
    if (is_sound)
        Py_XSETREF(self->stream, Py_NewRef(stream));
    if (is_sound && self->ready)
        is_sound = succeeded(CUDA(self, streamWaitEvent, stream, self->ready));
    PyObject *more = self->more_ready;
    for (Py_ssize_t index = 0; is_sound && more && index < PyList_GET_SIZE(more); index++)
        is_sound = succeeded(CUDA(self, streamWaitEvent, stream, PyList_GET_ITEM(more, index)));
    return is_sound;
}

bool launch_seal(Launch *self)
{
    bool is_due = self->stream && !self->completion;
    if (is_due && (self->completion = mark(self, self->stream)) &&
        count_in(self->stream) == count_in(self->nccl_stream))
        self->serial = ++sealed;
    order_leave(self);
    return !is_due || self->completion;
}

/* Not by `Event.done`, which takes a fault of the device for "not yet", for ever. */
int launch_query(Launch *self)
{
    if (self->completion && !self->is_captured) {
        PyObject *status = CUDA(self, eventQuery, self->completion);
        long code = status ? PyLong_AsLong(status) : -1;
        if (status && code && code != NOT_READY)
            succeeded(CALL(check_status, self->gpu, status));
        Py_XDECREF(status);
        if (code)
            return PyErr_Occurred() ? -1 : 0;
    }
    return self->held && PyList_SetSlice(self->held, 0, PY_SSIZE_T_MAX, NULL) < 0 ? -1 : 1;
}

/* Stream 0 waits for per-thread streams too. */
PyObject *stream_handle(PyObject *found)
{
    PyObject *handle = PyLong_Check(found) ? Py_NewRef(found) : GET(found, ptr);
    long number = handle && PyLong_Check(handle) ? count_in(handle) : 0;
    if (number == LEGACY_STREAM || number == PER_THREAD_STREAM)
        Py_SETREF(handle, PyLong_FromLong(0));
    return handle;
}

static int is_capturing(Launch *self, PyObject *stream)
{
    PyObject *answer = CUDA(self, streamIsCapturing, stream);
    int is_true = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return is_true;
}

bool launch_precede(Launch *self)
{
    /* An event of a capture means nothing once that has ended. */
    int is_live = self->is_captured ? is_capturing(self, self->stream) : 1;
    bool is_sound = is_live >= 0 && launch_has_its_storages(self);
    PyObject *finders = Py_XNewRef(self->stream_finders);
    for (Py_ssize_t at = 0; is_sound && is_live && finders && at < Py_SIZE(finders); at++) {
        PyObject *found = PyObject_CallOneArg(PyTuple_GET_ITEM(finders, at), self->index);
        PyObject *stream = found ? stream_handle(found) : NULL;
        is_sound = stream && succeeded(CUDA(self, streamWaitEvent, stream, self->completion));
        Py_XDECREF(found);
        Py_XDECREF(stream);
    }
    Py_XDECREF(finders);
    self->is_awaited |= is_sound;
    if (is_sound && self->serial > awaited)
        awaited = self->serial;
    return is_sound;
}

static PyObject *create(UNUSED PyTypeObject *type, UNUSED PyObject *args, UNUSED PyObject *keywords)
{
    return (PyObject *)launch_new();
}

static PyObject *get_held(Launch *self, UNUSED void *closure)
{
    return self->held || (self->held = PyList_New(0)) ? Py_NewRef(self->held) : NULL;
}

static int traverse(Launch *self, visitproc visit, void *arg)
{
#define VISIT(name) Py_VISIT(self->name);
    LAUNCH_OBJECTS(VISIT)
    return 0;
}

/* A stream that waits for an event is not affected when that is recorded again. */
static void give_events_back(Launch *self)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (self->ready)
        PyList_Append(self->spare_events, self->ready);
    if (self->more_ready)
        PyList_SetSlice(self->spare_events, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, self->more_ready);
    if (self->completion)
        PyList_Append(self->spare_events, self->completion);
    PyErr_Restore(type, value, traceback);
}

/* Any cycle goes through one of its lists, which can be cleared, so this needs no tp_clear. */
static void dealloc(Launch *self)
{
    PyObject_GC_UnTrack(self);
    if (self->in_order.next)
        order_leave(self);
    if (self->gpu)
        give_events_back(self);
#define RELEASE(name) Py_XDECREF(self->name);
    LAUNCH_OBJECTS(RELEASE)
    Py_TYPE(self)->tp_free(self);
}

static PyObject *none_if(bool is_sound) { return is_sound ? Py_NewRef(Py_None) : NULL; }

static PyObject *bind(Launch *self, PyObject *gpu) { return none_if(launch_bind(self, gpu)); }

static PyObject *hold_storage(Launch *self, PyObject *storage)
{
    return none_if(launch_hold_storage(self, storage));
}

static PyObject *mark_ready(Launch *self, PyObject *stream)
{
    struct stay stay;
    bool is_sound = launch_enter(self, &stay) && launch_mark_ready(self, stream);
    return none_if(launch_leave(self, &stay, is_sound));
}

static PyObject *begin(Launch *self, PyObject *stream)
{
    struct stay stay;
    bool is_sound = launch_enter(self, &stay) && launch_begin(self, stream);
    return none_if(launch_leave(self, &stay, is_sound));
}

static PyObject *seal(Launch *self, UNUSED PyObject *nothing)
{
    struct stay stay;
    if (self->stream && !launch_leave(self, &stay, launch_enter(self, &stay) && launch_seal(self)))
        return NULL;
    order_leave(self);
    return PyBool_FromLong(self->completion && !self->is_captured);
}

int launch_poll(Launch *self)
{
    struct stay stay;
    if (!self->completion)
        return launch_query(self);
    int is_complete = launch_enter(self, &stay) ? launch_query(self) : -1;
    return launch_leave(self, &stay, is_complete >= 0) ? is_complete : -1;
}

static PyObject *is_complete(Launch *self, UNUSED PyObject *nothing)
{
    int answer = launch_poll(self);
    return answer < 0 ? NULL : PyBool_FromLong(answer);
}

static PyObject *run(Launch *self, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs < 1)
        return PyErr_Format(PyExc_TypeError, "expected a function");
    struct stay stay;
    watch(self, &stay);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)nargs - 1, NULL);
    stay_end(&stay);
    return result;
}

static PyObject *get_finders(Launch *self, UNUSED void *closure)
{
    return self->stream_finders ? Py_NewRef(self->stream_finders) : PyTuple_New(0);
}

static int set_finders(Launch *self, PyObject *value, UNUSED void *closure)
{
    PyObject *finders = PySequence_Tuple(value);
    if (finders)
        Py_XSETREF(self->stream_finders, finders);
    return finders ? 0 : -1;
}

#define MEMBER(name, type, flags) {#name, type, offsetof(Launch, name), flags, NULL}

PyTypeObject LaunchType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mpicoll._engine._native.Launch",
    .tp_basicsize = sizeof(Launch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_traverse = (traverseproc)traverse,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("bind", bind, METH_O),
        METHOD("hold_storage", hold_storage, METH_O),
        METHOD("mark_ready", mark_ready, METH_O),
        METHOD("join_if_empty", order_join_if_empty, METH_NOARGS),
        METHOD("leave", order_remove, METH_NOARGS),
        METHOD("begin", begin, METH_O),
        METHOD("collective", nccl_collective, METH_VARARGS),
        METHOD("group", nccl_group, METH_O),
        METHOD("seal", seal, METH_NOARGS),
        METHOD("is_complete", is_complete, METH_NOARGS),
        METHOD("run", run, METH_FASTCALL),
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"held", (getter)get_held}, {"stream_finders", (getter)get_finders, (setter)set_finders},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        MEMBER(call, T_OBJECT, 0),
        MEMBER(connection, T_OBJECT, 0),
        MEMBER(is_captured, T_BOOL, 0),
        MEMBER(is_blocking, T_BOOL, READONLY),
        MEMBER(stream, T_OBJECT, READONLY),
        MEMBER(found_stream, T_OBJECT, READONLY),
        {0},
    },
};

static void forget_parent(void)
{
    watchdog_reset();
    order_reset();
    landing_reset();
}

bool gpu_init(PyObject *module)
{
    static PyMethodDef functions[] = {
        METHOD("bind_cuda", bind_cuda, METH_VARARGS),
        METHOD("watched", watched, METH_FASTCALL),
        METHOD("await_stuck", await_stuck, METH_O),
        METHOD("set_launches", set_launches, METH_VARARGS),
        METHOD("is_first_to_launch", order_is_first, METH_O),
        METHOD("waiting_to_launch", order_entries, METH_NOARGS),
        METHOD("is_nccls_own", nccl_has, METH_VARARGS),
        METHOD("land", land, METH_VARARGS),
        {0},
    };
#define INTERN(name) && (names.name = PyUnicode_InternFromString(#name))
    pthread_atfork(NULL, NULL, forget_parent);
    return PyModule_AddType(module, &LaunchType) == 0 &&
           PyModule_AddFunctions(module, functions) == 0 NAMES(INTERN);
}
