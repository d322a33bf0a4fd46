/* Sets the flags EXACT and LARGE. Where a meeting shows both, _calls/exact.py takes over. */
#include "binding.h"

static bool can_wrap(const struct work *work) { return work->op == OP_SUM || work->op == OP_PROD; }

bool note_python_int(Operation *operation, const struct array *array, PyObject *x)
{
    bool is_int = PyLong_CheckExact(x);
    if ((is_int || operation->origin == ORIGIN_PYTHON_INTS) && can_wrap(&operation->work))
        operation->work.signature.flags |= EXACT;
    return !is_int || array->element == INT64;
}

void note_magnitude(Operation *operation, const char *int64s, size_t bytes)
{
    struct work *work = &operation->work;
    if (!can_wrap(work))
        return;
    /* Arrays are not read for the sake of ints that another rank may have. */
    if (bytes > sizeof(int64_t) && !(work->signature.flags & EXACT)) {
        work->signature.flags |= LARGE;
        return;
    }
    uint64_t size = (uint64_t)operation->engine->core.address.size, largest = 0, bound;
    for (size_t at = 0; at < bytes; at += sizeof(int64_t)) {
        int64_t value;
        memcpy(&value, int64s + at, sizeof value);
        largest = larger(largest, value < 0 ? -(uint64_t)value : (uint64_t)value);
    }
    if (work->op == OP_SUM ? __builtin_mul_overflow(largest, size, &bound) || bound > INT64_MAX
                           : largest > 1 && (uint64_t)(64 - __builtin_clzll(largest)) * size > 63)
        work->signature.flags |= LARGE;
}
