/* From a call's arguments to its work. This takes only calls that are certainly valid: Python
 * adapts the rest and comes back with plain arrays, or else writes the error. */
#include "binding.h"

static int rank_of(const Operation *operation) { return operation->engine->core.address.rank; }
static int size_of(const Operation *operation) { return operation->engine->core.address.size; }

static bool read_below(PyObject *object, long limit, int *value)
{
    long number = PyLong_CheckExact(object) ? count_in(object) : -1;
    *value = (int)number;
    return number >= 0 && number < limit;
}

static bool read_op(Operation *operation, PyObject *name)
{
    for (int pass = 0; pass < 2 && PyUnicode_CheckExact(name); pass++) {
        for (operation->op = 0; operation->op < OP_NAMES; operation->op++) {
            PyObject *known = PyTuple_GET_ITEM(hooks.op_names, operation->op);
            if (pass ? !PyUnicode_Compare(name, known) : name == known)
                return true;
        }
    }
    return false;
}

static PyObject *pickled(Operation *operation, PyObject *object, struct piece *piece)
{
    PyObject *arguments[] = {object, PyLong_FromLong(-1)}; /* the highest protocol */
    PyObject *bytes = PyObject_Vectorcall(hooks.dumps, arguments, 2, NULL);
    Py_DECREF(arguments[1]);
    if (!operation_keep(operation, bytes))
        return NULL;
    *piece = (struct piece){PyBytes_AS_STRING(bytes), (size_t)PyBytes_GET_SIZE(bytes)};
    return bytes;
}

static void describe_bytes(struct array *array, struct piece piece)
{
    *array = (struct array){piece.data, UINT8, ORIGIN_NUMPY, 1, UINT8 + 1, 1, array->own_shape};
    array->own_shape[0] = (npy_intp)piece.bytes;
}

static bool read_object(Operation *operation, struct array *array, PyObject *object)
{
    struct piece piece;
    if (!pickled(operation, object, &piece))
        return false;
    describe_bytes(array, piece);
    return true;
}

static bool is_stack(const Operation *operation, const struct array *array)
{
    return array->ndim > 0 && array->shape[0] == size_of(operation);
}

/* From these axes on. */
static bool are_alike(const struct array *a, int a_axis, const struct array *b, int b_axis)
{
    bool is_same = a->key == b->key && a->ndim - a_axis == b->ndim - b_axis;
    while (is_same && a_axis < a->ndim)
        is_same = a->shape[a_axis++] == b->shape[b_axis++];
    return is_same;
}

static bool take_unsized(Operation *operation)
{
    operation->work.signature.flags = UNSIZED;
    operation->work.owns_target = true;
    return true;
}

static bool allocate_fixed(Operation *operation, const struct array *x, int first_axis,
                           PyObject *like)
{
    struct step *step = &operation->work.step;
    npy_intp shape[NPY_MAXDIMS + 1];
    int lead = gathers(step->movement);
    struct array result = {NULL, x->element, x->origin, x->ndim - first_axis + lead, x->key,
                           x->itemsize, shape, x->dtype};
    shape[0] = size_of(operation);
    for (int axis = first_axis; axis < x->ndim; axis++)
        shape[axis - first_axis + lead] = x->shape[axis];
    operation->result = allocate(operation, &result, lead || first_axis ? NULL : like);
    step->target = result.data;
    return operation->result;
}

