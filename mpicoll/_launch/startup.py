"""Starts MPI, within a deadline, in a process that may do so."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping

from mpicoll._launch import (
    intel_pmi,
    lineage,
    mismatches,
    output,
    resilience,
    start_deadline,
    variables,
)
from mpicoll.errors import LaunchError

_YES = (True, "yes")  # as mpi4py reads its options
_ERROR_HANDLERS = {"exception": "RETURN", "abort": "ARE_FATAL", "fatal": "ARE_FATAL"}

_start_is_put_off = False  # Importing mpi4py.MPI would have started MPI, but for us.


def start_mpi(timeout: float | None = None) -> bool:
    """Leaves a running MPI as it is. True if neither mpi4py nor the program would have started
    it, so that ending it falls to us."""
    if not lineage.has_claimed():
        if is_started_by_a_rank := lineage.is_started_by_a_rank():
            lineage.leave_the_job()
        mismatches.check_foreign_launcher(is_started_by_a_rank=is_started_by_a_rank)
        if variables.has_launcher(os.environ):
            output.send_whole_lines()
    with resilience.starting_mpi():
        _load_mpi()
        from mpi4py import MPI

        if MPI.Is_finalized():
            raise LaunchError("MPI is finalized, and cannot start again. Call MPI.Finalize() last.")
        if started_here := not MPI.Is_initialized():
            mismatches.check_before_start()
            _initialize(timeout)
        mismatches.check_world_size(MPI.COMM_WORLD.size)
    lineage.claim()
    if variables.has_launcher(os.environ):
        output.keep_flushing()
    return started_here and not _start_is_put_off


def is_under_launcher(environment: Mapping[str, str]) -> bool:
    return variables.has_launcher(environment) and not lineage.is_started_by_a_rank()


def _load_mpi() -> None:
    """Without starting it. mpi4py still ends MPI, as if it had."""
    global _start_is_put_off
    if "mpi4py.MPI" in sys.modules:
        return
    try:
        from mpi4py import rc

        asked = os.environ.pop("MPI4PY_RC_INITIALIZE", None)
        if asked is None and rc.initialize in _YES:
            _start_is_put_off = True
            if rc.finalize is None:
                rc.finalize = True
        rc.initialize = False
        try:
            from mpi4py import MPI  # noqa: F401
        finally:
            os.environ.update({} if asked is None else {"MPI4PY_RC_INITIALIZE": asked})
    except (ImportError, RuntimeError) as error:
        from mpicoll._launch.mpiexec import HOW_TO_GET_MPI

        raise LaunchError(
            f"mpi4py cannot load an MPI library ({str(error).splitlines()[0]}). {HOW_TO_GET_MPI}."
        ) from error


def _initialize(timeout: float | None) -> None:
    """As MPI.Init_thread, which would keep the GIL from the thread that watches the deadline."""
    from mpi4py import MPI, rc

    if "PMI_FD" in os.environ and variables.number(os.environ, "SLURM_STEP_NUM_NODES") > 1:
        from mpicoll._launch import srun

        os.environ.update(srun.settings_of_a_task(os.environ))
    if "MVAPICH" in MPI.Get_library_version():  # mpiexec.py is slow to import
        from mpicoll._launch import mpiexec

        os.environ.update(mpiexec.library_settings(mpiexec.mpi_library(), os.environ))
    name = rc.thread_level.upper() if rc.threads in _YES else "SINGLE"
    level = getattr(MPI, f"THREAD_{name}", MPI.THREAD_MULTIPLE)
    # The process's own symbols come first, so that profilers and Cray's wrappers are seen.
    symbols = ctypes.CDLL(None if hasattr(ctypes.CDLL(None), "MPI_Init_thread") else MPI.__file__)
    with start_deadline.enforced(timeout), intel_pmi.without_unserved_client():
        status = symbols.MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int()))
    if status != MPI.SUCCESS:
        raise LaunchError(f"MPI did not start (error {status}). Check it with `mpicoll doctor`.")
    if handler := _ERROR_HANDLERS.get(rc.errors):
        for comm in (MPI.COMM_SELF, MPI.COMM_WORLD):
            comm.Set_errhandler(getattr(MPI, f"ERRORS_{handler}"))


# Another rank can fail while this one is still on its way to `init`.
if variables.has_launcher(os.environ):
    output.send_whole_lines()
