/* From the arguments of mpi4py's collectives to their work. Like describe.c it takes only calls
 * that are certainly valid, and of those only where the engine gives MPI's result. Any other is a
 * meeting alone, after which Python hands it to MPI. mpicoll/mpi4py/_calls.py has the fields. */
#include "binding.h"

enum { MOST_TYPES = 64, MOST_OPS = 16, FORMATS = 128, CALL_ARGUMENTS = 10 };

static struct type {
    PyObject *datatype;
    unsigned long long key;
    Py_ssize_t size;
    int element;
    unsigned ops; /* a bit for each of those that the engine takes */
} types[MOST_TYPES];
static const struct type *by_format[FORMATS];
static struct {
    PyObject *op;
    int own;
} ops[MOST_OPS];
static int type_count, op_count;
static PyObject *name_type, *in_place;

/* One rank's piece in a buffer, which may hold one for each rank. */
struct buffer {
    char *data;
    size_t block;
    const struct type *type;
};

PyObject *install_mpi4py(UNUSED PyObject *module, PyObject *args)
{
    PyObject *given_types, *given_ops;
    if (!PyArg_ParseTuple(args, "OOO!O!", &name_type, &in_place, &PyTuple_Type, &given_types,
                          &PyTuple_Type, &given_ops))
        return NULL;
    if (Py_SIZE(given_types) > MOST_TYPES || Py_SIZE(given_ops) > MOST_OPS)
        return PyErr_Format(PyExc_ValueError, "too many datatypes or ops");
    Py_INCREF(args); /* for good, since all here is borrowed from it */
    for (type_count = 0; type_count < Py_SIZE(given_types); type_count++) {
        struct type *type = &types[type_count];
        const char *formats;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(given_types, type_count), "OKniIs", &type->datatype,
                              &type->key, &type->size, &type->element, &type->ops, &formats))
            return NULL;
        for (; *formats; formats++)
            by_format[(unsigned char)*formats % FORMATS] = type;
    }
    for (op_count = 0; op_count < Py_SIZE(given_ops); op_count++)
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(given_ops, op_count), "Oi", &ops[op_count].op,
                              &ops[op_count].own))
            return NULL;
    Py_RETURN_NONE;
}

/* Below 0 if it is, or is no integer. */
static long read_count(PyObject *number)
{
    if (PyLong_CheckExact(number))
        return count_in(number);
    long count = PyArray_IsScalar(number, Integer) ? PyNumber_AsSsize_t(number, NULL) : -1;
    if (count < 0)
        forget_error();
    return count;
}

static const struct type *type_named(PyObject *datatype)
{
    for (int index = 0; index < type_count; index++)
        if (types[index].datatype == datatype)
            return &types[index];
    /* Datatype.fromcode gives another object for the same handle. */
    for (int index = 0; index < type_count && Py_IS_TYPE(datatype, Py_TYPE(types->datatype));
         index++)
        if (PyObject_RichCompareBool(types[index].datatype, datatype, Py_EQ) > 0)
            return &types[index];
    return NULL;
}

/* `*format` is 0 unless it is one letter. */
static bool read_memory(Operation *operation, PyObject *object, bool writes, struct piece *memory,
                        unsigned char *format)
{
    if (PyArray_CheckExact(object)) {
        PyArrayObject *numpy = (PyArrayObject *)object;
        *memory = (struct piece){PyArray_BYTES(numpy), (size_t)PyArray_ITEMSIZE(numpy)};
        for (int axis = 0; axis < PyArray_NDIM(numpy); axis++)
            memory->bytes *= (size_t)PyArray_DIM(numpy, axis);
        *format = PyArray_ISNOTSWAPPED(numpy) ? (unsigned char)PyArray_DESCR(numpy)->type : 0;
        return PyArray_ISONESEGMENT(numpy) && PyArray_ISALIGNED(numpy) &&
               (!writes || PyArray_ISWRITEABLE(numpy)) &&
               operation_keep(operation, Py_NewRef(object));
    }
    PyObject *kept = PyObject_CheckBuffer(object) ? PyMemoryView_FromObject(object) : NULL;
    if (!operation_keep(operation, kept)) {
        forget_error();
        return false;
    }
    const Py_buffer *view = PyMemoryView_GET_BUFFER(kept);
    *memory = (struct piece){view->buf, (size_t)view->len};
    *format = view->format[0] && !view->format[1] ? (unsigned char)view->format[0] : 0;
    return PyBuffer_IsContiguous(view, 'A') && !(writes && view->readonly);
}

