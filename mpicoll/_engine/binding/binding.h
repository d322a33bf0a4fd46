/* The Python face of the engine. _native.pyi documents what Python sees of it.
 *
 * Everything here needs the GIL. No Python runs while the hub's lock is held, so a signal handler
 * finds the engine whole wherever it strikes. */
#ifndef MPICOLL_BINDING_H
#define MPICOLL_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL mpicoll_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "../core/progress.h"

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "shapes travel as they are");

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}
#define UNUSED __attribute__((unused))

/* The rest of Kind in call.py. */
enum {
    GATHERV = MOVEMENT_COUNT, ALLGATHERV, SCATTERV, ALLTOALLV, REDISTRIBUTE, EXCHANGE,
    BROADCAST_OBJECT, GATHER_OBJECT, ALLGATHER_OBJECT, SCATTER_OBJECT,
    CONNECT, ALLREDUCE_MANY, BROADCAST_MANY, SPLIT, SPLIT_BY_NODE, DUP, DECLARE_GROUPS,
    FSUM, ALLREDUCE_OBJECT,
    BROADCAST_SHARED, ZEROS_SHARED,
    GRID, GRID_SCATTER, GRID_GATHER, GRID_ALLGATHER, FILL_HALO,
    SEND, RECV, SENDRECV, SEND_OBJECT, RECV_OBJECT, PROBE, SUBGROUP,
};

/* Origin in dtypes.py. */
enum { ORIGIN_NUMPY = 0, ORIGIN_SCALAR = 1, ORIGIN_CPU_TENSOR = 4, ORIGIN_PYTHON_INTS = 5 };

enum { OP_AVG = OP_COUNT /* another name of the mean */, OP_ARGMIN, OP_ARGMAX, OP_NAMES };
enum { OWN_DIMS = 9, JOURNAL_LENGTH = 64 };

/* Call in call.py, but for its kind. */
struct call {
    PyObject *x, *out, *op, *root, *counts, *dst, *src, *tag, *with_details, *axis;
};

/* An array that can be used as it lies. Not to be copied: `shape` may point at `own_shape`. */
struct array {
    char *data;
    int element, origin, ndim;
    uint64_t key; /* of its dtype */
    size_t itemsize;
    const npy_intp *shape;
    PyArray_Descr *dtype; /* borrowed; NULL for a tensor */
    PyObject *pickle;     /* borrowed; of a dtype that is no element */
    npy_intp own_shape[OWN_DIMS];
};

/* In place of `ndim`, for the history. */
enum { NO_ARRAY = -1, A_LIST = -2, A_TUPLE = -3, A_DICT = -4 };

/* A call in the group's history. It holds no array. */
struct record {
    uint64_t serial, number;
    int64_t started;
    int kind, op, root, dst, src, tag, element, ndim;
    int axis, to_axis;
    bool has_ended;
    PyObject *dtype, *label, *details, *error;
    npy_intp shape[OWN_DIMS];
};

typedef struct Engine {
    PyObject_HEAD
    struct engine core;
    struct Engine *next_to_tend;
    struct piece segment; /* under the core's local link */
    int spins;
    bool is_halted, is_forked, is_concluding, is_tended;
    bool never_sleeps;  /* in a wait, since other ranks may need MPI to make progress here */
    bool has_lapses;    /* or has ever had */
    bool is_dropped;    /* its group, by the program */
    const void *caller; /* the thread that is inside a collective */
    struct Operation *awaited; /* by that thread, if it is a nonblocking one */
    double timeout;    /* 0 for none */
    int64_t probed_at; /* when Python last looked after it for a probe that polls */
    uint64_t label_key, serial;
    PyObject *label, *adapter, *supervisor, *tracer, *interruption;
    PyObject *connection; /* to NCCL, once the group has one */
    struct record journal[JOURNAL_LENGTH];
} Engine;

enum { INLINE_REFERENCES = 3, INLINE_ROOM = 224 };

