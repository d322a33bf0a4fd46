/* The calls that core/blocks.h moves: from their arguments to their work, and to their results.
 * As in describe.c, Python adapts or refuses what is not certainly valid. */
#include "binding.h"

#include "../core/blocks.h"

/* An `out` of another dtype or shape: the key of no room. */
enum { MISFIT = 1 };
/* Sorting more than this lets other threads run. */
enum { BRIEF_BYTES = 256 << 10 };

/* The result of one array, but for its length along the axis. */
struct column {
    uint64_t name; /* the digest of its key, or its index */
    Py_ssize_t index;
    const struct note *row;
    struct piece rows; /* of an exchange, as given */
};

struct described {
    struct blocks blocks;
    struct column *columns; /* in the order of the arrays, which all ranks share */
};

/* An array without one of its axes. Not to be copied. */
struct row {
    struct array array;
    npy_intp shape[NPY_MAXDIMS];
};

static size_t size_of(const Operation *operation)
{
    return (size_t)operation->engine->core.address.size;
}

static struct described *described_of(const Operation *operation)
{
    return OWNER(operation->work.uneven.blocks, struct described, blocks);
}

static bool read_axis(PyObject *object, int *axis)
{
    int overflow = 1;
    long value = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : 0;
    *axis = (int)value;
    return !overflow && value >= -MOST_AXES && value < MOST_AXES;
}

/* Counted from the front; below 0 if there is no such axis. */
static int axis_among(int ndim, int axis)
{
    return axis < 0 ? axis + ndim : axis < ndim ? axis : -1;
}

static void take_row(struct row *row, const struct array *array, int axis)
{
    row->array = (struct array){NULL, array->element, array->origin, array->ndim - 1, array->key,
                                array->itemsize, row->shape, array->dtype, array->pickle};
    for (int kept = 0; kept < row->array.ndim; kept++)
        row->shape[kept] = array->shape[kept + (kept >= axis)];
}

/* The axis stands before that one of the row. */
static struct side side_of(const struct array *row, int axis, char *data)
{
    size_t lines = 1;
    for (int before = 0; before < axis; before++)
        lines *= (size_t)row->shape[before];
    return (struct side){data, lines, bytes_of(row, axis)};
}

static struct described *open_blocks(Operation *operation, enum movement movement, size_t count)
{
    struct work *work = &operation->work;
    size_t size = size_of(operation);
    struct described *self = operation_allocate(
        operation, sizeof *self + count * (sizeof *self->columns + sizeof *self->blocks.arrays) +
                       2 * size * sizeof(struct piece) + (5 * size + 2) * sizeof(uint64_t));
    if (!self)
        return NULL;
    struct blocks *blocks = &self->blocks;
    self->columns = (void *)(self + 1);
    blocks->arrays = (void *)(self->columns + count);
    blocks->count = count;
    struct piece *pieces = (void *)(blocks->arrays + count);
    blocks->wave = (struct step){movement, work->step.root, .sends = pieces,
                                 .receives = pieces + size};
    uint64_t *words = (void *)(pieces + 2 * size);
    work->uneven.sent = words, work->uneven.received = words + size;
    work->uneven.rooms = words + 2 * size;
    blocks->bounds[SOURCE] = words + 3 * size, blocks->bounds[TARGET] = words + 4 * size + 1;
    blocks->parts[SOURCE] = scatters(movement) ? size : 1;
    blocks->parts[TARGET] = gathers(movement) ? size : 1;
    work->form = UNEVEN;
    work->uneven.blocks = blocks;
    bool receives = flows(&blocks->wave, work->step.root, operation->engine->core.address.rank);
    work->has_out = receives && operation->out != Py_None;
    work->owns_target = receives && !work->has_out;
    return self;
}

static bool read_counts(Operation *operation, struct blocks *blocks)
{
    size_t size = size_of(operation);
    if (operation->counts == Py_None)
        return true;
    PyObject **items = snapshot_by_rank(operation, &operation->counts);
    uint64_t *wanted = items ? operation_allocate(operation, size * sizeof *wanted) : NULL;
    for (size_t peer = 0; wanted && peer < size; peer++) {
        long count = PyLong_CheckExact(items[peer]) ? count_in(items[peer]) : -1;
        if (count < 0 || count > LONG_MAX / (long)size)
            return false;
        wanted[peer] = (uint64_t)count;
    }
    return (blocks->wanted = wanted);
}

