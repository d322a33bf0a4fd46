/* The fast path: a blocking call on a number or on contiguous NumPy arrays, without any Python.
 *
 * It takes only calls that are certainly valid, and posts exactly what the general path would, so
 * ranks may mix the two. All else goes to `general`. A step that does not end promptly goes to
 * `resume`, which has the deadline, the signals and the error messages. */
#include "binding.h"

enum {
    PATIENCE_NS = 1000 * 1000,
    /* Releasing the GIL costs more than moving this many bytes. */
    KEEP_GIL_BYTES = 16 * 1024,
};

struct arguments {
    PyObject *kind, *x, *out, *op, *root;
};

/* One rank's piece: the dtype and the shape S. */
struct piece {
    int type_number, ndim;
    const npy_intp *shape;
};

static bool is_plain(PyObject *object, int flags)
{
    if (!PyArray_CheckExact(object))
        return false;
    PyArrayObject *array = (PyArrayObject *)object;
    const struct known_dtype *dtype = known_dtype(PyArray_TYPE(array));
    return PyArray_CHKFLAGS(array, flags) && PyArray_ISNOTSWAPPED(array) && dtype && dtype->known;
}

/* `stacked` is N where the array has to be (N, *S), else 0. */
static bool read_piece(struct piece *piece, PyObject *object, int flags, int stacked)
{
    if (!is_plain(object, flags))
        return false;
    PyArrayObject *array = (PyArrayObject *)object;
    *piece = (struct piece){PyArray_TYPE(array), PyArray_NDIM(array), PyArray_DIMS(array)};
    if (!stacked)
        return true;
    if (piece->ndim == 0 || piece->shape[0] != stacked)
        return false;
    piece->ndim--;
    piece->shape++;
    return true;
}

static bool same_piece(const struct piece *a, const struct piece *b)
{
    if (a->type_number != b->type_number || a->ndim != b->ndim)
        return false;
    for (int axis = 0; axis < a->ndim; axis++)
        if (a->shape[axis] != b->shape[axis])
            return false;
    return true;
}

static size_t piece_bytes(PyObject *object, const struct piece *piece)
{
    size_t bytes = (size_t)PyArray_ITEMSIZE((PyArrayObject *)object);
    for (int axis = 0; axis < piece->ndim; axis++)
        bytes *= (size_t)piece->shape[axis];
    return bytes;
}

static char *data_of(PyObject *object) { return PyArray_BYTES((PyArrayObject *)object); }

/* NULL, with no error set, on failure: the general path then reports it to all ranks. */
static PyObject *allocate(const struct piece *piece, int stacked)
{
    npy_intp shape[NPY_MAXDIMS + 1];
    shape[0] = stacked;
    int ndim = stacked ? 1 : 0;
    for (int axis = 0; axis < piece->ndim; axis++)
        shape[ndim++] = piece->shape[axis];
    PyObject *array = PyArray_SimpleNew(ndim, shape, piece->type_number);
    if (!array)
        PyErr_Clear();
    return array;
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

    struct piece piece, out_piece;
    if (has_x && !read_piece(&piece, args->x, NPY_ARRAY_CARRAY_RO, in_stack))
        return NULL;
    if (has_out) {
        if (!read_piece(&out_piece, args->out, NPY_ARRAY_CARRAY, out_stack))
            return NULL;
        if (!has_x)
            piece = out_piece;
        else if (!same_piece(&piece, &out_piece))
            return NULL;
    }
    const struct known_dtype *dtype = known_dtype(piece.type_number);
    if (is_reduction(movement) &&
        !reducer_find(&step->reducer, (enum element)dtype->element, (enum op)op))
        return NULL;
    step->flags = HOST;
    step->data_key = data_key(dtype->key, piece.shape, piece.ndim);
    step->block = piece_bytes(has_x ? args->x : args->out, &piece);
    step->source = sends ? data_of(args->x) : NULL;
    if (from_root && sends)
        write_note(step, piece.type_number, 0, piece.shape, piece.ndim);
    if (!receives)
        return Py_NewRef(Py_None);

    if (has_out) {
        step->target = data_of(args->out);
        bool safe = !sends || is_disjoint_or_in_place(step, rank, in_stack, out_stack);
        return safe ? Py_NewRef(args->out) : NULL;
    }
    PyObject *result = allocate(&piece, out_stack);
    if (result)
        step->target = data_of(result);
    return result;
}

static enum status run(Channel *self)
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

/* For a rank that passed no array: one like the root's, if that is a plain NumPy array. */
static PyObject *allocate_from_note(Channel *self)
{
    const struct note *note = channel_note(&self->channel);
    npy_intp shape[NOTE_DIMS];
    for (int axis = 0; axis < note->ndim; axis++)
        shape[axis] = (npy_intp)note->shape[axis];
    struct piece piece = {note->type_number, note->ndim, shape};
    PyObject *result = note->origin == 0 ? allocate(&piece, 0) : NULL;
    if (result)
        channel_provide(&self->channel, data_of(result), piece_bytes(result, &piece));
    return result;
}

/* A signal handler may raise before `resume` has run a line, with the step left half done. */
static void report_interruption(Channel *self)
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
    self->direct_calls++;
    channel_begin(&self->channel);
    enum status status = run(self);
    if (status == NEEDS_TARGET) {
        PyObject *target = allocate_from_note(self);
        if (target) {
            Py_SETREF(result, target);
            status = run(self);
        }
    }
    if (status == DONE) {
        self->busy = false;
        return result;
    }

    PyObject *rest[] = {args->kind, args->x, result, args->op, args->root};
    Py_SETREF(result, PyObject_Vectorcall(self->resume, rest, 5, NULL));
    if (!result && self->busy)
        report_interruption(self);
    return result;
}

PyObject *direct_call(Channel *self, PyObject *const *argv, Py_ssize_t nargs)
{
    if (nargs != 5 || !self->general) {
        PyErr_SetString(PyExc_TypeError, "call(kind, x, out, op, root) needs a bound channel");
        return NULL;
    }
    struct arguments args = {argv[0], argv[1], argv[2], argv[3], argv[4]};
    PyObject *result = NULL, *number = NULL;
    if (self->direct && !self->busy && self->channel.segment &&
        !channel_is_broken(&self->channel) && !thread_is_waiting(self))
        result = is_number(args.x) ? prepare_number(self, args, &number) : prepare(self, &args);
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
