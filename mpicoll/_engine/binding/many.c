/* The lists, tuples and dicts of allreduce_many and broadcast_many. */
#include "binding.h"

/* Of a dict's key; the same in every process. False for any but strings, ints and their tuples. */
bool digest_key(PyObject *key, uint64_t *digest)
{
    if (PyTuple_CheckExact(key)) {
        *digest = mix(*digest, ~(uint64_t)PyTuple_GET_SIZE(key));
        for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(key); index++)
            if (!digest_key(PyTuple_GET_ITEM(key, index), digest))
                return false;
        return true;
    }
    if (PyLong_CheckExact(key)) {
        int overflow;
        uint64_t low = PyLong_AsUnsignedLongLongMask(key);
        PyLong_AsLongAndOverflow(key, &overflow);
        *digest = mix(mix(*digest, 1), low);
        if (overflow) /* the hash of an int is its value modulo a prime */
            *digest = mix(*digest, (uint64_t)PyObject_Hash(key));
        return true;
    }
    if (!PyUnicode_CheckExact(key))
        return false;
    const char *text = PyUnicode_DATA(key);
    size_t bytes = (size_t)PyUnicode_GET_LENGTH(key) * PyUnicode_KIND(key);
    *digest = mix(*digest, bytes << 8 | (size_t)PyUnicode_KIND(key) << 1);
    for (size_t at = 0; at < bytes; at += 8) {
        uint64_t word = 0;
        memcpy(&word, text + at, smaller(8, bytes - at));
        *digest = mix(*digest, word);
    }
    return true;
}

/* A sum, so that a dict's order does not count. */
uint64_t add_entry(uint64_t sum, uint64_t name, uint64_t array_key)
{
    return sum + mix(mix(name, 2), array_key);
}

PyObject *entries_key(UNUSED PyObject *module, PyObject *args)
{
    PyObject *keys, *array_keys;
    if (!PyArg_ParseTuple(args, "OO!", &keys, &PyTuple_Type, &array_keys))
        return NULL;
    bool is_dict = keys != Py_None;
    uint64_t sum = 1 + is_dict;
    if (is_dict && !(PyTuple_Check(keys) && Py_SIZE(keys) == Py_SIZE(array_keys)))
        return PyErr_Format(PyExc_TypeError, "expected None, or a key for each array");
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(array_keys); index++) {
        uint64_t name = is_dict ? 0 : (uint64_t)index;
        if (is_dict && !digest_key(PyTuple_GET_ITEM(keys, index), &name))
            return PyErr_Format(PyExc_TypeError, "expected plain keys");
        sum = add_entry(sum, name,
                        PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(array_keys, index)));
    }
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(nonzero(sum));
}

struct keyed {
    uint64_t key;
    size_t index;
};

/* A merge sort, which unlike qsort calls no function for each pair. `spare` is as long. */
static struct keyed *sorted(struct keyed *items, struct keyed *spare, size_t count)
{
    size_t ascending = 1;
    while (ascending < count && items[ascending - 1].key <= items[ascending].key)
        ascending++;
    for (size_t width = 1; ascending < count && width < count; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t left = start, middle = smaller(start + width, count), right = middle;
            for (size_t at = start, end = smaller(middle + width, count); at < end; at++) {
                bool takes_right =
                    left == middle || (right < end && items[right].key < items[left].key);
                spare[at] = items[takes_right ? right : left];
                right += takes_right;
                left += !takes_right;
            }
        }
        struct keyed *merged = spare;
        spare = items;
        items = merged;
    }
    return items;
}

/* Whether no target overlaps another, nor any source but exactly its own. Either may be NULL. */
APART bool are_apart(Operation *operation, const struct entry *entries, size_t count)
{
    struct keyed *starts = operation_allocate(operation, 4 * count * sizeof *starts);
    size_t length = 0;
    for (size_t index = 0; starts && index < count; index++)
        if (entries[index].bytes && entries[index].target)
            starts[length++] = (struct keyed){(uintptr_t)entries[index].target, 2 * index + 1};
    for (size_t index = 0; starts && index < count; index++)
        if (entries[index].bytes && entries[index].source &&
            entries[index].source != entries[index].target)
            starts[length++] = (struct keyed){(uintptr_t)entries[index].source, 2 * index};
    if (!starts)
        return false;
    starts = sorted(starts, starts + length, length);
    uint64_t ends[2] = {0, 0}; /* of sources and of targets so far */
    for (const struct keyed *start = starts; start < starts + length; start++) {
        bool is_target = start->index % 2;
        if (start->key < ends[1] || (is_target && start->key < ends[0]))
            return false;
        ends[is_target] = larger(ends[is_target], start->key + entries[start->index / 2].bytes);
    }
    return true;
}

/* The caller may change a container while the call is pending. */
bool snapshot_container(PyObject **container)
{
    if (PyList_CheckExact(*container))
        Py_SETREF(*container, PyList_GetSlice(*container, 0, PY_SSIZE_T_MAX));
    else if (PyDict_CheckExact(*container))
        Py_SETREF(*container, PyDict_Copy(*container));
    else
        return PyTuple_CheckExact(*container);
    return *container;
}

