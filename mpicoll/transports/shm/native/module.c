/* The Python face of a channel. _native.pyi documents each method. */
#define IMPORTS_NUMPY
#include "arrays.h"
#include "batch.h"

#include <sched.h>
#include <structmember.h>
#include <sys/mman.h>

enum {
    /* How long a poll from Python stays for the next round, once it has got somewhere. */
    LINGER_NS = 200 * 1000,
    SPINS = 400,
    USER_DTYPES = 64,
};

struct known_dtype *known_dtype(int type_number)
{
    static struct known_dtype builtin[NPY_HALF + 1], user[USER_DTYPES], bfloat16;
    if (type_number >= 0 && type_number <= NPY_HALF)
        return &builtin[type_number];
    if (type_number >= NPY_USERDEF && type_number < NPY_USERDEF + USER_DTYPES)
        return &user[type_number - NPY_USERDEF];
    return type_number == TENSOR_BFLOAT16 ? &bfloat16 : NULL;
}

/* A bijection in each argument, so keys that differ in one word never collide. */
static uint64_t mix(uint64_t key, uint64_t word)
{
    key = (key ^ word) * 0x9e3779b97f4a7c15u;
    key = (key ^ key >> 32) * 0xd6e8feb86659fd93u;
    return key ^ key >> 29;
}

uint64_t call_key(uint64_t label_key, int kind, int op, int root)
{
    return label_key ^ ((uint64_t)root << 16 | (uint64_t)(uint8_t)op << 8 | (uint8_t)kind);
}

uint64_t data_key(uint64_t dtype_key, const npy_intp *shape, int ndim)
{
    uint64_t key = dtype_key + (uint64_t)ndim;
    for (int axis = 0; axis < ndim; axis++)
        key = mix(mix(key, 0), (uint64_t)shape[axis]);
    return key;
}

void write_note(struct step *step, int type_number, int origin, const npy_intp *shape, int ndim)
{
    /* Only the numbers of NumPy's own numeric types mean the same in another process. */
    bool portable = PyTypeNum_ISNUMBER(type_number);
    if (type_number < 0 || !portable || ndim > NOTE_DIMS)
        return;
    step->note.type_number = type_number;
    step->note.origin = (int16_t)origin;
    step->note.ndim = (int16_t)ndim;
    for (int axis = 0; axis < ndim; axis++)
        step->note.shape[axis] = shape[axis];
    step->flags |= NOTED;
}

enum status poll_released(Channel *self, int64_t patience_ns)
{
    enum status status, unfinished = BLOCKED;
    self->polling = true;
    Py_BEGIN_ALLOW_THREADS
    int64_t start = now_ns(), moved_at = start;
    int spins = self->spins;
    while ((status = channel_advance(&self->channel)) == BLOCKED || status == MOVING) {
        if (status == MOVING) {
            unfinished = MOVING;
            spins = self->spins;
            moved_at = now_ns();
            if (moved_at - start > TURN_NS)
                break;
        } else if (spins > 0) {
            spins--;
            cpu_relax();
        } else if (now_ns() - moved_at < patience_ns) {
            sched_yield();
        } else {
            status = unfinished;
            break;
        }
    }
    Py_END_ALLOW_THREADS
    self->polling = false;
    return status;
}