/* It takes `data`, `[data, datatype]`, `[data, count]` and `[data, count, datatype]`. */
static bool read_buffer(Operation *operation, PyObject *spec, bool writes, size_t blocks,
                        struct buffer *buffer)
{
    long count = -1;
    buffer->type = NULL;
    if (PyTuple_CheckExact(spec) || PyList_CheckExact(spec)) {
        PyObject **items = PySequence_Fast_ITEMS(spec);
        Py_ssize_t length = Py_SIZE(spec);
        if (length != 2 && length != 3)
            return false;
        buffer->type = type_named(items[length - 1]);
        if (length == 3 && !buffer->type)
            return false;
        if ((length == 3 || !buffer->type) && (count = read_count(items[1])) < 0)
            return false;
        spec = items[0];
    }
    struct piece memory;
    unsigned char format;
    if (!read_memory(operation, spec, writes, &memory, &format) ||
        (!buffer->type && (format >= FORMATS || !(buffer->type = by_format[format]))))
        return false;
    size_t size = (size_t)buffer->type->size; /* a power of two */
    size_t room = blocks > 1 ? memory.bytes / blocks : memory.bytes;
    buffer->data = memory.data;
    buffer->block = room;
    if (count >= 0 ? __builtin_mul_overflow((size_t)count, size, &buffer->block)
                   : room * blocks != memory.bytes)
        return false;
    return buffer->block && buffer->block <= room &&
           !((buffer->block | (uintptr_t)memory.data) & (size - 1));
}

/* With a NaN or a negative zero, a minimum depends on the order in which MPI compares. The sign bit
 * of each term shows one of them, which lets the loop be vectorised. */
#define HAS_NO_ORDER(name, type, infinity)                                                       \
    APART static bool name(const char *data, size_t bytes)                                       \
    {                                                                                            \
        const type sign = ~((type)-1 >> 1);                                                      \
        type found = 0, word;                                                                    \
        for (size_t at = 0; at < bytes; at += sizeof word) {                                     \
            memcpy(&word, data + at, sizeof word);                                               \
            found |= (infinity - (word & ~sign)) | (((word & ~sign) - 1) & word);                \
        }                                                                                        \
        return found & sign;                                                                     \
    }
HAS_NO_ORDER(floats_have_no_order, uint32_t, 0x7f800000u)
HAS_NO_ORDER(doubles_have_no_order, uint64_t, 0x7ff0000000000000u)

static bool read_op(Operation *operation, PyObject *op, const struct type *type, size_t bytes,
                    int *code)
{
    struct work *work = &operation->work;
    while (*code < op_count && ops[*code].op != op)
        ++*code;
    if (*code == op_count || !(type->ops >> *code & 1))
        return false;
    work->op = (enum op)(operation->op = ops[*code].own);
    if ((work->op == OP_MIN || work->op == OP_MAX) && type->element >= FLOAT32 &&
        (type->element == FLOAT32 ? floats_have_no_order
                                  : doubles_have_no_order)(work->step.source, bytes))
        return false;
    return reducer_find(&work->step.reducer, (enum element)type->element, work->op);
}

/* Sets the step's source, target and block. */
static const struct type *read_buffers(Operation *operation, const struct call *call)
{
    struct step *step = &operation->work.step;
    enum movement movement = step->movement;
    int rank = operation->engine->core.address.rank;
    size_t size = (size_t)operation->engine->core.address.size;
    size_t sent = scatters(movement) ? size : 1, received = gathers(movement) ? size : 1;
    bool is_root = rank == step->root;
    struct buffer x = {0}, out = {0};
    if (is_from_root(movement) && !is_root) {
        if (!read_buffer(operation, movement == SCATTER ? call->out : call->x, true, 1, &out))
            return NULL;
    } else if (movement == BROADCAST || (is_to_root(movement) && !is_root)) {
        if (!read_buffer(operation, call->x, false, 1, &x))
            return NULL;
    } else if (movement == SCATTER && (call->out == in_place || call->out == Py_None)) {
        if (!read_buffer(operation, call->x, true, size, &x))
            return NULL;
        out.data = x.data + (size_t)rank * x.block;
    } else if (movement != SCATTER && (call->x == in_place || call->x == Py_None)) {
        if (!read_buffer(operation, call->out, true, larger(sent, received), &out))
            return NULL;
        x.data = out.data + (sent < received ? (size_t)rank * out.block : 0);
    } else if (!read_buffer(operation, call->x, false, sent, &x) ||
               !read_buffer(operation, call->out, true, received, &out) || x.type != out.type ||
               x.block != out.block ||
               overlap((struct piece){x.data, x.block * sent},
                       (struct piece){out.data, out.block * received})) {
        return NULL;
    }
    step->source = x.data;
    step->target = movement == EXSCAN && !rank ? NULL : out.data;
    step->block = x.type ? x.block : out.block;
    return x.type ? x.type : out.type;
}

