#include "binding.h"

static PyObject *dtype_of(int type_number)
{
    if (type_number < 0)
        return Py_NewRef(Py_None);
    if (type_number == TENSOR_BFLOAT16)
        return PyUnicode_FromString("bfloat16");
    return (PyObject *)PyArray_DescrFromType(type_number);
}

static PyObject *as_tuple(const struct entry *entry)
{
    bool has_shape = entry->type_number >= 0 && entry->ndim <= JOURNAL_DIMS;
    return Py_BuildValue(
        "KiNNiiOd", entry->number, entry->kind, dtype_of(entry->type_number),
        has_shape ? PyArray_IntTupleFromIntp(entry->ndim, entry->shape) : Py_NewRef(Py_None),
        entry->op, entry->root, entry->label,
        (double)entry->started.tv_sec + 1e-9 * (double)entry->started.tv_nsec);
}

PyObject *journal_read(const struct journal *journal)
{
    /* Making objects may run the collector, and so let in a thread that makes further calls. */
    struct journal copy = *journal;
    for (int index = 0; index <= JOURNAL_LENGTH; index++)
        Py_XINCREF(copy.entries[index].label);
    PyObject *list = PyList_New(0);
    for (int index = 0; list && index <= JOURNAL_LENGTH; index++) {
        if (index == copy.next || !copy.entries[index].label)
            continue;
        PyObject *item = as_tuple(&copy.entries[index]);
        if (!item || PyList_Append(list, item) < 0)
            Py_CLEAR(list);
        Py_XDECREF(item);
    }
    journal_clear(&copy);
    return list;
}

void journal_clear(struct journal *journal)
{
    for (int index = 0; index <= JOURNAL_LENGTH; index++)
        Py_CLEAR(journal->entries[index].label);
}
