#include "binding.h"

#include <sys/mman.h>

#include "../core/shm.h"

/* Polls before a wait gives up the processor. One over MPI takes far longer. */
enum { SHARED_SPINS = 600, NETWORK_SPINS = 100 };

static PyObject *create(PyTypeObject *type, PyObject *args, UNUSED PyObject *keywords)
{
    Engine *self = (Engine *)type->tp_alloc(type, 0);
    PyObject *control;
    int control_tag;
    if (!self)
        return NULL;
    struct engine *core = &self->core;
    self->spins = NETWORK_SPINS;
    if ((self->label = PyUnicode_FromString("")) &&
        PyArg_ParseTuple(args, "O&Oi", read_address, &core->address, &control, &control_tag) &&
        (control == Py_None || read_address(control, &core->control_address))) {
        lock();
        bool is_open = engine_open(core, &hub, control_tag);
        unlock();
        if (is_open)
            return (PyObject *)self;
        PyErr_NoMemory();
    }
    Py_DECREF(self);
    return NULL;
}

static void detach(Engine *self)
{
    if (self->core.local) {
        engine_unshare(&self->core);
        munmap(self->segment.data, self->segment.bytes);
    }
}

static void halt_locked(Engine *self, bool is_broken)
{
    if (is_broken && self->core.local)
        shm_break(self->core.local);
    engine_stop(&self->core);
    detach(self);
    self->is_halted = true;
}

void engine_halt(Engine *self, bool is_broken)
{
    lock();
    halt_locked(self, is_broken);
    hub.has_news = self->core.has_news = true;
    unlock();
}

static PyObject *halt(Engine *self, UNUSED PyObject *nothing)
{
    if (!self->is_forked)
        engine_halt(self, true);
    Py_RETURN_NONE;
}

static PyObject *halt_if_idle(Engine *self, UNUSED PyObject *nothing)
{
    lock();
    bool is_idle = !self->core.in_busy.next && !self->is_halted;
    if (is_idle) {
        halt_locked(self, false);
        hub.has_news = self->core.has_news = true;
    }
    unlock();
    return PyBool_FromLong(is_idle);
}

RARE void engine_summon(Engine *self)
{
    if (!self->is_halted) {
        lock();
        hub.has_news = self->core.has_news = true;
        unlock();
    }
}

/* A weak reference's callback, which can come at any point, and so leaves the rest to Python. */
static PyObject *drop(Engine *self, UNUSED PyObject *reference)
{
    self->is_dropped = true;
    engine_summon(self);
    Py_RETURN_NONE;
}

static PyObject *close_engine(Engine *self, UNUSED PyObject *nothing)
{
    struct engine *core = &self->core;
    if (self->is_forked || !core->hub)
        Py_RETURN_NONE;
    lock();
    halt_locked(self, false);
    EACH(at, &core->others) {
        struct work *work = OWNER(at, struct work, node);
        if (work->is_inner) { /* of a set-up that was given up */
            operation_of(work)->is_abandoned = true;
            work_end(core, work);
        }
    }
    engine_close(core);
    unlock();
    Py_RETURN_NONE;
}

static int traverse(Engine *self, visitproc visit, void *arg)
{
    Py_VISIT(self->adapter);
    Py_VISIT(self->supervisor);
    Py_VISIT(self->interruption);
    return 0;
}