/* False unless the counts add up. */
static bool cut_source(struct blocks *blocks, const struct array *x, int axis, uint64_t *most)
{
    uint64_t *cuts = blocks->bounds[SOURCE], length = (uint64_t)x->shape[axis];
    struct row row;
    take_row(&row, x, axis);
    blocks->arrays[0][SOURCE] = side_of(&row.array, axis, x->data);
    for (size_t part = 0; part < blocks->parts[SOURCE]; part++) {
        uint64_t share = blocks_share(blocks, length, (int)part);
        cuts[part + 1] = cuts[part] + share;
        *most = larger(*most, share);
    }
    return cuts[blocks->parts[SOURCE]] == length;
}

/* The length of an `out` that is joined of such rows; else -1. */
static npy_intp length_of(const struct array *out, int axis, uint64_t row_key)
{
    struct row row;
    if (axis < 0 || axis >= out->ndim)
        return -1;
    take_row(&row, out, axis);
    return key_of(&row.array, 0) == row_key ? out->shape[axis] : -1;
}

static void offer_room(struct work *work, uint64_t key, npy_intp length)
{
    work->uneven.rooms[0] = length < 0 ? MISFIT : room_key(key, (uint64_t)length);
}

static bool describe_target(Operation *operation, const struct array *row, int axis)
{
    struct work *work = &operation->work;
    struct described *self = described_of(operation);
    struct array out = {NULL};
    if (work->has_out) {
        if (!read_out(operation, &out, operation->out))
            return false;
        offer_room(work, work->signature.data_key, length_of(&out, axis, key_of(row, 0)));
    }
    self->blocks.arrays[0][TARGET] = side_of(row, axis, out.data);
    return (self->columns[0].row = write_note(operation, row, 0));
}

/* In a scatterv, a rank that learns the dtype and shape from the root. */
static bool describe_receiver(Operation *operation, struct array *out)
{
    struct work *work = &operation->work;
    struct row row;
    work->signature.flags = UNSIZED;
    if (!work->has_out)
        return !may_get_gpu_array(operation);
    if (!read_out(operation, out, operation->out))
        return false;
    int axis = axis_among(out->ndim, operation->axis);
    work->step.target = out->data;
    if (axis >= 0)
        take_row(&row, out, axis);
    offer_room(work, axis < 0 ? 0 : key_of(&row.array, 0), axis < 0 ? -1 : out->shape[axis]);
    return true;
}

static bool describe_along_axis(Operation *operation, struct array *x)
{
    struct work *work = &operation->work;
    enum movement movement = work->step.movement;
    struct described *self = open_blocks(operation, movement, 1);
    if (!self)
        return false;
    struct blocks *blocks = &self->blocks;
    if (!flows(&work->step, operation->engine->core.address.rank, work->step.root))
        return describe_receiver(operation, x);
    if (!read_input(operation, x, operation->x) || !read_counts(operation, blocks))
        return false;
    int axis = axis_among(x->ndim, operation->axis);
    uint64_t most = 0, *cuts = blocks->bounds[SOURCE];
    if (axis < 0 || !cut_source(blocks, x, axis, &most))
        return false;
    for (size_t part = 0; part < blocks->parts[SOURCE]; part++)
        work->uneven.sent[part] = cuts[part + 1] - cuts[part];
    struct row row;
    take_row(&row, x, axis);
    work->signature.data_key = key_of(&row.array, 0);
    work->uneven.row_bytes = bytes_of(&row.array, 0);
    bool is_described = describe_target(operation, &row.array, axis);
    work->note = movement == SCATTER ? self->columns[0].row : NULL;
    return is_described;
}

