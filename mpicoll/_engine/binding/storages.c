/* Keeps a CPU tensor's memory for as long as a call uses it.
 *
 * No reference stops `storage.resize_`, by which FSDP frees parameters, and torch cannot pin a
 * storage for a while. So that method is wrapped, to hand the old memory to whoever claims it. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    struct node node; /* in `claims`, until it has `memory` */
    PyObject *storage, *memory;
} Claim;

static struct node claims = {&claims, &claims};
static PyObject *torchs_resize;

static void dealloc(Claim *self)
{
    list_remove(&self->node);
    Py_DECREF(self->storage);
    Py_XDECREF(self->memory);
    PyObject_Free(self);
}

static PyTypeObject ClaimType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mpicoll._engine._native.Claim",
    .tp_basicsize = sizeof(Claim),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = (destructor)dealloc,
};

static bool is_claimed(const PyObject *storage)
{
    EACH(at, &claims)
        if (OWNER(at, Claim, node)->storage == storage)
            return true;
    return false;
}

/* In C, so that torch.compile finds no frame to trace. */
static PyObject *resize(PyObject *storage, PyObject *size)
{
    if (is_claimed(storage)) {
        PyObject *memory = PyObject_CallOneArg(hooks.take_memory, storage);
        if (!memory)
            return NULL;
        EACH(at, &claims) {
            Claim *claim = OWNER(at, Claim, node);
            if (claim->storage == storage && memory != Py_None) {
                claim->memory = Py_NewRef(memory);
                list_remove(at);
            }
        }
        Py_DECREF(memory);
    }
    return PyObject_CallFunctionObjArgs(torchs_resize, storage, size, NULL);
}

RARE static bool wrap_resize(PyTypeObject *type)
{
    static PyMethodDef method = METHOD("resize_", resize, METH_O);
    PyObject *original = PyObject_GetAttrString((PyObject *)type, method.ml_name);
    PyObject *wrapper =
        original && PyType_Ready(&ClaimType) == 0 ? PyDescr_NewMethod(type, &method) : NULL;
    if (wrapper && !torchs_resize &&
        PyObject_SetAttrString((PyObject *)type, method.ml_name, wrapper) == 0)
        torchs_resize = Py_NewRef(original);
    Py_XDECREF(wrapper);
    Py_XDECREF(original);
    return !PyErr_Occurred();
}

PyObject *claim_storage(UNUSED PyObject *module, PyObject *storage)
{
    Claim *self =
        torchs_resize || wrap_resize(Py_TYPE(storage)) ? PyObject_New(Claim, &ClaimType) : NULL;
    if (self) {
        self->storage = Py_NewRef(storage);
        self->memory = NULL;
        list_append(&claims, &self->node);
    }
    return (PyObject *)self;
}
