/* The start of a checked Recv. mpi4py posts the receive, and this polls it for a moment, as closely
 * as MPI's own wait would. Python waits for one that takes longer. */
#include "binding.h"

enum { POLLS = 300 };

/* What the function is bound to. */
enum { POST, GO_ON, PROC_NULL, STATUS_TYPE, HANDLE_AT, STATUS_AT, BOUND_FIELDS };
/* Its arguments. */
enum { BUFFER, SOURCE, TAG, STATUS, ARGUMENTS };

static void *field_of(PyObject *object, PyObject *offset)
{
    return (char *)object + count_in(offset);
}

/* A signal handler may raise before Python is ready for it. The receive must not outlive its
 * buffer, nor take the message of a later one. */
RARE static void withdraw(PyObject *request)
{
    PyObject *error = take_error();
    PyObject *cancelled =
        PyObject_IsTrue(request) > 0 ? PyObject_CallMethod(request, "Cancel", NULL) : NULL;
    Py_XDECREF(cancelled ? PyObject_CallMethod(request, "Wait", NULL) : NULL);
    Py_XDECREF(cancelled);
    PyErr_Clear();
    raise_error(error);
    Py_DECREF(error);
}

static PyObject *receive(PyObject *bound, PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs != ARGUMENTS)
        return PyErr_Format(PyExc_TypeError, "expected a buffer, source, tag and status");
    PyObject **with = PySequence_Fast_ITEMS(bound), *status = args[STATUS], *request = NULL;
    int is_over = 0, code = 0;
    if (args[SOURCE] != with[PROC_NULL] &&
        (status == Py_None || PyObject_TypeCheck(status, (PyTypeObject *)with[STATUS_TYPE]))) {
        if (!(request = PyObject_Vectorcall(with[POST], args, STATUS, NULL)))
            return NULL;
        alignas(8) char ignored[STATUS_BYTES];
        void *handle = field_of(request, with[HANDLE_AT]);
        void *room = status == Py_None ? ignored : field_of(status, with[STATUS_AT]);
        Py_BEGIN_ALLOW_THREADS
        for (int poll = 0; poll < POLLS && mpi.is_on && !is_over && !code; poll++)
            code = mpi.test(handle, &is_over, room);
        Py_END_ALLOW_THREADS
    }
    PyObject *result =
        is_over && !code
            ? Py_NewRef(Py_None)
            : PyObject_CallFunction(with[GO_ON], "OiOOOO", request ? request : Py_None, code,
                                    args[BUFFER], args[SOURCE], args[TAG], status);
    if (!result && request && !code)
        withdraw(request);
    Py_XDECREF(request);
    return result;
}

PyObject *mpi4py_receiver(UNUSED PyObject *module, PyObject *bound)
{
    static PyMethodDef definition = METHOD("receive", receive, METH_FASTCALL);
    PyObject *field[BOUND_FIELDS];
    if (!PyArg_ParseTuple(bound, "OOOO!O!O!", field + POST, field + GO_ON, field + PROC_NULL,
                          &PyType_Type, field + STATUS_TYPE, &PyLong_Type, field + HANDLE_AT,
                          &PyLong_Type, field + STATUS_AT))
        return NULL;
    return PyCFunction_New(&definition, bound);
}
