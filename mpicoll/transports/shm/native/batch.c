#include "batch.h"

#include "arrays.h"

/* Words that say exactly which dtypes, shapes and kinds a batch has. */
struct signature {
    npy_intp *words;
    size_t length, room;
};

static bool sign(struct signature *signature, const struct array *array)
{
    size_t length = signature->length + 1 + (size_t)array->ndim;
    if (length > signature->room) {
        npy_intp *words = PyMem_Realloc(signature->words, 2 * length * sizeof *words);
        if (!words)
            return false;
        signature->words = words;
        signature->room = 2 * length;
    }
    npy_intp *word = signature->words + signature->length;
    *word++ = array->type_number << 8 | array->ndim << 1 | array->is_tensor;
    for (int axis = 0; axis < array->ndim; axis++)
        word[axis] = array->shape[axis];
    signature->length = length;
    return true;
}

/* A new reference to the entry's result, or NULL. `out` may be NULL. */
static PyObject *survey_entry(struct row *row, struct signature *signature, PyObject *x,
                              PyObject *out, bool writes)
{
    struct array source, target;
    if (!describe(&source, x, writes && x == out) || !sign(signature, &source))
        return NULL;
    *row = (struct row){source.data, source.data, bytes_of(&source)};
    if (!out) {
        PyObject *result = allocate(&source, x);
        row->target = source.data;
        return result;
    }
    if (out != x) {
        if (!describe(&target, out, true) || !is_alike(&source, &target))
            return NULL;
        row->target = target.data;
    }
    return Py_NewRef(out);
}

static struct row *rows_of(PyObject *table) { return (struct row *)PyBytes_AS_STRING(table); }

static size_t length_of(PyObject *table)
{
    return (size_t)PyBytes_GET_SIZE(table) / sizeof(struct row);
}

PyObject *batch_survey(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *xs, *outs;
    int writes;
    if (!PyArg_ParseTuple(args, "O!Op", &PyTuple_Type, &xs, &outs, &writes))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(xs), index = 0;
    if (outs != Py_None && !(PyTuple_Check(outs) && PyTuple_GET_SIZE(outs) == count))
        return PyErr_Format(PyExc_TypeError, "expected None or a tuple of the same length");
    struct signature signature = {0};
    PyObject *table = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(struct row));
    PyObject *results = table ? PyTuple_New(count) : NULL;
    for (; results && index < count; index++) {
        PyObject *out = outs == Py_None ? NULL : PyTuple_GET_ITEM(outs, index);
        PyObject *result = survey_entry(rows_of(table) + index, &signature,
                                        PyTuple_GET_ITEM(xs, index), out, writes);
        if (!result)
            break;
        PyTuple_SET_ITEM(results, index, result);
    }
    PyObject *survey = NULL;
    if (results && index == count) {
        const char *words = count ? (const char *)signature.words : "";
        survey = Py_BuildValue("y#OO", words, (Py_ssize_t)(signature.length * sizeof(npy_intp)),
                               table, results);
    }
    PyMem_Free(signature.words);
    Py_XDECREF(table);
    Py_XDECREF(results);
    return survey || PyErr_Occurred() ? survey : Py_NewRef(Py_None);
}

static int by_target(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t)((const struct row *)left)->target;
    uintptr_t b = (uintptr_t)((const struct row *)right)->target;
    return (a > b) - (a < b);
}

static bool source_meets_a_target(const struct row *row, const struct row *sorted, size_t count)
{
    uintptr_t start = (uintptr_t)row->source, end = start + row->bytes;
    size_t low = 0, high = count; /* closes in on how many targets start before `end` */
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)sorted[middle].target < end)
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 && (uintptr_t)sorted[low - 1].target + sorted[low - 1].bytes > start;
}

PyObject *batch_is_safe(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *table;
    if (!PyArg_ParseTuple(args, "S", &table))
        return NULL;
    struct row *rows = PyMem_Malloc((size_t)PyBytes_GET_SIZE(table));
    if (!rows)
        return PyErr_NoMemory();
    size_t count = 0;
    for (size_t index = 0; index < length_of(table); index++)
        if (rows_of(table)[index].bytes)
            rows[count++] = rows_of(table)[index];
    qsort(rows, count, sizeof *rows, by_target);
    bool is_safe = true;
    for (size_t index = 1; is_safe && index < count; index++)
        is_safe = (uintptr_t)rows[index - 1].target + rows[index - 1].bytes <=
                  (uintptr_t)rows[index].target;
    for (const struct row *row = rows; is_safe && row < rows + count; row++)
        is_safe = row->source == row->target || !source_meets_a_target(row, rows, count);
    PyMem_Free(rows);
    return PyBool_FromLong(is_safe);
}

const struct row *row_at(PyObject *table, PyObject *index)
{
    size_t number = PyLong_AsSize_t(index);
    if (number < length_of(table))
        return rows_of(table) + number;
    PyErr_SetString(PyExc_IndexError, "the table has no such row");
    return NULL;
}

Py_ssize_t copy_rows(PyObject *table, PyObject *indices, PyArrayObject *bucket, enum direction way)
{
    size_t filled = 0, room = PyArray_ISCARRAY(bucket) ? (size_t)PyArray_NBYTES(bucket) : 0;
    for (Py_ssize_t position = 0; position < PyTuple_GET_SIZE(indices); position++) {
        const struct row *row = row_at(table, PyTuple_GET_ITEM(indices, position));
        if (row && row->bytes > room - filled)
            PyErr_SetString(PyExc_ValueError, "the arrays do not fit the bucket");
        if (!row || row->bytes > room - filled)
            return -1;
        if (way == PACK)
            memcpy(PyArray_BYTES(bucket) + filled, row->source, row->bytes);
        else if (way == UNPACK)
            memcpy(row->target, PyArray_BYTES(bucket) + filled, row->bytes);
        filled += row->bytes;
    }
    return (Py_ssize_t)filled;
}

static PyObject *copy_for_python(PyObject *args, enum direction way)
{
    PyObject *table, *indices;
    PyArrayObject *bucket;
    if (!PyArg_ParseTuple(args, "SO!O!", &table, &PyTuple_Type, &indices, &PyArray_Type, &bucket))
        return NULL;
    return copy_rows(table, indices, bucket, way) < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *batch_pack(PyObject *module, PyObject *args)
{
    (void)module;
    return copy_for_python(args, PACK);
}

PyObject *batch_unpack(PyObject *module, PyObject *args)
{
    (void)module;
    return copy_for_python(args, UNPACK);
}
