/* fsum of a whole array, as an allreduce of its exact sum; and its steps, for folds/fsum.py. */
#include "binding.h"

#include "../core/exact_sum.h"
#include "../core/float_mode.h"

/* Summing this many values takes far longer than releasing the GIL. */
enum { MANY_VALUES = 1 << 16 };

static const struct window ALL_DIGITS = {LOWEST_DIGIT, HIGHEST_DIGIT};

struct total {
    double *result;
    alignas(16) int64_t sum[HIGHEST_DIGIT - LOWEST_DIGIT + 2];
};

static void add(int64_t *sums, struct window window, const struct table *table)
{
    PyThreadState *released =
        table->rows * table->columns >= MANY_VALUES ? PyEval_SaveThread() : NULL;
    exact_add(sums, window, table);
    if (released)
        PyEval_RestoreThread(released);
}

static bool finish(Operation *operation)
{
    struct total *total = operation->prepared;
    *total->result = exact_round(total->sum, ALL_DIGITS);
    if (operation->work.has_out)
        return true;
    return (operation->result = PyArray_Return((PyArrayObject *)operation->result));
}

APART bool describe_fsum(Operation *operation, const struct call *call, struct array *x)
{
    struct work *work = &operation->work;
    if (call->counts != Py_None || !read_input(operation, x, call->x) || x->element < 0 ||
        x->element >= COMPLEX64)
        return false;
    struct array result = {.element = -1, .origin = x->origin, .shape = x->shape};
    struct total *total = operation->prepared = operation_allocate(operation, sizeof *total);
    if (!total || !take_result(operation, &result, FLOAT64))
        return false;
    operation->finish = finish;
    total->result = (void *)result.data;
    size_t count = bytes_of(x, 0) / x->itemsize;
    add(total->sum, ALL_DIGITS,
        &(struct table){x->data, x->element, x->itemsize, count, 1, x->itemsize});
    work->step = (struct step){ALLREDUCE, 0, (char *)total->sum, (char *)total->sum,
                               sizeof total->sum};
    work->signature = (struct signature){0, call_key(operation->label_key, FSUM, 0, 0),
                                         key_of(x, x->ndim), HOST};
    return reducer_find(&work->step.reducer, INT64, OP_SUM);
}

PyObject *find_window(UNUSED PyObject *module, PyObject *args)
{
    PyArrayObject *values;
    int element;
    struct window window;
    if (!PyArg_ParseTuple(args, "O!i", &PyArray_Type, &values, &element))
        return NULL;
    size_t count = (size_t)PyArray_SIZE(values), itemsize = (size_t)PyArray_ITEMSIZE(values);
    Py_BEGIN_ALLOW_THREADS
    window = exact_window(PyArray_BYTES(values), element < 0 ? LONG_DOUBLE : element, itemsize,
                          count);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("ii", window.low, window.high);
}

static struct window window_of(PyArrayObject *sums, int low)
{
    return (struct window){low, low + (int)PyArray_DIM(sums, 1) - 2};
}

PyObject *add_columns(UNUSED PyObject *module, PyObject *args)
{
    PyArrayObject *sums, *values;
    int low, element;
    if (!PyArg_ParseTuple(args, "O!iO!i", &PyArray_Type, &sums, &low, &PyArray_Type, &values,
                          &element))
        return NULL;
    add(PyArray_DATA(sums), window_of(sums, low),
        &(struct table){PyArray_BYTES(values), element < 0 ? LONG_DOUBLE : element,
                        (size_t)PyArray_ITEMSIZE(values), (size_t)PyArray_DIM(values, 0),
                        (size_t)PyArray_DIM(values, 1), (size_t)PyArray_STRIDE(values, 0)});
    Py_RETURN_NONE;
}

PyObject *round_sums(UNUSED PyObject *module, PyObject *args)
{
    PyArrayObject *sums, *results;
    int low;
    if (!PyArg_ParseTuple(args, "O!iO!", &PyArray_Type, &sums, &low, &PyArray_Type, &results))
        return NULL;
    for (npy_intp index = 0; index < PyArray_DIM(sums, 0); index++)
        ((double *)PyArray_DATA(results))[index] =
            exact_round(PyArray_GETPTR1(sums, index), window_of(sums, low));
    Py_RETURN_NONE;
}

PyObject *in_ieee_mode(UNUSED PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    if (!nargs)
        return PyErr_Format(PyExc_TypeError, "expected a function");
    float_mode own;
    bool is_reset = float_mode_reset(&own);
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)nargs - 1, NULL);
    if (is_reset)
        float_mode_set(&own);
    return result;
}
