/* A method that only hands its arguments on, run with no Python frame. frameless.py makes them. */
#include "binding.h"

enum { MOST_FIELDS = 12 };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *attributes;
    PyObject *function, *callee; /* as written; and the name of the method that it calls */
    PyObject *names;             /* of its parameters after `self` */
    PyObject *fields;            /* the callee's arguments: constants and defaults */
    unsigned char places[MOST_FIELDS]; /* by parameter, among the fields */
    Py_ssize_t positional;
    unsigned required; /* a bit for each parameter */
    PyObject *type;    /* that it was last called on, and where that has the callee in a slot */
    Py_ssize_t slot;
} Frameless;

/* Names in a call are interned, unless they come from a dict. Those take the frame. */
static Py_ssize_t parameter_named(const Frameless *self, PyObject *name)
{
    Py_ssize_t index = Py_SIZE(self->names) - 1;
    while (index >= 0 && PyTuple_GET_ITEM(self->names, index) != name)
        index--;
    return index;
}

RARE static bool look_up_slot(Frameless *self, PyObject *type)
{
    PyObject *found = PyObject_GetAttr(type, self->callee);
    if (!found)
        return false;
    bool is_slot = Py_IS_TYPE(found, &PyMemberDescr_Type);
    self->slot = is_slot ? ((PyMemberDescrObject *)found)->d_member->offset : 0;
    Py_XSETREF(self->type, Py_NewRef(type));
    Py_DECREF(found);
    return true;
}

static PyObject *hand_on(Frameless *self, PyObject *const *passed, Py_ssize_t fields)
{
    PyObject *type = (PyObject *)Py_TYPE(passed[0]);
    if (type != self->type && !look_up_slot(self, type))
        return NULL;
    PyObject *callee = self->slot ? *(PyObject **)(void *)((char *)passed[0] + self->slot) : NULL;
    if (!callee || !PyCFunction_CheckExact(callee) ||
        PyCFunction_GET_FLAGS(callee) != METH_FASTCALL)
        return PyObject_VectorcallMethod(self->callee, passed, (size_t)fields + 1, NULL);
    typedef PyObject *fast_function(PyObject *, PyObject *const *, Py_ssize_t);
    fast_function *function = (fast_function *)(void (*)(void))PyCFunction_GET_FUNCTION(callee);
    return function(PyCFunction_GET_SELF(callee), passed + 1, fields);
}

/* What it cannot bind goes to the function, which raises Python's own error. */
static PyObject *call(PyObject *object, PyObject *const *args, size_t flagged, PyObject *keywords)
{
    Frameless *self = (Frameless *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flagged) - 1, fields = Py_SIZE(self->fields);
    PyObject *passed[1 + MOST_FIELDS];
    if (count < 0 || count > self->positional)
        return PyObject_Vectorcall(self->function, args, flagged, keywords);
    unsigned given = (1u << count) - 1;
    passed[0] = args[0];
    for (Py_ssize_t index = 0; index < fields; index++)
        passed[1 + index] = PyTuple_GET_ITEM(self->fields, index);
    for (Py_ssize_t index = 0; index < count; index++)
        passed[1 + self->places[index]] = args[1 + index];
    for (Py_ssize_t index = 0; keywords && index < Py_SIZE(keywords); index++) {
        Py_ssize_t parameter = parameter_named(self, PyTuple_GET_ITEM(keywords, index));
        if (parameter < count)
            return PyObject_Vectorcall(self->function, args, flagged, keywords);
        given |= 1u << parameter;
        passed[1 + self->places[parameter]] = args[1 + count + index];
    }
    if (self->required & ~given)
        return PyObject_Vectorcall(self->function, args, flagged, keywords);
    return hand_on(self, passed, fields);
}

static PyObject *create(PyTypeObject *type, PyObject *args, UNUSED PyObject *keywords)
{
    PyObject *function, *callee, *names, *fields;
    const unsigned char *places;
    Py_ssize_t count, positional;
    unsigned required;
    if (!PyArg_ParseTuple(args, "OUO!O!y#nI", &function, &callee, &PyTuple_Type, &names,
                          &PyTuple_Type, &fields, &places, &count, &positional, &required))
        return NULL;
    bool fits = count == Py_SIZE(names) && positional <= count && count <= Py_SIZE(fields) &&
                Py_SIZE(fields) <= MOST_FIELDS;
    for (Py_ssize_t index = 0; fits && index < count; index++)
        fits = places[index] < Py_SIZE(fields);
    if (!fits)
        return PyErr_Format(PyExc_ValueError, "expected a field for each parameter");
    Frameless *self = (Frameless *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = call;
    self->function = Py_NewRef(function), self->callee = Py_NewRef(callee);
    self->names = Py_NewRef(names), self->fields = Py_NewRef(fields);
    self->positional = positional, self->required = required;
    memcpy(self->places, places, (size_t)count);
    return (PyObject *)self;
}

static void dealloc(Frameless *self)
{
    Py_XDECREF(self->attributes);
    Py_XDECREF(self->type);
    Py_DECREF(self->function);
    Py_DECREF(self->callee);
    Py_DECREF(self->names);
    Py_DECREF(self->fields);
    Py_TYPE(self)->tp_free(self);
}

/* A class gives the function itself, for those who inspect, pickle or patch it. */
static PyObject *bind(PyObject *self, PyObject *instance, UNUSED PyObject *type)
{
    return instance ? PyMethod_New(self, instance) : Py_NewRef(((Frameless *)self)->function);
}

PyTypeObject FramelessType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    /* torch.compile binds `self` only for the kinds of C method whose names it knows. */
    .tp_name = "mpicoll._engine._native.cython_function_or_method",
    .tp_basicsize = sizeof(Frameless),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = create,
    .tp_dealloc = (destructor)dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Frameless, vectorcall),
    .tp_dictoffset = offsetof(Frameless, attributes),
    .tp_descr_get = bind,
    .tp_getset = (PyGetSetDef[]){
        {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict}, {0},
    },
};