static bool describe_fixed(Operation *operation, const struct call *call, struct array *x)
{
    struct work *work = &operation->work;
    struct step *step = &work->step;
    enum movement movement = step->movement;
    int rank = rank_of(operation), in_axis = scatters(movement), out_axis = gathers(movement);
    bool sends = !is_from_root(movement) || rank == step->root;
    bool receives = is_scan(movement) ? rank || movement == SCAN : flows(step, step->root, rank);
    bool has_x = sends || (movement == BROADCAST && call->x != Py_None);
    work->has_out = receives && call->out != Py_None;
    if (!has_x && !work->has_out)
        return !may_get_gpu_array(operation) && take_unsized(operation);
    if (!has_x)
        in_axis = 0;
    if (!(has_x ? read_input(operation, x, call->x) : read_out(operation, x, call->out)) ||
        (in_axis && !is_stack(operation, x)))
        return false;
    work->signature.flags = HOST;
    if (is_reduction(movement)) {
        if (!reducer_find(&step->reducer, (enum element)x->element, (enum op)work->op) ||
            !note_python_int(operation, x, call->x))
            return false;
        if (x->element == INT64)
            note_magnitude(operation, x->data, bytes_of(x, 0));
    }
    work->signature.data_key = key_of(x, in_axis);
    step->block = bytes_of(x, in_axis);
    step->source = sends ? x->data : NULL;
    if (sends && is_from_root(movement) && !(work->note = write_note(operation, x, in_axis)))
        return false;
    if (!work->has_out)
        return !receives || allocate_fixed(operation, x, in_axis, call->x);

    struct array out;
    /* Every tensor is writable, and describing one is not free. */
    if (!has_x || (call->out == call->x && x->origin == ORIGIN_CPU_TENSOR && in_axis == out_axis))
        out.data = x->data;
    else if (!read_out(operation, &out, call->out) || (out_axis && !is_stack(operation, &out)) ||
             !are_alike(x, in_axis, &out, out_axis))
        return false;
    step->target = out.data;
    return true;
}

APART static bool describe_broadcast_object(Operation *operation, const struct call *call)
{
    struct work *work = &operation->work;
    struct array bytes;
    if (rank_of(operation) != work->step.root)
        return take_unsized(operation);
    if (!read_object(operation, &bytes, call->x))
        return false;
    work->signature.data_key = key_of(&bytes, 0);
    work->step.source = bytes.data;
    work->step.block = bytes_of(&bytes, 0);
    operation->result = Py_NewRef(call->x);
    return (work->note = write_note(operation, &bytes, 0));
}

static bool take_rows(Operation *operation, const struct array *rows)
{
    struct work *work = &operation->work;
    if (rows->ndim == 0)
        return false;
    if (operation->row)
        return key_of(rows, 1) == work->signature.data_key;
    work->signature.data_key = key_of(rows, 1);
    work->uneven.row_bytes = bytes_of(rows, 1);
    return (operation->row = write_note(operation, rows, 1));
}

/* The caller may change a list while the call is pending. */
PyObject **snapshot_by_rank(Operation *operation, PyObject **list)
{
    if (PyList_CheckExact(*list))
        Py_SETREF(*list, PyList_GetSlice(*list, 0, PY_SSIZE_T_MAX));
    else if (!PyTuple_CheckExact(*list))
        return NULL;
    return *list && Py_SIZE(*list) == size_of(operation) ? PySequence_Fast_ITEMS(*list) : NULL;
}

static bool read_pieces(Operation *operation, bool are_objects)
{
    struct work *work = &operation->work;
    PyObject **items = snapshot_by_rank(operation, &operation->x);
    for (int peer = 0; items && peer < size_of(operation); peer++) {
        struct array piece;
        if (!(are_objects ? read_object : read_input)(operation, &piece, items[peer]) ||
            !take_rows(operation, &piece))
            return false;
        work->uneven.sent[peer] = (uint64_t)piece.shape[0];
        work->step.sends[peer] = (struct piece){piece.data, bytes_of(&piece, 0)};
    }
    return items;
}

static bool split_rows(Operation *operation, const struct array *x)
{
    struct work *work = &operation->work;
    size_t size = (size_t)size_of(operation), rows = (size_t)x->shape[0], taken = 0;
    PyObject **counts = NULL;
    if (operation->counts != Py_None &&
        !(counts = snapshot_by_rank(operation, &operation->counts)))
        return false;
    for (size_t peer = 0; peer < size; peer++) {
        size_t count = rows / size + (peer < rows % size);
        if (counts)
            count = PyLong_CheckExact(counts[peer]) ? (size_t)count_in(counts[peer]) : SIZE_MAX;
        if (count > rows - taken)
            return false;
        work->uneven.sent[peer] = count;
        work->step.sends[peer] = (struct piece){x->data + taken * work->uneven.row_bytes,
                                                count * work->uneven.row_bytes};
        taken += count;
    }
    return taken == rows;
}

