/* The fast path: a blocking call on a number, or on contiguous NumPy arrays and CPU tensors.
 *
 * It takes only calls that are certainly valid, and posts exactly what the general path would, so
 * ranks may mix the two. All else goes to `general`. A step that does not end promptly goes to
 * `resume`, which has the deadline, the signals and the error messages. */
#include "arrays.h"

enum {
    PATIENCE_NS = 1000 * 1000,
    /* Releasing the GIL costs more than moving this many bytes. */
    KEEP_GIL_BYTES = 16 * 1024,
};

struct arguments {
    PyObject *kind, *x, *out, *op, *root;
};

/* One rank's piece, of shape S. `stacked` is N where the array has to be (N, *S), else 0. */
static inline bool read_piece(struct array *piece, PyObject *object, bool writes, int stacked)
{
    if (!describe(piece, object, writes))
        return false;
    if (!stacked)
        return true;
    if (piece->ndim == 0 || piece->shape[0] != stacked)
        return false;
    piece->ndim--;
    piece->shape++;
    return true;
}

/* A result of N such pieces. */
static PyObject *allocate_stack(struct array *piece, int stacked)
{
    npy_intp shape[NPY_MAXDIMS + 1];
    shape[0] = stacked;
    for (int axis = 0; axis < piece->ndim; axis++)
        shape[axis + 1] = piece->shape[axis];
    struct array stack = {.type_number = piece->type_number, .ndim = piece->ndim + 1,
                          .shape = shape, .is_tensor = piece->is_tensor};
    PyObject *result = allocate(&stack, NULL);
    piece->data = stack.data;
    return result;
}

static bool is_disjoint_or_in_place(const struct step *step, int rank, int in_stack, int out_stack)
{
    uintptr_t source = (uintptr_t)step->source, target = (uintptr_t)step->target;
    size_t block = step->block, own = (size_t)rank * block;
    return source + (size_t)(in_stack ? in_stack : 1) * block <= target ||
           target + (size_t)(out_stack ? out_stack : 1) * block <= source ||
           source + (in_stack ? own : 0) == target + (out_stack ? own : 0);
}

static long small_integer(PyObject *object)
{
    int overflow;
    return object && PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
}

/* Fills in the step. Returns a new reference to the call's result, or NULL for the general path. */
static PyObject *prepare(Channel *self, const struct arguments *args)
{
    struct step *step = &self->channel.step;
    int rank = self->channel.rank, size = self->channel.size;
    long kind = PyLong_AsLong(args->kind), root = small_integer(args->root), op = 0;
    if (kind < 0 || kind >= MOVEMENT_COUNT || root < 0 || root >= size)
        return NULL;
    enum movement movement = (enum movement)kind;
    if (is_reduction(movement)) {
        op = PyUnicode_CheckExact(args->op)
                 ? small_integer(PyDict_GetItem(self->op_codes, args->op)) : -1;
    }
    step->movement = movement;
    step->root = (int)root;
    step->call_key = call_key(self->label_key, (int)kind, (int)op, (int)root);
    step->data_key = step->flags = step->block = 0;
    step->source = step->target = NULL;
    struct entry *entry = journal_draft(&self->journal);
    entry->kind = (int)kind, entry->op = (int)op, entry->root = (int)root, entry->type_number = -1;
    if (movement == BARRIER)
        return Py_NewRef(Py_None);

    bool from_root = movement == BROADCAST || movement == SCATTER;
    bool sends = !from_root || rank == root;
    bool receives = movement == REDUCE || movement == GATHER ? rank == root
                                                             : movement != EXSCAN || rank != 0;
    int in_stack = movement == SCATTER || movement == REDUCE_SCATTER || movement == ALLTOALL
                       ? size : 0;
    int out_stack = movement == GATHER || movement == ALLGATHER || movement == ALLTOALL ? size : 0;
    bool has_x = sends || (movement == BROADCAST && args->x != Py_None);
    bool has_out = receives && args->out != Py_None;
    if (!has_x && !has_out) {
        step->flags = UNSIZED;
        return Py_NewRef(Py_None);
    }

    struct array x, out, *piece = has_x ? &x : &out;
    if (has_x && !read_piece(&x, args->x, false, in_stack))
        return NULL;
    if (has_out && args->out == args->x && in_stack == out_stack && has_x && x.is_tensor)
        out.data = x.data; /* every tensor is writable, and describing one is not free */
    else if (has_out && !(read_piece(&out, args->out, true, out_stack) && is_alike(piece, &out)))
        return NULL;
    const struct known_dtype *dtype = known_dtype(piece->type_number);
    if (!dtype || !dtype->known ||
        (is_reduction(movement) &&
         !reducer_find(&step->reducer, (enum element)dtype->element, (enum op)op)))
        return NULL;
    entry_describe(entry, piece->type_number, has_x ? in_stack : out_stack, piece->shape,
                   piece->ndim);
    step->flags = HOST;
    step->data_key = data_key(dtype->key, piece->shape, piece->ndim);
    step->block = bytes_of(piece);
    step->source = sends ? x.data : NULL;
    if (from_root && sends)
        write_note(step, x.type_number, x.is_tensor ? ORIGIN_CPU_TENSOR : ORIGIN_NUMPY, x.shape,
                   x.ndim);
    if (!receives)
        return Py_NewRef(Py_None);

    if (has_out) {
        step->target = out.data;
        bool safe = !sends || is_disjoint_or_in_place(step, rank, in_stack, out_stack);
        return safe ? Py_NewRef(args->out) : NULL;
    }
    PyObject *result = out_stack ? allocate_stack(piece, out_stack)
                                 : allocate(piece, in_stack ? NULL : args->x);
    step->target = piece->data;
    return result;
}

