/* Reductions whose inputs are prepared here, and then folded by the usual kernels: "argmin" and
 * "argmax", and an exscan with an initial. */
#include "binding.h"

#include "../core/float_mode.h"

/* The step's source, and where `finish` puts the result. */
struct prepared {
    char *result;
    size_t count;
    alignas(16) char data[];
};

static struct prepared *prepare(Operation *operation, char *result, size_t count, size_t bytes)
{
    struct prepared *prepared = operation_allocate(operation, sizeof *prepared + bytes);
    operation->work.lacks_memory = !prepared;
    if (prepared) {
        *prepared = (struct prepared){result, count};
        operation->work.step.source = prepared->data;
        operation->prepared = prepared;
    }
    return prepared;
}

bool take_result(Operation *operation, struct array *wanted, int element)
{
    struct array out;
    PyArray_Descr *dtype = element == wanted->element ? NULL : dtype_of(element, NULL, 0);
    if (dtype)
        *wanted = (struct array){NULL, element, wanted->origin, wanted->ndim,
                                 (uint64_t)element + 1, sizeof(int64_t), wanted->shape, dtype};
    Py_XDECREF(dtype); /* NumPy keeps its own */
    if (!(operation->work.has_out = operation->out != Py_None))
        return (operation->result = allocate(operation, wanted, NULL));
    if (!read_out(operation, &out, operation->out))
        return false;
    wanted->data = out.data;
    return key_of(&out, 0) == key_of(wanted, 0);
}

static uint64_t key_with(uint64_t key, const char *data, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += sizeof key) {
        uint64_t word = 0;
        memcpy(&word, data + at, smaller(sizeof word, bytes - at));
        key = mix(key, word);
    }
    return nonzero(mix(key, bytes));
}

PyObject *fold_key(UNUSED PyObject *module, PyObject *args)
{
    unsigned long long key;
    Py_buffer initial;
    if (!PyArg_ParseTuple(args, "Ky*", &key, &initial))
        return NULL;
    key = key_with(key, initial.buf, (size_t)initial.len);
    PyBuffer_Release(&initial);
    return PyLong_FromUnsignedLongLong(key);
}

/* Unsigned numbers in the floats' order, with one zero. Only NaN gives 0, and none all ones. */
static uint64_t order_of_float(uint64_t bits, int width, uint64_t infinity)
{
    uint64_t sign = (uint64_t)1 << (width - 1), magnitude = bits & (sign - 1);
    return magnitude > infinity ? 0 : bits & sign ? sign - magnitude : sign + magnitude;
}

/* The least is the best. As in NumPy, NaN beats all, and complex numbers go by real part first. */
static uint64_t score_of(const void *values, size_t index, int element, uint64_t flip)
{
#define AT(type) ((const type *)values)[index]
    uint64_t order, imaginary;
    switch (element) {
    case BOOL: return (AT(uint8_t) != 0) ^ flip;
    case INT8: return (AT(uint8_t) ^ 0x80u) ^ flip;
    case UINT8: return AT(uint8_t) ^ flip;
    case INT16: return (AT(uint16_t) ^ 0x8000u) ^ flip;
    case UINT16: return AT(uint16_t) ^ flip;
    case INT32: return (AT(uint32_t) ^ 0x80000000u) ^ flip;
    case UINT32: return AT(uint32_t) ^ flip;
    case INT64: return (AT(uint64_t) ^ (uint64_t)1 << 63) ^ flip;
    case UINT64: return AT(uint64_t) ^ flip;
    case FLOAT16: order = order_of_float(AT(uint16_t), 16, 0x7c00); break;
    case BFLOAT16: order = order_of_float(AT(uint16_t), 16, 0x7f80); break;
    case FLOAT32: order = order_of_float(AT(uint32_t), 32, 0x7f800000); break;
    case FLOAT64: order = order_of_float(AT(uint64_t), 64, (uint64_t)0x7ff << 52); break;
    default:
        order = order_of_float(((const uint32_t *)values)[2 * index], 32, 0x7f800000);
        imaginary = order_of_float(((const uint32_t *)values)[2 * index + 1], 32, 0x7f800000);
        order = order && imaginary ? order << 32 | imaginary : 0;
    }
    return order ? order ^ flip : 0;
}

static bool finish_ranks(Operation *operation)
{
    const struct prepared *prepared = operation->prepared;
    const void *best = prepared->data;
    bool is_wide = operation->work.step.block > prepared->count * sizeof(uint64_t);
    for (size_t index = 0; index < prepared->count; index++)
        ((int64_t *)(void *)prepared->result)[index] =
            is_wide ? (uint32_t)(int64_t)((const double *)best)[2 * index + 1]
                    : (uint32_t)((const uint64_t *)best)[index];
    return true;
}