static uint64_t room_of(const struct array *out)
{
    return out->ndim ? room_key(key_of(out, 1), (uint64_t)out->shape[0]) : 1;
}

static bool read_out_pieces(Operation *operation)
{
    struct step *step = &operation->work.step;
    size_t size = (size_t)size_of(operation);
    PyObject **items = snapshot_by_rank(operation, &operation->out);
    struct entry *entries = operation_allocate(operation, 2 * size * sizeof *entries);
    size_t count = 0;
    for (size_t peer = 0; items && entries && peer < size; peer++) {
        struct array piece;
        if (!read_array(operation, &piece, items[peer], true))
            return false;
        struct piece send = step->sends[peer], receive = {piece.data, bytes_of(&piece, 0)};
        operation->work.uneven.rooms[peer] = room_of(&piece);
        step->receives[peer] = receive;
        if (send.data == receive.data && send.bytes == receive.bytes) {
            step->in_place |= send.bytes > 0;
            entries[count++] = (struct entry){send.data, send.data, send.bytes};
        } else {
            entries[count++] = (struct entry){send.data, NULL, send.bytes};
            entries[count++] = (struct entry){NULL, receive.data, receive.bytes};
        }
    }
    return items && entries && (operation->is_adapted || are_apart(operation, entries, count));
}

APART static bool describe_uneven(Operation *operation, const struct call *call, struct array *x)
{
    struct work *work = &operation->work;
    struct step *step = &work->step;
    enum movement movement = step->movement;
    size_t size = (size_t)size_of(operation);
    int rank = rank_of(operation);
    bool is_object = operation->kind > ALLTOALLV, sends = flows(step, rank, step->root);
    bool receives = flows(step, step->root, rank);
    uint64_t *words = operation_allocate(operation, 3 * size * sizeof *words);
    struct piece *pieces = operation_allocate(operation, 2 * size * sizeof *pieces);
    if (!words || !pieces)
        return false;
    work->form = UNEVEN;
    work->uneven.sent = words, work->uneven.received = words + size;
    work->uneven.rooms = words + 2 * size;
    step->sends = sends && scatters(movement) ? pieces : NULL;
    step->receives = receives && gathers(movement) ? pieces + size : NULL;
    work->has_out = receives && call->out != Py_None;

    if (!sends) {
        work->signature.flags = UNSIZED;
        if (!work->has_out && !is_object && may_get_gpu_array(operation))
            return false;
    } else if (scatters(movement) && (is_object || movement == ALLTOALL || PyList_Check(call->x) ||
                                      PyTuple_Check(call->x))) {
        if (call->counts != Py_None || !read_pieces(operation, is_object))
            return false;
        x->ndim = PyList_Check(call->x) ? A_LIST : A_TUPLE;
    } else if (!(is_object ? read_object : read_input)(operation, x, call->x) ||
               !take_rows(operation, x)) {
        return false;
    } else if (movement == SCATTER) {
        if (!split_rows(operation, x))
            return false;
    } else {
        work->uneven.sent[0] = (uint64_t)x->shape[0];
        step->source = x->data;
        step->block = bytes_of(x, 0);
    }
    work->note = movement == SCATTER ? operation->row : NULL;
    work->owns_target = receives && !work->has_out;
    if (!work->has_out)
        return true;
    if (movement == ALLTOALL)
        return read_out_pieces(operation);
    struct array own, *out = sends ? &own : x;
    if (!read_out(operation, out, call->out))
        return false;
    work->uneven.rooms[0] = room_of(out);
    step->target = out->data;
    return true;
}