static bool describe_plain(Operation *operation, const struct call *call, struct array *shown)
{
    struct work *work = &operation->work;
    struct step *step = &work->step;
    int size = operation->engine->core.address.size, code = 0;
    long root = read_count(call->root);
    if (operation->kind >= GATHERV || root < 0 || root >= size)
        return false;
    step->movement = (enum movement)operation->kind;
    step->root = (int)root;
    if (step->movement != BARRIER) {
        const struct type *type = read_buffers(operation, call);
        size_t bytes = step->block * (scatters(step->movement) ? (size_t)size : 1);
        if (!type ||
            (is_reduction(step->movement) && !read_op(operation, call->op, type, bytes, &code)))
            return false;
        work->signature.data_key = data_key(type->key, &(int64_t){(int64_t)step->block}, 1);
        shown->element = type->element, shown->dtype = NULL;
        shown->ndim = 1, shown->shape = shown->own_shape;
        shown->own_shape[0] = (npy_intp)step->block >> __builtin_ctzll((size_t)type->size);
    }
    work->signature.call_key = call_key(0, operation->kind, code, step->root);
    return true;
}

/* `x` is None, or a uint64 to be summed on the way, which is then the result. */
static bool describe_meeting(Operation *operation, const struct call *call)
{
    struct work *work = &operation->work;
    struct step *step = &work->step;
    int root = (int)PyLong_AsLong(call->root);
    work->signature.call_key = call_key(PyLong_AsUnsignedLongLongMask(call->dst), operation->kind,
                                        (int)PyLong_AsLong(call->op), root);
    work->signature.data_key = PyLong_AsUnsignedLongLongMask(call->src);
    work->signature.flags = (uint16_t)PyLong_AsLong(call->tag);
    if (PyArray_CheckExact(call->x)) {
        char *sum = PyArray_BYTES((PyArrayObject *)call->x);
        *step = (struct step){ALLREDUCE, .source = sum, .target = sum, .block = sizeof(uint64_t)};
        reducer_find(&step->reducer, UINT64, OP_SUM);
    } else {
        work->form = MEETING;
        step->root = root;
    }
    operation->result = Py_NewRef(work->form == MEETING ? Py_True : call->x);
    return !PyErr_Occurred();
}

APART bool describe_mpi4py(Operation *operation, const struct call *call, struct array *shown)
{
    if ((PyObject *)Py_TYPE(call->with_details) != name_type)
        return false;
    Py_SETREF(operation->label, Py_NewRef(call->with_details));
    if (call->dst != Py_None)
        return describe_meeting(operation, call);
    Py_SETREF(operation->counts, Py_NewRef(call->op)); /* for Python, should it be held */
    return describe_plain(operation, call, shown);
}

static PyObject *run(PyObject *pair, PyObject *const *args, Py_ssize_t nargs)
{
    PyObject *passed[1 + CALL_ARGUMENTS];
    if (nargs != CALL_ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "expected all the fields of a Call");
    PyObject *outcome = engine_run((Engine *)PyTuple_GET_ITEM(pair, 0), args, nargs);
    if (outcome == Py_None)
        return outcome;
    passed[0] = outcome ? outcome : take_error();
    memcpy(passed + 1, args, CALL_ARGUMENTS * sizeof *args);
    PyObject *result =
        PyObject_Vectorcall(PyTuple_GET_ITEM(pair, 1), passed, 1 + CALL_ARGUMENTS, NULL);
    Py_DECREF(passed[0]);
    return result;
}

PyObject *mpi4py_runner(UNUSED PyObject *module, PyObject *pair)
{
    static PyMethodDef definition = METHOD("run", run, METH_FASTCALL);
    Engine *engine;
    PyObject *finish;
    if (!PyArg_ParseTuple(pair, "O!O", &EngineType, &engine, &finish))
        return NULL;
    engine->never_sleeps = true;
    return PyCFunction_New(&definition, pair);
}
