"""Keeps a forked child from ending its parent's MPI, whoever started that."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
from itertools import count

from mpicoll._launch import processes

_MOST_EXIT_FUNCTIONS = 32  # of Py_AtExit


def is_fork() -> bool:
    return processes.has_forked_without_exec()


def _disarm_finalize() -> None:
    if (mpi := sys.modules.get("mpi4py.MPI")) is not None:
        atexit.unregister(mpi.Finalize)
        vars(mpi)["Finalize"] = lambda: None


def _withdraw_mpi4pys_exit_function() -> None:
    """mpi4py ends MPI from a function that it gave to Py_AtExit, in any process that exits.

    Nothing takes such a function back, and `os._exit` would lose the child's status, which no
    exit handler is told. So we add a harmless one, by which we find the interpreter's table, and
    put it in the place of mpi4py's too.
    """
    if "mpi4py.MPI" not in sys.modules or not is_fork():
        return
    harmless = ctypes.cast(ctypes.CDLL(None).getppid, ctypes.c_void_p)
    if ctypes.pythonapi.Py_AtExit(harmless) != 0:
        return
    runtime = ctypes.pointer(ctypes.c_size_t.in_dll(ctypes.pythonapi, "_PyRuntime"))
    ours = next(index for index in count() if runtime[index] == harmless.value)
    code = processes.code_of_mpi4py("self")
    for index in range(max(ours - _MOST_EXIT_FUNCTIONS, 0), ours):
        if any(runtime[index] in addresses for addresses in code):
            runtime[index] = harmless.value


os.register_at_fork(after_in_child=_disarm_finalize)
atexit.register(_withdraw_mpi4pys_exit_function)