enum status run_briefly(Channel *self)
{
    struct channel *channel = &self->channel;
    if (channel->step.block * (size_t)channel->size <= KEEP_GIL_BYTES) {
        for (int spins = self->spins; spins >= 0; spins--) {
            enum status status = channel_advance(channel);
            if (status != BLOCKED && status != MOVING)
                return status;
            cpu_relax();
        }
    }
    return poll_released(self, PATIENCE_NS);
}

/* For a rank that passed no array: one like the root's, if that is an array on the host. */
static PyObject *allocate_from_note(Channel *self)
{
    const struct note *note = channel_note(&self->channel);
    npy_intp shape[NOTE_DIMS];
    for (int axis = 0; axis < note->ndim; axis++)
        shape[axis] = (npy_intp)note->shape[axis];
    if (note->origin != ORIGIN_NUMPY && note->origin != ORIGIN_CPU_TENSOR)
        return NULL;
    PyArray_Descr *dtype = PyArray_DescrFromType(note->type_number);
    if (!dtype)
        return NULL;
    struct array piece = {.type_number = note->type_number, .ndim = note->ndim, .shape = shape,
                          .itemsize = (size_t)PyDataType_ELSIZE(dtype),
                          .is_tensor = note->origin == ORIGIN_CPU_TENSOR && has_torch()};
    Py_DECREF(dtype);
    PyObject *result = allocate(&piece, NULL);
    if (result)
        channel_provide(&self->channel, piece.data, bytes_of(&piece));
    return result;
}

/* A signal handler may raise before `resume` has run a line, with the step left half done. */
void report_interruption(Channel *self)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallOneArg(self->interrupted, value));
    PyErr_Restore(type, value, traceback);
}

static bool thread_is_waiting(Channel *self)
{
    if (PySet_GET_SIZE(self->waiting_threads) == 0)
        return false;
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int found = thread ? PySet_Contains(self->waiting_threads, thread) : -1;
    Py_XDECREF(thread);
    return found != 0;
}

/* As `prepare`, for a number such as a loss. `*array` holds its value while the step runs. */
static PyObject *prepare_number(Channel *self, struct arguments args, PyObject **array)
{
    if (PyLong_AsLong(args.kind) == BROADCAST) /* whose note would have to say "scalar" */
        return NULL;
    args.x = *array = PyArray_FROM_O(args.x);
    return *array ? prepare(self, &args) : NULL;
}

static bool is_number(PyObject *x)
{
    return !PyArray_CheckExact(x) && (PyFloat_CheckExact(x) || PyLong_CheckExact(x) ||
                                      PyBool_Check(x) || PyArray_IsScalar(x, Number) ||
                                      PyArray_IsScalar(x, Bool));
}

/* Runs the prepared step. Takes over the reference to `result`. */
static PyObject *complete(Channel *self, const struct arguments *args, PyObject *result)
{
    self->busy = true;
    self->issued++;
    channel_begin(&self->channel);
    /* Now, while the post is on its way to the other ranks. */
    entry_stamp(journal_draft(&self->journal), self->issued, self->label);
    enum status status = run_briefly(self);
    if (status == NEEDS_TARGET) {
        self->polling = true; /* so that the segment stays, should torch let go of the GIL */
        PyObject *target = allocate_from_note(self);
        self->polling = false;
        if (target) {
            Py_SETREF(result, target);
            status = run_briefly(self);
        }
    }
    if (status == DONE) {
        journal_keep(&self->journal);
        self->busy = false;
        return result;
    }

    PyObject *rest[] = {args->kind, args->x, result, args->op, args->root};
    Py_SETREF(result, PyErr_Occurred() ? NULL : PyObject_Vectorcall(self->resume, rest, 5, NULL));
    if (!result && self->busy)
        report_interruption(self);
    return result;
}

bool may_start(Channel *self)
{
    return self->direct && !self->busy && self->channel.segment &&
           !channel_is_broken(&self->channel) && !thread_is_waiting(self);
}

PyObject *direct_call(Channel *self, PyObject *const *argv, Py_ssize_t nargs)
{
    if (nargs != 5 || !self->general) {
        PyErr_SetString(PyExc_TypeError, "call(kind, x, out, op, root) needs a bound channel");
        return NULL;
    }
    struct arguments args = {argv[0], argv[1], argv[2], argv[3], argv[4]};
    PyObject *result = NULL, *number = NULL;
    if (may_start(self)) {
        /* torch lets go of the GIL while it allocates, and another thread may close the group. */
        self->busy = true;
        result = is_number(args.x) ? prepare_number(self, args, &number) : prepare(self, &args);
        self->busy = false;
        if (!self->direct)
            Py_CLEAR(result);
    }
    if (!result) {
        Py_XDECREF(number);
        return PyErr_Occurred() ? NULL : PyObject_Vectorcall(self->general, argv, 5, NULL);
    }

    result = complete(self, &args, result);
    if (number && result && args.out == Py_None && PyArray_CheckExact(result))
        result = PyArray_Return((PyArrayObject *)result);
    Py_XDECREF(number);
    return result;
}