/* Python's own objects in a cycle can be cleared, so this needs no tp_clear. */
static void dealloc(Engine *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF(close_engine(self, NULL));
    free(self->core.address.ranks);
    journal_clear(self);
    Py_XDECREF(self->label);
    Py_XDECREF(self->adapter);
    Py_XDECREF(self->supervisor);
    Py_XDECREF(self->tracer);
    Py_XDECREF(self->connection);
    Py_XDECREF(self->interruption);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *attach(Engine *self, PyObject *args)
{
    int descriptor, rank, size;
    if (!PyArg_ParseTuple(args, "iii", &descriptor, &rank, &size))
        return NULL;
    if (size > MOST_LOCAL_RANKS || rank < 0 || rank >= size)
        return PyErr_Format(PyExc_ValueError, "a segment takes at most %d ranks", MOST_LOCAL_RANKS);
    size_t bytes = shm_offset(size, size);
    void *memory = map_file(descriptor, bytes);
    if (!memory)
        return NULL;
    struct link *local = shm_link(memory, rank, size, self->core.address.rank);
    if (!local) {
        munmap(memory, bytes);
        return PyErr_NoMemory();
    }
    lock();
    detach(self);
    self->core.local = local;
    self->segment = (struct piece){memory, bytes};
    unlock();
    Py_RETURN_NONE;
}

static PyObject *tries_reading(Engine *self, UNUSED PyObject *nothing)
{
    return PyBool_FromLong(self->core.local && shm_tries_reading(self->core.local));
}

/* Whether the nodes are numbered by their lowest ranks, and this one's has the segment's ranks. */
static bool fits_segment(const struct engine *core, const int *node_of)
{
    int nodes = 0, own = node_of[core->address.rank], before = 0, size = 0;
    for (int rank = 0; rank < core->address.size; rank++) {
        if (node_of[rank] < 0 || node_of[rank] > nodes)
            return false;
        nodes += node_of[rank] == nodes;
        before += node_of[rank] == own && rank < core->address.rank;
        size += node_of[rank] == own;
    }
    return core->local && core->local->rank == before && core->local->size == size;
}

static PyObject *share_memory(Engine *self, PyObject *args)
{
    struct engine *core = &self->core;
    Py_buffer nodes;
    int can_read;
    if (!PyArg_ParseTuple(args, "y*p", &nodes, &can_read))
        return NULL;
    bool fits = (size_t)nodes.len == (size_t)core->address.size * sizeof(int) &&
                core->link == core->network && fits_segment(core, nodes.buf);
    lock();
    bool is_shared = fits && engine_share_memory(core, nodes.buf);
    if (is_shared)
        core->local->can_read = can_read && core->local->size > 1;
    unlock();
    PyBuffer_Release(&nodes);
    if (!is_shared)
        return fits ? PyErr_NoMemory()
                    : PyErr_Format(PyExc_ValueError, "expected each rank's node");
    /* A leader polls MPI, and the others wait for it. */
    self->spins = core->link->is_flat || core->local->rank ? SHARED_SPINS : NETWORK_SPINS;
    Py_RETURN_NONE;
}

static PyObject *unshare_memory(Engine *self, UNUSED PyObject *nothing)
{
    lock();
    detach(self);
    unlock();
    Py_RETURN_NONE;
}

static PyObject *pending(Engine *self, UNUSED PyObject *nothing)
{
    struct node *lists[] = {&self->core.collectives, &self->core.others};
    size_t count = 0;
    lock();
    for (int index = 0; index < 2; index++)
        EACH(at, lists[index])
            count++;
    PyObject **found = malloc((count + 1) * sizeof *found);
    count = 0;
    for (int index = 0; found && index < 2; index++)
        EACH(at, lists[index])
            if (OWNER(at, struct work, node)->state != ENDED)
                found[count++] = Py_NewRef(operation_of(OWNER(at, struct work, node)));
    unlock();
    PyObject *list = found ? PyList_New((Py_ssize_t)count) : PyErr_NoMemory();
    for (size_t index = 0; index < count; index++) {
        if (list)
            PyList_SET_ITEM(list, (Py_ssize_t)index, found[index]);
        else
            Py_DECREF(found[index]);
    }
    free(found);
    return list;
}

static PyObject *ledger(Engine *self, UNUSED PyObject *nothing)
{
    const struct matcher *matcher = &self->core.matcher;
    size_t count = 0;
    lock();
    struct mailbox *copies = malloc((matcher->count + 1) * sizeof *copies);
    for (size_t index = 0; copies && index < matcher->bucket_count; index++)
        for (struct mailbox *mailbox = matcher->buckets[index]; mailbox; mailbox = mailbox->next)
            if (mailbox->sent || mailbox->received)
                copies[count++] = *mailbox;
    unlock();
    PyObject *list = copies ? PyList_New((Py_ssize_t)count) : PyErr_NoMemory();
    for (size_t index = 0; list && index < count; index++) {
        const struct mailbox *copy = &copies[index];
        PyObject *row = Py_BuildValue("iiKK", copy->peer, copy->tag, copy->sent, copy->received);
        if (row)
            PyList_SET_ITEM(list, (Py_ssize_t)index, row);
        else
            Py_CLEAR(list);
    }
    free(copies);
    return list;
}

static PyObject *unreceived(Engine *self, UNUSED PyObject *nothing)
{
    const struct matcher *matcher = &self->core.matcher;
    size_t count = 0;
    lock();
    uint64_t(*rows)[3] = calloc(matcher->count + 1, sizeof *rows);
    for (size_t index = 0; rows && index < matcher->bucket_count; index++) {
        for (struct mailbox *mailbox = matcher->buckets[index]; mailbox; mailbox = mailbox->next) {
            if (!mailbox->wider[OF_TAG] || list_is_empty(&mailbox->messages))
                continue;
            rows[count][0] = (uint64_t)mailbox->peer, rows[count][1] = (uint64_t)mailbox->tag;
            EACH(at, &mailbox->messages)
                rows[count][2]++;
            count++;
        }
    }
    unlock();
    PyObject *list = rows ? PyList_New(0) : PyErr_NoMemory();
    for (size_t index = 0; list && index < count; index++) {
        PyObject *row = Py_BuildValue("KKK", rows[index][0], rows[index][1], rows[index][2]);
        if (!row || PyList_Append(list, row) < 0)
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    free(rows);
    return list;
}

static PyObject *counts(Engine *self, PyObject *args)
{
    int peer, tag;
    if (!PyArg_ParseTuple(args, "ii", &peer, &tag))
        return NULL;
    lock();
    const struct mailbox *mailbox = matcher_find(&self->core.matcher, peer, tag);
    uint64_t sent = mailbox ? mailbox->sent : 0, received = mailbox ? mailbox->received : 0;
    unlock();
    return Py_BuildValue("KK", sent, received);
}

static bool read_peer(Engine *self, PyObject *number, int *peer)
{
    long value = PyLong_AsLong(number);
    *peer = (int)value;
    if (value < 0 || value >= self->core.address.size)
        PyErr_SetString(PyExc_ValueError, "expected a rank of the group");
    return !PyErr_Occurred();
}

static PyObject *packets(Engine *self, PyObject *number)
{
    int peer;
    uint64_t sent, received;
    if (number != Py_None && !read_peer(self, number, &peer))
        return NULL;
    lock();
    if (number == Py_None)
        sent = self->core.packets_sent, received = self->core.packets_received;
    else
        packet_counts(&self->core, peer, &sent, &received);
    unlock();
    return Py_BuildValue("KK", sent, received);
}

static PyObject *is_behind(Engine *self, PyObject *number)
{
    int peer;
    if (!read_peer(self, number, &peer))
        return NULL;
    lock();
    /* In a cluster, a rank of this node may only be waiting for another node. */
    bool answer = self->core.local && self->core.link->is_flat &&
                  shm_is_behind(self->core.local, peer);
    unlock();
    return PyBool_FromLong(answer);
}

static PyObject *inside(Engine *self, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs < 1 || !may_enter(self))
        return nargs < 1 ? PyErr_Format(PyExc_TypeError, "expected a function") : NULL;
    is_inside = true;
    waiters++;
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)nargs - 1, NULL);
    if (result && (serve(false) < 0 || run_callbacks(false) < 0))
        Py_CLEAR(result);
    waiters--;
    is_inside = false;
    if (!result)
        interrupt(self);
    leave_engine();
    return result;
}