typedef struct Operation {
    PyObject_HEAD
    struct work work;
    Engine *engine;
    struct Operation *next, *next_held; /* in reap.c's lists */
    int kind, shown_kind, op, origin, dst, src, tag, waiters;
    int axis, to_axis; /* as given */
    bool with_details, is_blocking, is_adapted, is_tracked;
    bool is_held, is_answered /* by Python */, is_abandoned, is_concluded;
    char is_warned, is_dropped, is_launched;
    char is_followed; /* by a callback of the program's */
    bool has_lapsed;  /* a receive's wait has timed out, and the program has not seen it end */
    bool is_poll;     /* a probe that does not wait, which is kept out of the history */
    bool has_limit;   /* a probe with a timeout of its own, in place of the group's */
    bool is_blocked;  /* some thread waits for it with no limit of its own */
    _Atomic bool has_ended; /* it is done, or only has to be concluded */
    bool is_done;
    unsigned long thread;
    int64_t started;
    /* Of a message: since when it is waited for, or 0; and for how long before that. */
    int64_t awaited_at, waited;
    unsigned asks; /* waits and polls */
    double timeout;
    uint64_t label_key, serial;
    const struct note *row; /* of a `v` call, where this rank knows it */
    void *blocks;           /* allocated beyond `room`, as a list */
    size_t room_used;
    bool (*finish)(struct Operation *); /* makes the result of what was folded */
    void *prepared;                     /* for that */
    /* As given, but a container as it was then. `given_out` is the container itself. */
    PyObject *x, *out, *given_out, *counts, *label;
    PyObject *given_dst; /* of an exchange or a redistribute */
    PyObject *scratch; /* stands in for a strided `out` */
    PyObject *references[INLINE_REFERENCES], *more_references;
    PyObject *task, *trace_id, *callbacks;
    PyObject *launches;  /* a tuple: its dealings with a GPU */
    PyObject *receive;   /* the inner operation by which its task receives */
    PyObject *old_dtype; /* of the call whose record it took over */
    PyObject *result, *error, *envelope, *excused;
    alignas(16) char room[INLINE_ROOM];
} Operation;

/* The base of mpicoll.Work. */
typedef struct {
    PyObject_HEAD
    Operation *operation;
    char reports; /* nobody has seen the outcome, so a failure is logged if this is dropped */
} Handle;

extern PyTypeObject EngineType, OperationType, HandleType, PortType, FramelessType;
extern struct hub hub;
extern struct progress progress;

/* What the engine needs of Python. */
#define HOOKS(X)                                                                                 \
    X(any_source) X(op_names) X(dumps) X(loads) X(element_info) X(dtype_of) X(as_tensor) X(quote)  \
    X(is_interruption) X(log_unseen) X(held) X(advance) X(due_callbacks) X(run_callbacks)        \
    X(kinds) X(work_type) X(waiting) X(withdrawn) X(any_tag) X(status_type) X(status_of_gpu)       \
    X(gpu_libraries) X(learn_library) X(take_memory)
#define DECLARE(name) PyObject *name;
extern struct hooks {
    HOOKS(DECLARE)
} hooks;

static inline Operation *operation_of(struct work *work) { return OWNER(work, Operation, work); }

/* Of an int. Below 0 if it is, or is no count of anything. */
static inline long count_in(PyObject *number)
{
    int overflow;
#if PY_VERSION_HEX >= 0x030c0000
    if (PyUnstable_Long_IsCompact((PyLongObject *)number))
        return PyUnstable_Long_CompactValue((PyLongObject *)number);
#else
    if ((size_t)Py_SIZE(number) <= 1)
        return Py_SIZE(number) ? ((PyLongObject *)number)->ob_digit[0] : 0;
#endif
    return PyLong_AsLongAndOverflow(number, &overflow);
}

/* tensors.c. False, or NULL, with an error set only if it is an interruption. */
bool describe_tensor(struct array *, PyObject *);
PyObject *storage_of(PyObject *tensor);
PyObject *claim_storage(PyObject *module, PyObject *storage);
PyObject *allocate_tensor(struct array *, PyObject *like);
PyObject *view_tensor(PyObject *module, PyObject *tensor);
PyObject *use_exchange_api(PyObject *module, PyObject *wanted);
void forget_error(void);
/* Tells autograd that the tensors in `out` are written. False with any error. */
bool bump_versions(const Operation *);
static inline bool note_writes(const Operation *operation)
{
    return !operation->work.has_out || PyArray_CheckExact(operation->out) ||
           bump_versions(operation);
}

/* arrays.c, likewise. What the memory needs is kept alive by the operation. */
void arrays_init(void);
PyArray_Descr *dtype_of(int element, const char *pickle, size_t bytes); /* NULL with an error */
bool is_number(PyObject *);
bool read_array(Operation *, struct array *, PyObject *, bool writes);
bool read_input(Operation *, struct array *, PyObject *); /* also numbers and any strides */
bool read_out(Operation *, struct array *, PyObject *);   /* also simple strides */
bool read_in_place(Operation *, struct array *, PyObject *); /* with the strides that it has */
PyObject *allocate(Operation *, struct array *, PyObject *like);
size_t bytes_of(const struct array *, int first_axis);
uint64_t key_of(const struct array *, int first_axis);
const struct note *write_note(Operation *, const struct array *, int first_axis);
bool may_get_gpu_array(const Operation *);