static PyObject *Channel_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    int descriptor, rank, size, crowded;
    if (!PyArg_ParseTuple(args, "iiip", &descriptor, &rank, &size, &crowded))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_RANKS)
        return PyErr_Format(PyExc_ValueError, "a channel takes 1 to %d ranks", MAX_RANKS);
    size_t bytes = channel_slots_offset(size, size);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED)
        return PyErr_SetFromErrno(PyExc_OSError);
    Channel *self = (Channel *)type->tp_alloc(type, 0);
    if (!self) {
        munmap(memory, bytes);
        return NULL;
    }
    self->mapped_bytes = bytes;
    self->spins = crowded ? 0 : SPINS;
    if (!channel_attach(&self->channel, memory, rank, size)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static PyObject *Channel_release(Channel *self, PyObject *unused)
{
    (void)unused;
    self->direct = false;
    if (self->channel.segment && !self->polling) {
        munmap(self->channel.segment, self->mapped_bytes);
        self->channel.segment = NULL;
    }
    Py_RETURN_NONE;
}

static bool is_released(Channel *self)
{
    if (!self->channel.segment)
        PyErr_SetString(PyExc_RuntimeError, "the channel is released");
    return !self->channel.segment;
}

/* The callbacks lead back to the group that holds the channel. Python's own objects in that cycle
 * can be cleared, so this needs no tp_clear. */
static int Channel_traverse(Channel *self, visitproc visit, void *arg)
{
    Py_VISIT(self->general);
    Py_VISIT(self->resume);
    Py_VISIT(self->interrupted);
    return 0;
}

static void Channel_dealloc(Channel *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF(Channel_release(self, NULL));
    channel_detach(&self->channel);
    journal_clear(&self->journal);
    Py_XDECREF(self->label);
    Py_XDECREF(self->op_codes);
    Py_XDECREF(self->waiting_threads);
    Py_XDECREF(self->general);
    Py_XDECREF(self->resume);
    Py_XDECREF(self->interrupted);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Channel_bind(Channel *self, PyObject *args)
{
    PyObject *op_codes, *threads, *general, *resume, *interrupted;
    if (!PyArg_ParseTuple(args, "O!O!OOO", &PyDict_Type, &op_codes, &PySet_Type, &threads,
                          &general, &resume, &interrupted))
        return NULL;
    Py_XSETREF(self->op_codes, Py_NewRef(op_codes));
    Py_XSETREF(self->waiting_threads, Py_NewRef(threads));
    Py_XSETREF(self->general, Py_NewRef(general));
    Py_XSETREF(self->resume, Py_NewRef(resume));
    Py_XSETREF(self->interrupted, Py_NewRef(interrupted));
    Py_RETURN_NONE;
}

static int as_pointer(PyObject *object, void *pointer)
{
    bool contiguous = PyArray_Check(object) && PyArray_ISCARRAY_RO((PyArrayObject *)object);
    if (object != Py_None && !contiguous) {
        PyErr_SetString(PyExc_TypeError, "expected None or a contiguous, aligned NumPy array");
        return 0;
    }
    *(char **)pointer = contiguous ? PyArray_BYTES((PyArrayObject *)object) : NULL;
    return 1;
}

bool read_signature(Channel *self, struct step *step, uint64_t label_key, PyObject *signature)
{
    int kind, movement, op, root, element, type_number, origin;
    unsigned long long flags, dtype_key;
    PyObject *dimensions;
    if (!PyArg_ParseTuple(signature, "iiiiKKO!iii", &kind, &movement, &op, &root, &flags,
                          &dtype_key, &PyTuple_Type, &dimensions, &element, &type_number, &origin))
        return false;
    npy_intp shape[NPY_MAXDIMS];
    int ndim = PyArray_IntpFromSequence(dimensions, shape, NPY_MAXDIMS);
    if (ndim < 0)
        return false;
    step->movement = (enum movement)movement;
    if (ndim > NPY_MAXDIMS || movement < 0 || movement >= MOVEMENT_COUNT || root < 0 ||
        root >= self->channel.size ||
        (is_reduction(step->movement) &&
         !reducer_find(&step->reducer, (enum element)element, (enum op)op))) {
        PyErr_SetString(PyExc_RuntimeError, "the step is invalid");
        return false;
    }
    step->root = root;
    step->call_key = call_key(label_key, kind, op, root);
    step->data_key = data_key(dtype_key, shape, ndim);
    step->flags = flags;
    if ((movement == BROADCAST || movement == SCATTER) && root == self->channel.rank)
        write_note(step, type_number, origin, shape, ndim);
    return true;
}

static PyObject *Channel_begin(Channel *self, PyObject *args)
{
    unsigned long long label_key;
    Py_ssize_t block;
    PyObject *signature;
    struct step step = {0};
    if (!PyArg_ParseTuple(args, "KO!O&O&n", &label_key, &PyTuple_Type, &signature, as_pointer,
                          &step.source, as_pointer, &step.target, &block) ||
        is_released(self) || !read_signature(self, &step, label_key, signature))
        return NULL;
    if (self->busy || block < 0)
        return PyErr_Format(PyExc_RuntimeError, "the channel is busy, or the step is invalid");
    step.block = (size_t)block;
    self->channel.step = step;
    self->busy = true;
    channel_begin(&self->channel);
    Py_RETURN_NONE;
}

static PyObject *Channel_advance(Channel *self, PyObject *unused)
{
    (void)unused;
    if (is_released(self))
        return NULL;
    if (!self->busy)
        return PyErr_Format(PyExc_RuntimeError, "no step has begun");
    enum status status = self->is_over ? DONE : channel_advance(&self->channel);
    self->is_over = false;
    if (status == MOVING && (status = poll_released(self, LINGER_NS)) == BLOCKED)
        status = MOVING;
    self->busy = status != DONE && status != DIFFERENT && status != ELSEWHERE;
    return PyLong_FromLong(status);
}

static PyObject *Channel_note(Channel *self, PyObject *unused)
{
    (void)unused;
    if (is_released(self))
        return NULL;
    const struct note *note = channel_note(&self->channel);
    npy_intp shape[NOTE_DIMS];
    for (int axis = 0; axis < note->ndim; axis++)
        shape[axis] = (npy_intp)note->shape[axis];
    return Py_BuildValue("NNi", PyArray_DescrFromType(note->type_number),
                         PyArray_IntTupleFromIntp(note->ndim, shape), (int)note->origin);
}

static PyObject *Channel_provide(Channel *self, PyObject *args)
{
    char *target;
    Py_ssize_t block;
    if (!PyArg_ParseTuple(args, "O&n", as_pointer, &target, &block))
        return NULL;
    channel_provide(&self->channel, target, (size_t)block);
    Py_RETURN_NONE;
}

static PyObject *Channel_is_behind(Channel *self, PyObject *args)
{
    int rank;
    if (!PyArg_ParseTuple(args, "i", &rank) || is_released(self))
        return NULL;
    return PyBool_FromLong(self->busy && rank >= 0 && rank < self->channel.size &&
                           channel_is_behind(&self->channel, rank));
}

static PyObject *Channel_is_broken(Channel *self, PyObject *unused)
{
    (void)unused;
    return is_released(self) ? NULL : PyBool_FromLong(channel_is_broken(&self->channel));
}

static PyObject *Channel_mark_broken(Channel *self, PyObject *unused)
{
    (void)unused;
    if (is_released(self))
        return NULL;
    channel_break(&self->channel);
    Py_RETURN_NONE;
}

static PyObject *Channel_journal(Channel *self, PyObject *unused)
{
    (void)unused;
    return journal_read(&self->journal);
}

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

static PyMethodDef Channel_methods[] = {
    METHOD("call", direct_call, METH_FASTCALL),
    METHOD("call_many", direct_call_many, METH_VARARGS),
    METHOD("bind", Channel_bind, METH_VARARGS),
    METHOD("begin", Channel_begin, METH_VARARGS),
    METHOD("advance", Channel_advance, METH_NOARGS),
    METHOD("journal", Channel_journal, METH_NOARGS),
    METHOD("note", Channel_note, METH_NOARGS),
    METHOD("provide", Channel_provide, METH_VARARGS),
    METHOD("is_behind", Channel_is_behind, METH_VARARGS),
    METHOD("is_broken", Channel_is_broken, METH_NOARGS),
    METHOD("release", Channel_release, METH_NOARGS),
    METHOD("mark_broken", Channel_mark_broken, METH_NOARGS),
    {0},
};

static PyMemberDef Channel_members[] = {
    {"direct", T_BOOL, offsetof(Channel, direct), 0, NULL},
    {"busy", T_BOOL, offsetof(Channel, busy), READONLY, NULL},
    {"met", T_ULONGLONG, offsetof(Channel, channel.met), READONLY, NULL},
    {"label_key", T_ULONGLONG, offsetof(Channel, label_key), 0, NULL},
    {"label", T_OBJECT_EX, offsetof(Channel, label), 0, NULL},
    {"issued", T_ULONGLONG, offsetof(Channel, issued), 0, NULL},
    {0},
};

static PyTypeObject ChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mpicoll.transports.shm._native.Channel",
    .tp_basicsize = sizeof(Channel),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)Channel_traverse,
    .tp_new = Channel_new,
    .tp_dealloc = (destructor)Channel_dealloc,
    .tp_methods = Channel_methods,
    .tp_members = Channel_members,
};