/* `x` and `out` may each be NULL. Returns the array's key, or 0. */
static uint64_t read_entry(Operation *operation, struct entry *entry, PyObject *x, PyObject *out,
                           Py_ssize_t index)
{
    struct step *step = &operation->work.step;
    struct array array, target;
    bool is_one = !x || x == out;
    if (!(is_one ? read_array(operation, &array, out, true) : read_input(operation, &array, x)))
        return 0;
    uint64_t key = key_of(&array, 0);
    *entry = (struct entry){array.data, array.data, bytes_of(&array, 0)};
    if (!flows(step, operation->engine->core.address.rank, 0))
        entry->source = NULL;
    if (step->movement == ALLREDUCE) {
        entry->element = array.element;
        if (!reducer_find(&step->reducer, (enum element)array.element, operation->work.op) ||
            !note_python_int(operation, &array, x))
            return 0;
    }
    if (!out) {
        PyObject *result = allocate(operation, &array, x);
        PyList_SET_ITEM(operation->result, index, result);
        entry->target = array.data;
        return result ? key : 0;
    }
    if (!is_one) {
        if (!read_array(operation, &target, out, true) || key_of(&target, 0) != key)
            return 0;
        entry->target = target.data;
    }
    return key;
}

/* Into the order that all ranks share: the small entries of each dtype, then the large ones. */
static bool arrange(Operation *operation, const struct entry *entries, struct keyed *names,
                    size_t count)
{
    size_t starts[ELEMENT_COUNT + 2] = {0};
    struct entry *arranged = operation_allocate(operation, count * sizeof *arranged);
    if (!arranged)
        return false;
    names = sorted(names, names + count, count);
#define SORT_OF(entry) ((entry)->bytes < ALONE_BYTES ? (entry)->element : ELEMENT_COUNT)
    for (const struct entry *entry = entries; entry < entries + count; entry++)
        starts[SORT_OF(entry) + 1] += entry->bytes > 0;
    for (int sort = 0; sort <= ELEMENT_COUNT; sort++)
        starts[sort + 1] += starts[sort];
    operation->work.many.count = starts[ELEMENT_COUNT + 1];
    operation->work.many.entries = arranged;
    for (size_t place = 0; place < count; place++) {
        const struct entry *entry = &entries[names[place].index];
        if (entry->bytes)
            arranged[starts[SORT_OF(entry)]++] = *entry;
    }
    return true;
}

APART bool describe_many(Operation *operation, const struct call *call)
{
    struct work *work = &operation->work;
    bool has_x = call->x != Py_None, has_out = call->out != Py_None;
    bool sends = flows(&work->step, operation->engine->core.address.rank, 0);
    if ((!has_x && (sends || !has_out)) || (has_x && !snapshot_container(&operation->x)))
        return false;
    if (call->out == call->x)
        Py_SETREF(operation->out, Py_NewRef(operation->x));
    else if (has_out && !snapshot_container(&operation->out))
        return false;
    PyObject *lead = has_x ? operation->x : operation->out, *outs = operation->out;
    bool is_dict = PyDict_CheckExact(lead);
    Py_ssize_t length = PyObject_Length(lead), position = 0;
    if (has_out && (PyDict_CheckExact(outs) != is_dict || PyObject_Length(outs) != length))
        return false;
    size_t count = (size_t)length;
    struct entry *entries = operation_allocate(operation, count * sizeof *entries);
    struct keyed *names = operation_allocate(operation, 2 * count * sizeof *names);
    if (!entries || !names || (!has_out && !(operation->result = PyList_New(length))))
        return false;

    uint64_t sum = 1 + is_dict;
    for (Py_ssize_t index = 0; index < length; index++) {
        PyObject *key, *value, *out = NULL;
        uint64_t name = is_dict ? 0 : (uint64_t)index;
        if (!is_dict)
            value = PySequence_Fast_GET_ITEM(lead, index);
        else if (!PyDict_Next(lead, &position, &key, &value) || !digest_key(key, &name))
            return false;
        if (has_out && !(out = outs == lead ? value
                               : is_dict    ? PyDict_GetItem(outs, key)
                                            : PySequence_Fast_GET_ITEM(outs, index)))
            return false;
        uint64_t array_key =
            read_entry(operation, &entries[index], has_x ? value : NULL, out, index);
        if (!array_key)
            return false;
        names[index] = (struct keyed){name, (size_t)index};
        sum = add_entry(sum, name, array_key);
    }
    work->form = MANY;
    work->has_out = has_out;
    work->signature.flags |= HOST;
    for (const struct entry *entry = entries; entry < entries + count; entry++)
        if (entry->element == INT64)
            note_magnitude(operation, entry->source, entry->bytes);
    work->signature.data_key = nonzero(sum);
    return (!has_out || operation->is_adapted || are_apart(operation, entries, count)) &&
           arrange(operation, entries, names, count);
}

APART PyObject *many_result(Operation *operation)
{
    PyObject *xs = operation->x, *results = operation->result, *key = NULL, *x;
    bool is_dict = PyDict_CheckExact(xs);
    PyObject *container = is_dict ? PyDict_Copy(xs) : Py_NewRef(results);
    for (Py_ssize_t index = 0, position = 0; container && index < Py_SIZE(results); index++) {
        if (!is_dict || !PyDict_Next(xs, &position, &key, &x))
            x = PySequence_Fast_GET_ITEM(xs, index);
        PyObject *result = Py_NewRef(PyList_GET_ITEM(results, index));
        if (is_number(x))
            result = PyArray_Return((PyArrayObject *)result);
        if (!result || PyList_SetItem(results, index, result) < 0 ||
            (is_dict && PyDict_SetItem(container, key, result) < 0))
            Py_CLEAR(container);
    }
    if (container && PyTuple_CheckExact(xs))
        Py_SETREF(container, PyList_AsTuple(results));
    return container;
}
