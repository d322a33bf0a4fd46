/* Launching on a GPU. CuPy links CUDA's runtime statically, so C calls CuPy's own binding, with the
 * GIL. Those calls may let other threads in. A bool result is false with an error set. */
#ifndef MPICOLL_GPU_H
#define MPICOLL_GPU_H

#include "binding.h"

#define NAMES(X)                                                                                 \
    X(gpu) X(for_engine) X(new_event) X(select) X(check_status) X(comm) X(size) X(check)         \
    X(explain) X(nccl) X(call_names) X(lock) X(acquire) X(release) X(getDevice) X(setDevice)     \
    X(eventRecord) X(eventQuery) X(streamWaitEvent) X(streamIsCapturing) X(allReduce) X(reduce)  \
    X(reduceScatter) X(broadcast) X(allGather) X(groupStart) X(groupEnd) X(ptr) X(data)          \
    X(device_id) X(get_device) X(dtype) X(shape) X(_c_contiguous) X(is_cuda)                     \
    X(is_contiguous) X(is_neg) X(is_conj) X(requires_grad) X(data_ptr) X(untyped_storage)
extern struct names {
    NAMES(DECLARE)
} names;

#define GET(object, name) PyObject_GetAttr(object, names.name)
#define LISTED(...)                                                                              \
    (PyObject *[]){__VA_ARGS__}, sizeof((PyObject *[]){__VA_ARGS__}) / sizeof(PyObject *)
/* The first of the rest is the object. */
#define CALL(name, ...) PyObject_VectorcallMethod(names.name, LISTED(__VA_ARGS__), NULL)
/* A function of cupy.cuda.runtime. */
#define CUDA(launch, name, ...) call_runtime(launch, names.name, LISTED(__VA_ARGS__))

/* For a result that only says whether there was an error. */
static inline bool succeeded(PyObject *result)
{
    Py_XDECREF(result);
    return result;
}

/* What may be exactly one of NCCL's own collectives. */
struct collective {
    enum movement movement;
    int element, op, root;
    char *source, *target; /* NULL where this rank has none */
    size_t block;
    bool may_drop_nan;
};

#define LAUNCH_OBJECTS(X)                                                                        \
    X(call) X(gpu) X(for_engine) X(connection) X(stream) X(ready) X(more_ready) X(completion)    \
    X(input) X(output) X(held) X(storages) X(stream_finders) X(found_stream) X(refusal)

/* One call's dealings with a GPU, which _native.pyi documents. */
typedef struct {
    PyObject_HEAD
    LAUNCH_OBJECTS(DECLARE)
    PyObject *runtime, *index, *spare_events, *nccl_stream; /* borrowed from `for_engine` */
    struct node in_order, in_landing;
    Operation *operation; /* valid while this is in the order as a collective, or landing */
    bool is_message, is_busy, is_awaited;
    char is_captured, is_blocking;
    int64_t started, check_at; /* `started` is 0 for a receive that may stand for any time */
    double timeout;
    uint64_t serial;         /* in the order of their sealing; 0 off NCCL's stream */
    struct collective plain; /* of a call that C has described; else its block is 0 */
} Launch;

extern PyTypeObject LaunchType;

static inline Py_ssize_t launch_count(const Operation *operation)
{
    return operation->launches ? PyTuple_GET_SIZE(operation->launches) : 0;
}

static inline Launch *launch_at(const Operation *operation, Py_ssize_t index)
{
    return (Launch *)PyTuple_GET_ITEM(operation->launches, index);
}

/* watchdog.c. A stay inside CUDA or NCCL, which no signal can end. */
struct stay {
    struct slot *slot;
    int capture_mode;
    PyObject *previous_device;
};
/* With `started` 0, the deadline runs from when it is first seen. */
void stay_begin(struct stay *, const char *call, int64_t started, double timeout);
void stay_end(struct stay *);
PyObject *bind_cuda(PyObject *module, PyObject *args);
PyObject *watched(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *await_stuck(PyObject *module, PyObject *rank);
void watchdog_reset(void);

/* launch.c */
Launch *launch_new(void);
bool launch_bind(Launch *, PyObject *gpu);
PyObject *call_runtime(Launch *, PyObject *name, PyObject *const *arguments, size_t count);
bool launch_hold_storage(Launch *, PyObject *storage);
bool launch_has_its_storages(Launch *);
/* The handle of what a stream finder gave, which means the same on every thread. */
PyObject *stream_handle(PyObject *found);
/* Makes the call even after an error, which then stays. */
#define FINALLY(is_sound, call)                                                                  \
    do {                                                                                         \
        PyObject *earlier = is_sound ? NULL : take_error();                                      \
        is_sound = after_finally(earlier, call);                                                 \
    } while (0)
bool after_finally(PyObject *error, PyObject *result);
/* `launch_query`, between an enter and a leave. */
int launch_poll(Launch *);
/* Makes its GPU the thread's, for the functions below. Each enter has a leave, even if it fails. */
bool launch_enter(Launch *, struct stay *);
bool launch_leave(Launch *, struct stay *, bool is_sound);
bool launch_mark_ready(Launch *, PyObject *stream);
bool launch_begin(Launch *, PyObject *stream);
bool launch_seal(Launch *);
/* 1 once the device has finished it, and then it lets go of its memory; -1 on an error. */
int launch_query(Launch *);
/* Makes the streams that are current now wait for it, once it is sealed. */
bool launch_precede(Launch *);

/* launch_order.c */
extern bool launches_in_program_order;
void order_leave(Launch *);
void order_reset(void);
PyObject *set_launches(PyObject *module, PyObject *args);
PyObject *order_remove(Launch *, PyObject *);
PyObject *order_is_first(PyObject *module, PyObject *launch);
PyObject *order_join_if_empty(Launch *, PyObject *);
PyObject *order_entries(PyObject *module, PyObject *);

/* nccl.c */
bool is_nccls_own(const struct collective *);
bool nccl_launch(Launch *, const struct collective *);
PyObject *nccl_has(PyObject *module, PyObject *args);
PyObject *nccl_collective(Launch *, PyObject *args);
PyObject *nccl_group(Launch *, PyObject *post);

/* landing.c */
PyObject *land(PyObject *module, PyObject *args);
void landing_reset(void);

#endif