static PyObject *slots_offset(PyObject *module, PyObject *args)
{
    (void)module;
    int rank, size;
    if (!PyArg_ParseTuple(args, "ii", &rank, &size))
        return NULL;
    return PyLong_FromSize_t(channel_slots_offset(rank, size));
}

static PyObject *register_dtype(PyObject *module, PyObject *args)
{
    (void)module;
    int type_number, element;
    unsigned long long key;
    if (!PyArg_ParseTuple(args, "iKi", &type_number, &key, &element))
        return NULL;
    struct known_dtype *dtype = known_dtype(type_number);
    if (dtype)
        *dtype = (struct known_dtype){.key = key, .element = element, .known = true};
    Py_RETURN_NONE;
}

static PyObject *select_kernels(PyObject *module, PyObject *args)
{
    (void)module;
    const char *name;
    if (!PyArg_ParseTuple(args, "z", &name))
        return NULL;
    return Py_BuildValue("z", kernels_select(name));
}

static PyMethodDef functions[] = {
    METHOD("slots_offset", slots_offset, METH_VARARGS),
    METHOD("register_dtype", register_dtype, METH_VARARGS),
    METHOD("select_kernels", select_kernels, METH_VARARGS),
    METHOD("view_tensor", view_tensor, METH_FASTCALL),
    METHOD("use_exchange_api", use_exchange_api, METH_O),
    METHOD("survey", batch_survey, METH_VARARGS),
    METHOD("is_safe", batch_is_safe, METH_VARARGS),
    METHOD("pack", batch_pack, METH_VARARGS),
    METHOD("unpack", batch_unpack, METH_VARARGS),
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void)
{
    import_array();
    kernels_select(NULL);
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &ChannelType) < 0 ||
                   PyModule_AddIntMacro(module, TENSOR_BFLOAT16) < 0 ||
                   PyModule_AddIntMacro(module, DONE) < 0 ||
                   PyModule_AddIntMacro(module, MOVING) < 0 ||
                   PyModule_AddIntMacro(module, DIFFERENT) < 0 ||
                   PyModule_AddIntMacro(module, ELSEWHERE) < 0 ||
                   PyModule_AddIntMacro(module, NEEDS_TARGET) < 0))
        Py_CLEAR(module);
    return module;
}
