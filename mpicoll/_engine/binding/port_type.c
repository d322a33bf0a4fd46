/* Small records among some ranks, sent and read without ever waiting. What goes to or comes from a
 * dead rank is dropped, whatever MPI makes of it. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    struct address address;
    struct port port;
} Port;

/* For "O&". The caller frees the ranks, whatever the outcome. */
int read_address(PyObject *object, void *pointer)
{
    struct address *address = pointer;
    unsigned long long comm;
    PyObject *ranks;
    if (!PyArg_ParseTuple(object, "KO!ii", &comm, &PyTuple_Type, &ranks, &address->rank,
                          &address->first_tag))
        return 0;
    address->comm = (uintptr_t)comm;
    address->size = (int)PyTuple_GET_SIZE(ranks);
    if (address->rank < 0 || address->rank >= address->size)
        PyErr_SetString(PyExc_ValueError, "the rank is not among the address's");
    else if (!(address->ranks = calloc((size_t)address->size, sizeof(int))))
        PyErr_NoMemory();
    for (int rank = 0; rank < address->size && !PyErr_Occurred(); rank++)
        address->ranks[rank] = (int)PyLong_AsLong(PyTuple_GET_ITEM(ranks, rank));
    return !PyErr_Occurred();
}

PyObject *send_record(struct port *port, PyObject *args)
{
    int peer;
    const char *data;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "iy#", &peer, &data, &bytes))
        return NULL;
    struct letter *letter = letter_new(peer, (size_t)bytes);
    if (!letter)
        return PyErr_NoMemory();
    memcpy(letter->data, data, (size_t)bytes);
    lock();
    if (port->address->ranks && peer >= 0 && peer < port->address->size)
        port_send(port, letter);
    else
        free(letter);
    unlock();
    Py_RETURN_NONE;
}

/* Moves the letters, which the lock guards, to the end of a list. No signal can come between. */
PyObject *hand_over(struct node *letters, PyObject *inbox)
{
    for (;;) {
        /* first, as it may let in another thread that reads them */
        PyObject *pair = PyTuple_New(2);
        if (!pair)
            return NULL;
        lock();
        struct letter *letter =
            list_is_empty(letters) ? NULL : OWNER(letters->next, struct letter, node);
        if (letter)
            list_remove(&letter->node);
        unlock();
        if (letter) {
            PyTuple_SET_ITEM(pair, 0, PyLong_FromLong(letter->peer));
            PyTuple_SET_ITEM(pair, 1,
                             PyBytes_FromStringAndSize(letter->data, (Py_ssize_t)letter->bytes));
            if (!PyErr_Occurred())
                PyList_Append(inbox, pair);
        }
        Py_DECREF(pair);
        free(letter);
        if (!letter || PyErr_Occurred())
            return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
}

PyObject *unreached_by(struct port *port)
{
    size_t size = (size_t)port->address->size;
    bool *is_unreached = NULL;
    lock();
    bool is_flushed = port_is_flushed(port, -1);
    if (!is_flushed && (is_unreached = calloc(size, sizeof *is_unreached)))
        EACH(at, &port->sending)
            is_unreached[OWNER(at, struct letter, node)->peer] = true;
    unlock();
    PyObject *peers = is_flushed || is_unreached ? PySet_New(NULL) : PyErr_NoMemory();
    for (size_t peer = 0; peers && is_unreached && peer < size; peer++) {
        PyObject *number = is_unreached[peer] ? PyLong_FromSize_t(peer) : NULL;
        if (is_unreached[peer] && (!number || PySet_Add(peers, number) < 0))
            Py_CLEAR(peers);
        Py_XDECREF(number);
    }
    free(is_unreached);
    return peers;
}

static PyObject *create(PyTypeObject *type, PyObject *args, UNUSED PyObject *keywords)
{
    Port *self = (Port *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    port_open(&self->port, &self->address, 0);
    if (!PyArg_ParseTuple(args, "O&i", read_address, &self->address, &self->port.tag))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void dealloc(Port *self)
{
    lock();
    port_close(&self->port);
    unlock();
    free(self->address.ranks);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *send(Port *self, PyObject *args) { return send_record(&self->port, args); }

static PyObject *read_into(Port *self, PyObject *inbox)
{
    struct node letters;
    list_init(&letters);
    lock();
    port_take_all(&self->port, &letters);
    unlock();
    return hand_over(&letters, inbox);
}

static PyObject *unreached(Port *self, UNUSED PyObject *nothing)
{
    return unreached_by(&self->port);
}

PyTypeObject PortType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mpicoll._engine._native.Port",
    .tp_basicsize = sizeof(Port),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("send", send, METH_VARARGS),
        METHOD("read_into", read_into, METH_O),
        METHOD("unreached", unreached, METH_NOARGS),
        {0},
    },
};