/* describe.c and many.c: fill in the work. False for a call that Python has to adapt or refuse;
 * an error is set only if pickling raised it, or it is an interruption. `shown` is for the
 * history. */
bool describe(Operation *, const struct call *, struct array *shown);
bool describe_many(Operation *, const struct call *);
bool are_apart(Operation *, const struct entry *, size_t count);
bool digest_key(PyObject *, uint64_t *digest);
PyObject *entries_key(PyObject *module, PyObject *args);
PyObject *many_result(Operation *);
uint64_t add_entry(uint64_t sum, uint64_t name, uint64_t array_key);
bool snapshot_container(PyObject **container);
PyObject **snapshot_by_rank(Operation *, PyObject **list);

/* describe_blocks.c */
bool describe_blocks(Operation *, const struct call *, struct array *shown);
PyObject *blocks_result(Operation *);

/* halos.c */
bool describe_halo(Operation *, const struct call *, struct array *shown);
PyObject *engine_dissenters(Engine *, PyObject *);
PyObject *engine_stray_face(Engine *, PyObject *);

/* integers.c. A sum or product that has Python's ints on any rank goes to Python, unless every
 * rank's values are too small to wrap. */
bool note_python_int(Operation *, const struct array *, PyObject *x); /* false beyond int64 */
void note_magnitude(Operation *, const char *int64s, size_t bytes);

/* probe.c, as `describe`, `wait_for` and `make_result`. */
bool describe_probe(Operation *, const struct call *);
int wait_for_probe(Operation *);
PyObject *probe_result(Operation *);

/* The files of gpu.h. */
bool gpu_init(PyObject *module);
/* As `describe`, for a fixed collective on plain GPU arrays, whose op and root have been read. */
bool describe_launch(Operation *, struct array *shown);
void launches_enlist(Operation *); /* as it is queued */
/* Whether even a nonblocking call has to launch before it returns. */
bool launches_are_prompt(const Operation *);
/* For one that the engine holds. False if it is Python's. */
bool launches_take(Operation *);
int launches_advance(void); /* 1 if any got further; -1 on an error */
bool launches_order_streams(Operation *);
void launches_conclude(Operation *);

/* folds.c */
bool describe_fold(Operation *, const struct call *, struct array *shown);
/* Reads `out`, or allocates, and sets `data`. `element` is the array's own, or one of 8 bytes. */
bool take_result(Operation *, struct array *, int element);
PyObject *fold_key(PyObject *module, PyObject *args);

/* fsum.c */
bool describe_fsum(Operation *, const struct call *, struct array *shown);
PyObject *find_window(PyObject *module, PyObject *args);
PyObject *add_columns(PyObject *module, PyObject *args);
PyObject *round_sums(PyObject *module, PyObject *args);
PyObject *in_ieee_mode(PyObject *module, PyObject *const *, Py_ssize_t);

/* results.c: a new reference, or NULL with an error. */
PyArray_Descr *dtype_in(const struct note *);
PyObject *make_result(Operation *);
/* An array of the note's shape, with `rows` at `axis` if there are any. It may take `*data`. */
PyObject *wrap_result(const struct note *, const uint64_t *rows, int axis, char **data);

/* operation.c */
Operation *operation_new(Engine *, int kind);
/* Takes over the reference. False for NULL. */
bool operation_keep(Operation *, PyObject *);
void *operation_allocate(Operation *, size_t bytes); /* zeroed */
void operation_track(Operation *);
void operation_release(Operation *);
void operation_log_if_unseen(Operation *);
PyObject *handle_new(Operation *);
PyObject *ended_work(PyObject *module, PyObject *args);
PyObject *take_error(void);
void raise_error(PyObject *);

/* await.c: the program's own waits for a nonblocking call. As `wait_for`; a glance never waits. */
int await_operation(Operation *, double seconds, bool is_launch_enough, bool is_glance);
/* Starts a receive that was deferred. One that has lapsed is wanted again, if it `claims`. */
void operation_insist(Operation *, bool claims);
/* Whether it was a receive that had lapsed, and is now withdrawn. */
bool operation_give_up(Operation *);