static bool describe_redistribute(Operation *operation, const struct call *call, struct array *x)
{
    struct work *work = &operation->work;
    struct described *self = open_blocks(operation, ALLTOALL, 1);
    if (!self || !read_axis(call->dst, &operation->to_axis) ||
        !read_input(operation, x, operation->x) || !read_counts(operation, &self->blocks))
        return false;
    struct blocks *blocks = &self->blocks;
    int from = axis_among(x->ndim, operation->axis), to = axis_among(x->ndim, operation->to_axis);
    if (from < 0 || to < 0)
        return false;
    struct row row;
    take_row(&row, x, from);
    uint64_t key = add_entry(add_entry(1, 0, key_of(&row.array, 0)), 1,
                             (uint64_t)(int64_t)operation->to_axis);
    for (size_t peer = 0; blocks->wanted && peer < size_of(operation); peer++)
        key = add_entry(key, 2 + peer, blocks->wanted[peer]);
    work->signature.data_key = nonzero(key);
    work->uneven.sent[0] = (uint64_t)x->shape[from];
    work->uneven.row_bytes = bytes_of(&row.array, 0);
    blocks->is_strided_twice = from && to;
    if ((blocks->rebalances = from == to)) {
        blocks->arrays[0][SOURCE] = side_of(&row.array, from, x->data);
        return describe_target(operation, &row.array, from);
    }
    uint64_t most = 0, length = (uint64_t)x->shape[to];
    if (!cut_source(blocks, x, to, &most))
        return false;
    /* So that the engine works out the longest of all pieces. */
    work->uneven.row_bytes = length ? work->uneven.row_bytes / length * most : 0;
    row.shape[to - (to > from)] =
        (npy_intp)blocks_share(blocks, length, operation->engine->core.address.rank);
    return describe_target(operation, &row.array, from);
}

/* exchange */

/* Counts the rows for each rank. False if some entry is no rank. */
static bool read_ranks(const struct array *dst, size_t size, uint32_t *ranks, uint64_t *counts)
{
    size_t length = (size_t)dst->shape[0];
#define READ(element, type)                                                                      \
    case element:                                                                                \
        for (size_t row = 0; row < length; row++) {                                              \
            uint64_t rank = (uint64_t)((const type *)(const void *)dst->data)[row];              \
            if (rank >= size)                                                                    \
                return false;                                                                    \
            counts[ranks[row] = (uint32_t)rank]++;                                               \
        }                                                                                        \
        return true
    switch (dst->element) {
        READ(INT8, int8_t); READ(UINT8, uint8_t); READ(INT16, int16_t); READ(UINT16, uint16_t);
        READ(INT32, int32_t); READ(UINT32, uint32_t); READ(INT64, int64_t); READ(UINT64, uint64_t);
    default:
        return false;
    }
#undef READ
}

__attribute__((always_inline)) static inline void
deal_rows(struct piece *places, const char *rows, const uint32_t *ranks, size_t length, size_t cell)
{
    for (size_t row = 0; row < length; row++) {
        char *to = places[ranks[row]].data;
        places[ranks[row]].data = to + cell;
        memcpy(to, rows + row * cell, cell);
    }
}

/* A counting sort of each array, into `sorted`. */
static void sort_rows(struct described *self, char *sorted, const uint32_t *ranks, size_t length)
{
    struct blocks *blocks = &self->blocks;
    struct piece *places = blocks->wave.sends;
    for (size_t array = 0; array < blocks->count; array++) {
        struct side *side = &blocks->arrays[array][SOURCE];
        struct piece rows = self->columns[array].rows;
        side->data = sorted;
        for (size_t peer = 0; peer < blocks->parts[SOURCE]; peer++)
            places[peer].data = sorted + blocks->bounds[SOURCE][peer] * side->cell;
#define DEAL(cell)                                                                               \
    case cell:                                                                                   \
        deal_rows(places, rows.data, ranks, length, cell);                                       \
        break
        switch (side->cell) { /* A row of a known size is copied with no call. */
            DEAL(1); DEAL(2); DEAL(4); DEAL(8); DEAL(12); DEAL(16); DEAL(24); DEAL(32); DEAL(48);
        default:
            deal_rows(places, rows.data, ranks, length, side->cell);
        }
#undef DEAL
        sorted += rows.bytes;
    }
}

