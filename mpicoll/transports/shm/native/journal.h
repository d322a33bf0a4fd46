/* The flight recorder's share of the fast path: its last calls, which history.py describes. */
#ifndef MPICOLL_JOURNAL_H
#define MPICOLL_JOURNAL_H

#include <Python.h>
#include <stdint.h>
#include <time.h>

enum {
    JOURNAL_LENGTH = 64, /* LENGTH in history.py */
    JOURNAL_DIMS = 9,
};

struct entry {
    unsigned long long number;
    int kind, op, root;
    int type_number; /* -1 if the call had no array */
    int ndim;        /* beyond JOURNAL_DIMS, the shape is not kept */
    struct timespec started;
    PyObject *label;
    Py_ssize_t shape[JOURNAL_DIMS];
};

/* A ring. `next` is the draft, which joins the others once its call has succeeded. */
struct journal {
    struct entry entries[JOURNAL_LENGTH + 1];
    int next;
};

static inline struct entry *journal_draft(struct journal *journal)
{
    return &journal->entries[journal->next];
}

static inline void journal_keep(struct journal *journal)
{
    journal->next = journal->next == JOURNAL_LENGTH ? 0 : journal->next + 1;
}

/* `stacked`, unless 0, is a first dimension that comes before `shape`. */
static inline void entry_describe(struct entry *entry, int type_number, int stacked,
                                  const Py_ssize_t *shape, int ndim)
{
    int first = stacked != 0;
    entry->type_number = type_number;
    entry->ndim = first + ndim;
    entry->shape[0] = stacked;
    for (int axis = 0; axis < ndim && first + axis < JOURNAL_DIMS; axis++)
        entry->shape[first + axis] = shape[axis];
}

static inline void entry_stamp(struct entry *entry, unsigned long long number, PyObject *label)
{
    entry->number = number;
    if (entry->label != label)
        Py_XSETREF(entry->label, Py_XNewRef(label));
#ifdef CLOCK_REALTIME_COARSE /* the precise clock would add a tenth to a small call */
    clock_gettime(CLOCK_REALTIME_COARSE, &entry->started);
#else
    timespec_get(&entry->started, TIME_UTC);
#endif
}

/* A list of tuples, as _native.pyi has them. */
PyObject *journal_read(const struct journal *journal);
void journal_clear(struct journal *journal);

#endif
