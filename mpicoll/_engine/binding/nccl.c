/* Which steps are exactly one of NCCL's own collectives, and their launch. */
#include "gpu.h"

/* As in nccl.h. */
enum { NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG, NO_OP = -1 };
enum { NCCL_UINT8 = 1, NO_TYPE = -1 };

/* Bool goes as bytes, and a complex number as two floats. */
static const struct {
    int type;
    size_t bytes;
} TYPES[ELEMENT_COUNT] = {
    [BOOL] = {NCCL_UINT8, 1}, [INT8] = {0, 1},         [UINT8] = {NCCL_UINT8, 1},
    [INT16] = {NO_TYPE, 2},   [UINT16] = {NO_TYPE, 2}, [INT32] = {2, 4},
    [UINT32] = {3, 4},        [INT64] = {4, 8},        [UINT64] = {5, 8},
    [FLOAT16] = {6, 2},       [FLOAT32] = {7, 4},      [FLOAT64] = {8, 8},
    [BFLOAT16] = {9, 2},      [COMPLEX64] = {7, 4},    [COMPLEX128] = {8, 8},
};

/* NO_OP where NCCL lacks the dtype or op, or would give another value than the host. */
static int op_for(const struct collective *call)
{
    int element = call->element;
    if (element < 0 || element >= ELEMENT_COUNT || TYPES[element].type == NO_TYPE)
        return NO_OP;
    bool is_real = element < COMPLEX64, is_bool = element == BOOL;
    /* Its min and max of floats drop NaN. */
    bool has_extremes = element < FLOAT16 || (is_real && call->may_drop_nan);
    switch (call->op) {
    case OP_SUM:
        return is_bool ? NO_OP : NCCL_SUM;
    case OP_PROD:
        return is_bool ? NCCL_MIN : is_real ? NCCL_PROD : NO_OP;
    case OP_MEAN:
        return element >= FLOAT16 ? NCCL_AVG : NO_OP;
    case OP_MIN:
        return has_extremes ? NCCL_MIN : NO_OP;
    case OP_MAX:
        return has_extremes ? NCCL_MAX : NO_OP;
    case OP_AND:
        return is_bool ? NCCL_MIN : NO_OP;
    case OP_OR:
        return is_bool ? NCCL_MAX : NO_OP;
    default:
        return NO_OP;
    }
}

static PyObject *method_for(enum movement movement)
{
    return movement == ALLREDUCE        ? names.allReduce
           : movement == REDUCE         ? names.reduce
           : movement == REDUCE_SCATTER ? names.reduceScatter
           : movement == BROADCAST      ? names.broadcast
           : movement == ALLGATHER      ? names.allGather
                                        : NULL;
}

bool is_nccls_own(const struct collective *call)
{
    return method_for(call->movement) && (!is_reduction(call->movement) || op_for(call) != NO_OP);
}

/* Puts the connection's word for the error in its place. */
RARE static bool explain(Launch *launch)
{
    PyObject *error = take_error(), *failure = CALL(explain, launch->connection, error);
    if (failure)
        raise_error(failure);
    Py_XDECREF(failure);
    Py_DECREF(error);
    return false;
}

bool nccl_launch(Launch *launch, const struct collective *call)
{
    bool reduces = is_reduction(call->movement);
    int op = reduces ? op_for(call) : NO_OP;
    if (op == NCCL_AVG) { /* on one rank, NCCL 2.19 to 2.29.3 can leave its last elements out */
        PyObject *size = GET(launch->connection, size);
        op = size && count_in(size) == 1 ? NCCL_SUM : op;
        if (!succeeded(size))
            return false;
    }
    PyObject *arguments[8];
    size_t count = 0, unit = reduces ? TYPES[call->element].bytes : 1;
    arguments[count++] = GET(launch->connection, comm);
    /* NCCL ignores the buffer that a rank has no use for. */
    arguments[count++] = PyLong_FromVoidPtr(call->source ? call->source : call->target);
    arguments[count++] = PyLong_FromVoidPtr(call->target ? call->target : call->source);
    arguments[count++] = PyLong_FromSize_t(call->block / unit);
    arguments[count++] = PyLong_FromLong(reduces ? TYPES[call->element].type : NCCL_UINT8);
    if (reduces)
        arguments[count++] = PyLong_FromLong(op);
    if (call->movement == REDUCE || call->movement == BROADCAST)
        arguments[count++] = PyLong_FromLong(call->root);
    arguments[count++] = Py_NewRef(launch->stream);
    bool is_launched =
        !PyErr_Occurred() &&
        succeeded(PyObject_VectorcallMethod(method_for(call->movement), arguments, count, NULL));
    while (count)
        Py_XDECREF(arguments[--count]);
    return is_launched || explain(launch);
}

PyObject *nccl_has(UNUSED PyObject *module, PyObject *args)
{
    struct collective call = {BARRIER};
    if (!PyArg_ParseTuple(args, "iii", &call.movement, &call.element, &call.op))
        return NULL;
    return PyBool_FromLong(is_nccls_own(&call));
}

static bool has_begun(const Launch *launch)
{
    bool has_it = launch->stream && launch->connection && launch->connection != Py_None;
    if (!has_it)
        PyErr_SetString(PyExc_SystemError, "a launch has no stream or no connection");
    return has_it;
}

PyObject *nccl_collective(Launch *launch, PyObject *args)
{
    struct collective call = {.may_drop_nan = true};
    unsigned long long source, target, block;
    if (!PyArg_ParseTuple(args, "iiiiKKK", &call.movement, &call.element, &call.op, &call.root,
                          &source, &target, &block) ||
        !has_begun(launch))
        return NULL;
    if (!is_nccls_own(&call))
        return PyErr_Format(PyExc_ValueError, "NCCL has no such collective");
    call.source = (char *)(uintptr_t)source, call.target = (char *)(uintptr_t)target;
    call.block = (size_t)block;
    struct stay stay;
    bool is_sound = launch_enter(launch, &stay) && nccl_launch(launch, &call);
    return launch_leave(launch, &stay, is_sound) ? Py_NewRef(Py_None) : NULL;
}

/* In C, so that no signal's exception can leave the group open for the thread's later calls. */
PyObject *nccl_group(Launch *launch, PyObject *post)
{
    PyObject *nccl = has_begun(launch) ? GET(launch->connection, nccl) : NULL;
    if (!nccl)
        return NULL;
    struct stay stay;
    bool is_sound = launch_enter(launch, &stay);
    if (is_sound && (is_sound = succeeded(CALL(groupStart, nccl)))) {
        is_sound = succeeded(PyObject_CallNoArgs(post));
        FINALLY(is_sound, CALL(groupEnd, nccl));
    }
    is_sound = is_sound || explain(launch);
    Py_DECREF(nccl);
    return launch_leave(launch, &stay, is_sound) ? Py_NewRef(Py_None) : NULL;
}