/* The ranks are copied first, so that no change to `dst` meanwhile can lead a row astray. */
static bool sort_by_rank(Operation *operation, const struct array *dst)
{
    struct work *work = &operation->work;
    struct described *self = described_of(operation);
    size_t size = size_of(operation), length = (size_t)dst->shape[0];
    size_t bytes = length * (sizeof(uint32_t) + work->uneven.row_bytes);
    uint64_t *cuts = self->blocks.bounds[SOURCE];
    if ((work->lacks_memory = !(work->copy = allocate_result(bytes))))
        return true;
    PyThreadState *thread = bytes > BRIEF_BYTES ? PyEval_SaveThread() : NULL;
    uint32_t *ranks = (void *)work->copy;
    bool are_ranks = read_ranks(dst, size, ranks, work->uneven.sent);
    for (size_t peer = 0; peer < size; peer++)
        cuts[peer + 1] = cuts[peer] + work->uneven.sent[peer];
    if (are_ranks)
        sort_rows(self, (char *)(ranks + length), ranks, length);
    if (thread)
        PyEval_RestoreThread(thread);
    return are_ranks;
}

static int by_name(const void *a, const void *b)
{
    uint64_t first = ((const struct column *)a)->name, second = ((const struct column *)b)->name;
    return (first > second) - (first < second);
}

/* A tuple of the arrays in a dict or tuple, or of the one; and likewise, if it is `like` that. */
static PyObject *arrays_in(Operation *operation, PyObject *given, PyObject *like)
{
    PyObject *arrays = NULL, *key, *value;
    if (!PyDict_CheckExact(like) && !PyTuple_CheckExact(like))
        arrays = PyTuple_Pack(1, given);
    else if (Py_TYPE(given) != Py_TYPE(like) || PyObject_Length(given) != PyObject_Length(like))
        return NULL;
    else if (PyTuple_CheckExact(like))
        return given;
    else if (!(arrays = PyTuple_New(PyDict_GET_SIZE(like))))
        return NULL;
    for (Py_ssize_t at = 0, index = 0;
         PyDict_CheckExact(like) && PyDict_Next(like, &at, &key, &value); index++) {
        if (given != like && !(value = PyDict_GetItem(given, key))) {
            Py_DECREF(arrays);
            return NULL;
        }
        PyTuple_SET_ITEM(arrays, index, Py_NewRef(value));
    }
    return operation_keep(operation, arrays) ? arrays : NULL;
}

static bool name_columns(struct described *self, PyObject *rows)
{
    bool is_dict = PyDict_CheckExact(rows);
    PyObject *key, *value;
    for (Py_ssize_t index = 0, at = 0; index < (Py_ssize_t)self->blocks.count; index++) {
        struct column *column = &self->columns[index];
        *column = (struct column){is_dict ? 0 : (uint64_t)index, index};
        if (is_dict && !(PyDict_Next(rows, &at, &key, &value) && digest_key(key, &column->name)))
            return false;
    }
    if (is_dict)
        qsort(self->columns, self->blocks.count, sizeof *self->columns, by_name);
    return true;
}

static bool describe_outs(Operation *operation)
{
    struct work *work = &operation->work;
    struct described *self = described_of(operation);
    size_t count = self->blocks.count;
    PyObject *outs = arrays_in(operation, operation->out, operation->x);
    struct entry *entries = operation_allocate(operation, count * sizeof *entries);
    npy_intp length = 0;
    if (!outs || !entries)
        return false;
    for (size_t array = 0; array < count; array++) {
        struct array out;
        PyObject *given = PyTuple_GET_ITEM(outs, self->columns[array].index);
        if (!(given == operation->out ? read_out(operation, &out, given)
                                      : read_array(operation, &out, given, true)))
            return false;
        npy_intp own = length_of(&out, 0, note_key(self->columns[array].row));
        length = !array || own == length ? own : -1;
        entries[array] = (struct entry){NULL, out.data, bytes_of(&out, 0)};
        self->blocks.arrays[array][TARGET].data = out.data;
    }
    offer_room(work, work->signature.data_key, length);
    return count == 1 || operation->is_adapted || are_apart(operation, entries, count);
}

