/* Many arrays at once, for the fused calls. _native.pyi documents each function. */
#ifndef MPICOLL_BATCH_H
#define MPICOLL_BATCH_H

#include "binding.h"

PyObject *batch_survey(PyObject *module, PyObject *args);
PyObject *batch_is_safe(PyObject *module, PyObject *args);
PyObject *batch_pack(PyObject *module, PyObject *args);
PyObject *batch_unpack(PyObject *module, PyObject *args);

#endif