APART static bool describe_message(Operation *operation, const struct call *call, struct array *x)
{
    struct work *work = &operation->work;
    struct half *send = &work->message.send, *receive = &work->message.receive;
    int kind = operation->kind, size = size_of(operation);
    bool is_object = kind >= SEND_OBJECT;
    bool only_receives = kind == RECV || kind >= RECV_OBJECT;
    bool sends = !only_receives && call->dst != Py_None;
    bool receives = kind != SEND && kind != SEND_OBJECT && call->src != Py_None;
    work->form = MESSAGE;
    send->peer = receive->peer = NO_PEER;
    send->tag = ANY_TAG;
    /* The two tags after the last are the library's own. */
    if (!(only_receives && call->tag == hooks.any_tag) &&
        !read_below(call->tag, LAST_TAG + 1 + 2 * work->is_inner, &send->tag))
        return false;
    receive->tag = send->tag;
    if (receives) {
        struct array own, *out = sends ? &own : x;
        receive->peer = ANY_PEER;
        if (call->src != hooks.any_source && !read_below(call->src, size, &receive->peer))
            return false;
        work->has_out = call->out != Py_None;
        if (work->has_out ? !read_out(operation, out, call->out)
                          : !is_object && may_get_gpu_array(operation))
            return false;
        if (work->has_out) {
            work->signature.data_key = key_of(out, 0);
            receive->stream.piece = (struct piece){out->data, bytes_of(out, 0)};
        }
        receive->flags = is_object ? IS_OBJECT : 0;
        receive->stage = WAITING;
    }
    if (sends) {
        if (!read_below(call->dst, size, &send->peer) ||
            !(is_object ? read_object : read_input)(operation, x, call->x) ||
            !(work->note = write_note(operation, x, 0)))
            return false;
        send->stream.piece = (struct piece){x->data, bytes_of(x, 0)};
        send->flags = is_object ? IS_OBJECT : 0;
        send->stage = WAITING;
    }
    return true;
}

bool describe(Operation *operation, const struct call *call, struct array *shown)
{
    static const enum movement MOVEMENTS[] = {
        [GATHERV] = GATHER, ALLGATHER, SCATTER, ALLTOALL,
        [REDISTRIBUTE] = ALLGATHER, ALLTOALL, /* of their counts */
        [BROADCAST_OBJECT] = BROADCAST, GATHER, ALLGATHER, SCATTER,
        [ALLREDUCE_MANY] = ALLREDUCE, BROADCAST,
    };
    struct work *work = &operation->work;
    struct step *step = &work->step;
    int kind = operation->kind;
    operation->x = Py_NewRef(call->x);
    operation->out = Py_NewRef(call->out);
    operation->given_out = Py_NewRef(call->out);
    operation->counts = Py_NewRef(call->counts);
    operation->with_details = call->with_details == Py_True;
    if (!operation->with_details && call->with_details != Py_False)
        return describe_mpi4py(operation, call, shown);
    if (kind >= SEND)
        return kind != SUBGROUP && describe_message(operation, call, shown) &&
               (kind != PROBE || describe_probe(operation, call));
    if (kind == FILL_HALO)
        return describe_halo(operation, call, shown);
    if (kind == FSUM)
        return describe_fsum(operation, call, shown);
    if (kind == CONNECT || kind > BROADCAST_MANY ||
        !read_below(call->root, size_of(operation), &step->root))
        return false;
    step->movement = kind < GATHERV ? (enum movement)kind : MOVEMENTS[kind];
    if (is_reduction(step->movement)) {
        if (!read_op(operation, call->op))
            return false;
        work->op = operation->op == OP_AVG ? OP_MEAN : (enum op)operation->op;
        if (operation->op > OP_AVG || call->counts != Py_None)
            return describe_fold(operation, call, shown);
    }
    work->signature.call_key = call_key(operation->label_key, kind, (int)work->op, step->root);
    if (kind < GATHERV)
        return kind == BARRIER || describe_fixed(operation, call, shown) ||
               describe_launch(operation, shown);
    if (kind <= EXCHANGE &&
        (kind >= REDISTRIBUTE || !PyLong_CheckExact(call->axis) || count_in(call->axis)))
        return describe_blocks(operation, call, shown);
    if (kind == BROADCAST_OBJECT)
        return describe_broadcast_object(operation, call);
    return kind >= ALLREDUCE_MANY ? describe_many(operation, call)
                                  : describe_uneven(operation, call, shown);
}
