/* What the parts of the Python binding share: module.c (the type), direct.c (the fast path) and
 * the rest. */
#ifndef MPICOLL_BINDING_H
#define MPICOLL_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL mpicoll_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "channel.h"
#include "journal.h"

#if NPY_ABI_VERSION < 0x02000000
#define PyDataType_ELSIZE(dtype) ((dtype)->elsize)
#endif

typedef struct {
    PyObject_HEAD
    struct channel channel;
    size_t mapped_bytes;
    int spins;            /* polls before a wait gives up the processor */
    char direct;          /* whether `call` may start a step: nothing is queued before it */
    char busy;            /* a step has begun and not ended */
    char is_over;         /* it has ended, but counts as busy until `advance` has said so */
    char polling;         /* some thread is in the segment without the GIL */
    unsigned long long label_key;
    unsigned long long issued; /* the group's collectives so far, on whichever path */
    PyObject *label;
    PyObject *op_codes;        /* dict: name to enum op */
    PyObject *waiting_threads; /* set of the threads that are inside a wait */
    PyObject *general, *resume, *interrupted;
    struct journal journal;
} Channel;

/* NumPy has no number for a tensor's bfloat16, and does not use this one. */
enum { TENSOR_BFLOAT16 = NPY_USERDEF - 1 };

/* A dtype that the fast path takes. */
struct known_dtype {
    uint64_t key;
    int element; /* -1 if it cannot be reduced */
    bool known;
};

/* NULL if the type number is beyond the table. */
struct known_dtype *known_dtype(int type_number);

uint64_t call_key(uint64_t label_key, int kind, int op, int root);
uint64_t data_key(uint64_t dtype_key, const npy_intp *shape, int ndim);
void write_note(struct step *step, int type_number, int origin, const npy_intp *shape, int ndim);

/* Polls without the GIL until the step ends, peers have been still for `patience_ns`, or it is
 * time to look at signals and the deadline. Returns MOVING if it stopped short but got further. */
enum status poll_released(Channel *self, int64_t patience_ns);

/* Python gets control this often in a long transfer, for signals and the deadline. */
enum { TURN_NS = 20 * 1000 * 1000 };

/* Fills in all but a step's buffers, from a signature as `begin` takes it. False on an error. */
bool read_signature(Channel *self, struct step *step, uint64_t label_key, PyObject *signature);

/* For the two fast paths. */
bool may_start(Channel *self);
enum status run_briefly(Channel *self);
void report_interruption(Channel *self);

PyObject *direct_call(Channel *self, PyObject *const *args, Py_ssize_t nargs);
PyObject *direct_call_many(Channel *self, PyObject *args);

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