static bool describe_exchange(Operation *operation, const struct call *call, struct array *x)
{
    struct work *work = &operation->work;
    bool is_dict = PyDict_CheckExact(operation->x);
    bool is_one = !is_dict && !PyTuple_CheckExact(operation->x);
    if ((is_dict && !snapshot_container(&operation->x)) ||
        (PyDict_CheckExact(operation->out) && !snapshot_container(&operation->out)))
        return false;
    PyObject *arrays = arrays_in(operation, operation->x, operation->x);
    size_t count = arrays ? (size_t)Py_SIZE(arrays) : 0;
    struct described *self = count ? open_blocks(operation, ALLTOALL, count) : NULL;
    struct array dst;
    if (!self || !name_columns(self, operation->x) || !read_input(operation, &dst, call->dst) ||
        dst.ndim != 1)
        return false;
    uint64_t key = 1 + is_dict;
    for (size_t array = 0; array < count; array++) {
        struct column *column = &self->columns[array];
        if (!read_input(operation, x, PyTuple_GET_ITEM(arrays, column->index)) || !x->ndim ||
            x->shape[0] != dst.shape[0] || !(column->row = write_note(operation, x, 1)))
            return false;
        column->rows = (struct piece){x->data, bytes_of(x, 0)};
        struct side *sides = self->blocks.arrays[array];
        sides[SOURCE] = sides[TARGET] = (struct side){NULL, 1, bytes_of(x, 1)};
        work->uneven.row_bytes += sides[SOURCE].cell;
        key = is_one ? key_of(x, 1) : add_entry(key, column->name, key_of(x, 1));
    }
    work->signature.data_key = nonzero(key);
    x->ndim = is_one ? x->ndim : is_dict ? A_DICT : A_TUPLE;
    return (!work->has_out || describe_outs(operation)) && sort_by_rank(operation, &dst);
}

APART bool describe_blocks(Operation *operation, const struct call *call, struct array *shown)
{
    operation->given_dst = Py_NewRef(call->dst);
    if (!read_axis(call->axis, &operation->axis))
        return false;
    operation->work.signature.call_key = call_key(operation->label_key, operation->kind,
                                                  operation->axis, operation->work.step.root);
    return operation->kind == EXCHANGE       ? describe_exchange(operation, call, shown)
           : operation->kind == REDISTRIBUTE ? describe_redistribute(operation, call, shown)
                                             : describe_along_axis(operation, shown);
}

static PyObject *result_of(Operation *operation, size_t array)
{
    struct described *self = described_of(operation);
    struct blocks *blocks = &self->blocks;
    const struct note *row = operation->work.learned ? operation->work.learned
                                                     : self->columns[array].row;
    return wrap_result(row, &blocks->bounds[TARGET][blocks->parts[TARGET]],
                       axis_among(row->ndim + 1, operation->axis),
                       &blocks->arrays[array][TARGET].data);
}

APART PyObject *blocks_result(Operation *operation)
{
    const struct described *self = described_of(operation);
    PyObject *rows = operation->x, *key, *value;
    if (operation->kind != EXCHANGE || !(PyDict_CheckExact(rows) || PyTuple_CheckExact(rows)))
        return result_of(operation, 0);
    PyObject *results = PyTuple_New((Py_ssize_t)self->blocks.count);
    for (size_t array = 0; results && array < self->blocks.count; array++) {
        PyObject *result = result_of(operation, array);
        if (result)
            PyTuple_SET_ITEM(results, self->columns[array].index, result);
        else
            Py_CLEAR(results);
    }
    if (!results || PyTuple_CheckExact(rows))
        return results;
    PyObject *dict = PyDict_New();
    for (Py_ssize_t at = 0, index = 0; dict && PyDict_Next(rows, &at, &key, &value); index++)
        if (PyDict_SetItem(dict, key, PyTuple_GET_ITEM(results, index)) < 0)
            Py_CLEAR(dict);
    Py_DECREF(results);
    return dict;
}