/* The least score with its rank behind it: in a uint64, or else in a complex128, whose two parts
 * hold 52 and 44 of the bits. */
static bool describe_ranks(Operation *operation, const struct array *x)
{
    struct work *work = &operation->work;
    struct step *step = &work->step;
    int rank = operation->engine->core.address.rank;
    bool receives = flows(step, step->root, rank), is_wide = x->itemsize == 8;
    struct array result = *x;
    size_t count = bytes_of(x, 0) / x->itemsize;
    step->block = count * (is_wide ? 16 : 8);
    if (x->element == COMPLEX128 || (step->movement != ALLREDUCE && step->movement != REDUCE) ||
        (receives && !take_result(operation, &result, INT64)) ||
        !prepare(operation, result.data, count, step->block))
        return false;
    uint64_t flip = work->op == OP_MIN ? 0 : is_wide ? UINT64_MAX : UINT32_MAX;
    void *claims = step->source;
    for (size_t index = 0; index < count; index++) {
        uint64_t score = score_of(x->data, index, x->element, flip);
        if (is_wide) {
            ((double *)claims)[2 * index] = (double)(int64_t)(score >> 12);
            ((double *)claims)[2 * index + 1] = (double)((int64_t)(score & 0xfff) << 32 | rank);
        } else {
            ((uint64_t *)claims)[index] = score << 32 | (uint64_t)rank;
        }
    }
    step->target = receives ? step->source : NULL;
    operation->finish = receives ? finish_ranks : NULL;
    work->signature.data_key = key_with(key_of(x, 0), NULL, 0);
    return reducer_find(&step->reducer, is_wide ? COMPLEX128 : UINT64, OP_MIN);
}

static bool finish_first(Operation *operation)
{
    const struct prepared *prepared = operation->prepared;
    size_t block = operation->work.step.block;
    if (block)
        memcpy(prepared->result, prepared->data + block, block);
    return true;
}

/* As `x`; or one value, of its dtype or else zero. */
static bool read_initial(Operation *operation, const struct array *x, char *filled)
{
    static const char ZERO[16];
    struct array initial;
    size_t bytes = bytes_of(x, 0);
    if (!read_input(operation, &initial, operation->counts) || initial.element < 0)
        return false;
    if (!initial.ndim && !memcmp(initial.data, ZERO, initial.itemsize))
        return true;
    if (initial.ndim ? key_of(&initial, 0) != key_of(x, 0) : initial.element != x->element)
        return false;
    for (size_t at = 0, each = bytes_of(&initial, 0); at < bytes; at += each)
        memcpy(filled + at, initial.data, each);
    return true;
}

/* Rank 0 folds the initial into its input, and gets it for its result. */
static bool describe_initial(Operation *operation, const struct array *x)
{
    struct work *work = &operation->work;
    struct step *step = &work->step;
    bool is_first = operation->engine->core.address.rank == 0;
    struct array result = *x;
    size_t block = step->block = bytes_of(x, 0);
    if (step->movement != EXSCAN || work->op == OP_MEAN ||
        !reducer_find(&step->reducer, (enum element)x->element, work->op) ||
        !take_result(operation, &result, x->element) ||
        !prepare(operation, result.data, 0, block * (is_first ? 2 : 1)))
        return false;
    char *initial = step->source + (is_first ? block : 0);
    if (!read_initial(operation, x, initial))
        return false;
    if (x->element == INT64) {
        note_magnitude(operation, x->data, block);
        note_magnitude(operation, initial, block);
    }
    work->signature.data_key = key_with(key_of(x, 0), initial, block);
    if (!is_first) {
        step->source = x->data, step->target = result.data;
        return true;
    }
    float_mode own;
    bool is_reset = float_mode_reset(&own);
    reducer_fold(&step->reducer, step->source, (const char *[]){initial, x->data}, 2, block, 2);
    if (is_reset)
        float_mode_set(&own);
    operation->finish = finish_first;
    return true;
}

APART bool describe_fold(Operation *operation, const struct call *call, struct array *x)
{
    struct work *work = &operation->work;
    bool finds_ranks = operation->op > OP_AVG;
    if (finds_ranks)
        work->op = operation->op == OP_ARGMIN ? OP_MIN : OP_MAX;
    work->signature.flags = HOST;
    work->signature.call_key =
        call_key(operation->label_key, operation->kind, (int)work->op, work->step.root);
    if (operation->kind >= GATHERV || !read_input(operation, x, call->x) || x->element < 0 ||
        !note_python_int(operation, x, call->x))
        return false;
    if ((finds_ranks ? describe_ranks : describe_initial)(operation, x))
        return true;
    work->step.block = 0;
    return work->lacks_memory; /* which it meets the others to tell */
}
