/* Many arrays at once, for the fused calls. _native.pyi documents each function. */
#ifndef MPICOLL_BATCH_H
#define MPICOLL_BATCH_H

#include "binding.h"

/* A table, which Python holds as bytes, has one for each array. */
struct row {
    char *source, *target;
    size_t bytes;
};

/* NULL, with an error set, unless the index is one of the table's. */
const struct row *row_at(PyObject *table, PyObject *index);

/* Copies these rows' sources into the bucket, or the bucket into their targets. Returns how many
 * bytes that was; COUNT copies nothing. -1, with an error set, if they do not fit. */
enum direction { COUNT, PACK, UNPACK };
Py_ssize_t copy_rows(PyObject *table, PyObject *indices, PyArrayObject *bucket, enum direction way);

PyObject *batch_survey(PyObject *module, PyObject *args);
PyObject *batch_is_safe(PyObject *module, PyObject *args);
PyObject *batch_pack(PyObject *module, PyObject *args);
PyObject *batch_unpack(PyObject *module, PyObject *args);

#endif