static PyObject *send(Engine *self, PyObject *args)
{
    return send_record(&self->core.control, args);
}

static PyObject *read_into(Engine *self, PyObject *inbox)
{
    lock();
    if (self->core.in_open.next)
        engine_take_in(&self->core, true);
    unlock();
    return hand_over(&self->core.records, inbox);
}

static PyObject *unreached(Engine *self, UNUSED PyObject *nothing)
{
    return unreached_by(&self->core.control);
}

static PyObject *become_wary(Engine *self, UNUSED PyObject *nothing)
{
    lock();
    self->core.is_wary = true;
    unlock();
    Py_RETURN_NONE;
}

static PyObject *trace_to(Engine *self, PyObject *tracer)
{
    Py_XSETREF(self->tracer, Py_NewRef(tracer));
    lock();
    self->core.is_timed = true;
    unlock();
    Py_RETURN_NONE;
}

static PyObject *get_completed(Engine *self, UNUSED void *closure)
{
    lock();
    uint64_t completed = self->core.completed;
    unlock();
    return PyLong_FromUnsignedLongLong(completed);
}

static PyObject *get_failure(Engine *self, UNUSED void *closure)
{
    lock();
    int failure = self->core.failure;
    unlock();
    return PyLong_FromLong(failure);
}

static PyObject *get_label(Engine *self, UNUSED void *closure) { return Py_NewRef(self->label); }