/* reap.c. With the lock: moves the hub's reports to lists that the GIL guards. */
void take_reports(void);
/* Concludes what has ended. 1 if anything had; -1 on an interruption. */
int reap(void);
PyObject *read_envelope(Operation *, void *);
PyObject *release_abandoned(PyObject *module, PyObject *);

/* journal.c */
int64_t coarse_now_ns(void);
void journal_begin(Operation *, const struct array *shown, PyObject *details);
void journal_end(Operation *, PyObject *error_text);
PyObject *journal_entry(const struct record *);
PyObject *journal_read(Engine *, PyObject *);
void journal_clear(Engine *);

/* wait.c */
struct goal {
    Engine *engine;       /* which an interruption breaks */
    Operation *operation; /* until it is done */
    bool is_launch_enough;
    /* or until this is true; or, with neither, until Python has nothing to do */
    PyObject *predicate;
    bool has_polled;     /* the caller has just now, and still holds the lock */
};

/* Whether this thread is in a wait, so that only a signal handler can be making a call. */
extern _Thread_local bool is_inside __attribute__((tls_model("initial-exec")));
extern _Thread_local int callback_depth __attribute__((tls_model("initial-exec")));
extern int waiters;
extern _Atomic int64_t looked_at;
extern _Thread_local bool is_in_dummy __attribute__((tls_model("initial-exec")));
extern struct mpi_thread {
    enum { ANY_THREAD, ONE_AT_A_TIME, ONLY_THIS } level;
    const void *id;
} mpi_thread;

#define MAIN_THREAD_ONLY                                                                         \
    "MPI was started for its main thread only. Make the call there, or set "                     \
    "mpi4py.rc.thread_level = \"multiple\" before MPI starts"

/* Cheaper than pthread_self. */
static inline const void *this_thread(void) { return &is_inside; }

void lock_slowly(void);
static inline void lock(void)
{
    if (!hub_try_lock(&hub))
        lock_slowly();
}
static inline void unlock(void) { hub_unlock(&hub); }
static inline bool may_call_mpi(void)
{
    /* A Dummy's caller has promised nothing about what other threads do in MPI meanwhile. */
    return mpi_thread.level == ANY_THREAD || mpi_thread.id == this_thread() ||
           (mpi_thread.level == ONE_AT_A_TIME && !is_in_dummy);
}

/* False, with an error, if this thread may not use the engine now. */
bool may_enter(Engine *);
/* 1 once it is reached, 0 if `seconds` passed first, -1 on an error. Below 0 there is no limit. */
int wait_for(const struct goal *, double seconds);
/* Does what Python has to, without waiting. 1 if anything moved; -1 on an error. */
int serve(bool is_due);
int run_callbacks(bool is_blocked);
/* Breaks the group by the error that is set, and leaves it set. */
void interrupt(Engine *);
void leave_engine(void);

/* submit.c */
PyObject *engine_run(Engine *, PyObject *const *, Py_ssize_t);
PyObject *engine_start(Engine *, PyObject *const *, Py_ssize_t);
PyObject *engine_step(Engine *, PyObject *const *, Py_ssize_t);
PyObject *engine_meet(Engine *, PyObject *);
PyObject *engine_trade(Engine *, PyObject *);

/* engine_type.c */
void engine_halt(Engine *, bool is_broken);
/* Has Python look after it soon, unless it has halted. */
void engine_summon(Engine *);

/* countdown.c */
PyObject *die_within(PyObject *module, PyObject *args);

/* mpi4py.c. It describes a call that has the name of one of mpi4py's in place of `with_details`. */
bool describe_mpi4py(Operation *, const struct call *, struct array *shown);
PyObject *install_mpi4py(PyObject *module, PyObject *args);
PyObject *mpi4py_runner(PyObject *module, PyObject *args);
PyObject *mpi4py_receiver(PyObject *module, PyObject *args); /* mpi4py_receive.c */

/* mapping.c. A descriptor below 0 stands for memory that only forked children share. */
void *map_file(int descriptor, size_t bytes); /* NULL with an error */
PyObject *map_bytes(PyObject *module, PyObject *args);
PyObject *seal_bytes(PyObject *module, PyObject *args);

/* port_type.c. These serve an engine's control port too. */
int read_address(PyObject *, void *address);
PyObject *send_record(struct port *, PyObject *args);
PyObject *hand_over(struct node *letters, PyObject *inbox);
PyObject *unreached_by(struct port *);

#endif