static int set_label(Engine *self, PyObject *label, UNUSED void *closure)
{
    PyObject *text = label ? PyUnicode_FromObject(label) : NULL;
    uint64_t key = 0;
    if (!text)
        return -1;
    if (PyUnicode_GET_LENGTH(text))
        digest_key(text, &key);
    self->label_key = key;
    Py_SETREF(self->label, text);
    return 0;
}

#define MEMBER(name, type, field, flags) {name, type, offsetof(Engine, field), flags, NULL}

PyTypeObject EngineType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mpicoll._engine._native.Engine",
    .tp_basicsize = sizeof(Engine),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = create,
    .tp_traverse = (traverseproc)traverse,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("run", engine_run, METH_FASTCALL),
        METHOD("start", engine_start, METH_FASTCALL),
        METHOD("step", engine_step, METH_FASTCALL),
        METHOD("meet", engine_meet, METH_VARARGS),
        METHOD("trade", engine_trade, METH_VARARGS),
        METHOD("inside", inside, METH_FASTCALL),
        METHOD("attach", attach, METH_VARARGS),
        METHOD("tries_reading", tries_reading, METH_NOARGS),
        METHOD("share_memory", share_memory, METH_VARARGS),
        METHOD("unshare_memory", unshare_memory, METH_NOARGS),
        METHOD("halt", halt, METH_NOARGS),
        METHOD("halt_if_idle", halt_if_idle, METH_NOARGS),
        METHOD("drop", drop, METH_O),
        METHOD("close", close_engine, METH_NOARGS),
        METHOD("pending", pending, METH_NOARGS),
        METHOD("ledger", ledger, METH_NOARGS),
        METHOD("unreceived", unreceived, METH_NOARGS),
        METHOD("counts", counts, METH_VARARGS),
        METHOD("packets", packets, METH_O),
        METHOD("is_behind", is_behind, METH_O),
        METHOD("dissenters", engine_dissenters, METH_NOARGS),
        METHOD("stray_face", engine_stray_face, METH_NOARGS),
        METHOD("become_wary", become_wary, METH_NOARGS),
        METHOD("trace_to", trace_to, METH_O),
        METHOD("journal", journal_read, METH_NOARGS),
        METHOD("send", send, METH_VARARGS),
        METHOD("read_into", read_into, METH_O),
        METHOD("unreached", unreached, METH_NOARGS),
        {0},
    },
    .tp_getset = (PyGetSetDef[]){
        {"completed", (getter)get_completed}, {"failure", (getter)get_failure},
        {"label", (getter)get_label, (setter)set_label}, {0},
    },
    .tp_members = (PyMemberDef[]){
        MEMBER("rank", T_INT, core.address.rank, READONLY),
        MEMBER("size", T_INT, core.address.size, READONLY),
        MEMBER("issued", T_ULONGLONG, core.issued, READONLY),
        MEMBER("is_halted", T_BOOL, is_halted, READONLY),
        MEMBER("is_forked", T_BOOL, is_forked, READONLY),
        MEMBER("is_dropped", T_BOOL, is_dropped, READONLY),
        MEMBER("spins", T_INT, spins, 0),
        MEMBER("timeout", T_DOUBLE, timeout, 0),
        MEMBER("adapter", T_OBJECT, adapter, 0),
        MEMBER("connection", T_OBJECT, connection, 0),
        MEMBER("supervisor", T_OBJECT, supervisor, 0),
        MEMBER("interruption", T_OBJECT, interruption, 0),
        {0},
    },
};
