"""Refuses a start whose launcher and library do not belong together, with the command to use.

`mpiexec` and `srun` are slow to import, so only a start that may be wrong loads them.
"""

from __future__ import annotations

import os
import select

from mpicoll._launch import intel_pmi, lineage, processes, torch_variables, variables
from mpicoll.errors import LaunchError


def check_foreign_launcher(*, is_started_by_a_rank: bool) -> None:
    """torchrun and its like set RANK and WORLD_SIZE. So may a job of MPI's, for its own use."""
    env = os.environ
    size, is_torchrun = variables.number(env, "WORLD_SIZE"), variables.TORCHRUN in env
    if is_torchrun:
        is_foreign = size != variables.place(env).size
    else:
        is_foreign = "RANK" in env and not (is_started_by_a_rank or variables.has_launcher(env))
        is_foreign &= "WORLD_SIZE" not in torch_variables.given(env)
    if is_foreign and size > 1:
        launcher = "torchrun" if is_torchrun else "a launcher that is not MPI's"
        raise LaunchError(
            f"{launcher} started {size} processes (WORLD_SIZE), which MPI cannot join, so each "
            f"would compute alone. Start the job with mpicoll run -n {size} SCRIPT. For a world of "
            "one rank, unset WORLD_SIZE."
        )


def check_before_start() -> None:
    """For the starts that would abort inside MPI_Init. A lone process goes without its launcher."""
    if (problem := _closed_connection() or _unspoken_pmix() or _unserved_client()) is None:
        return
    if variables.place(os.environ).size > 1:
        raise LaunchError(problem)
    lineage.leave_the_job()


def check_world_size(size: int) -> None:
    if size == 1 and variables.place(os.environ).size > 1:
        from mpicoll._launch.mpiexec import mpi_library

        raise LaunchError(
            f"{_launched()}, but {mpi_library().vendor} sees a world of one rank, so each would "
            f"compute alone. {_fix()}."
        )


def _closed_connection() -> str | None:
    if not (descriptor := os.environ.get("PMI_FD", "")).isdecimal():
        return None
    if not processes.socket_behind("self", descriptor):
        return (
            f"{_launched()}, but the program that started this one closed the connection to it "
            "(PMI_FD). A wrapper has to keep descriptors open (close_fds=False). A rank has to "
            "call mpicoll.init() before it starts a separate program."
        )
    poller = select.poll()
    poller.register(int(descriptor), select.POLLRDHUP)
    if not poller.poll(0):
        return None
    return (
        f"{_launched()}, and an earlier program has used up their connection to it. Give each "
        "program an srun or mpicoll run of its own."
    )


def _unspoken_pmix() -> str | None:
    """An MPICH that was built without PMIx, under a launcher that offers nothing else."""
    from mpi4py import MPI

    offers_only_pmix = "PMIX_RANK" in os.environ and not {"PMI_FD", "PMI_PORT"} & set(os.environ)
    if not offers_only_pmix or MPI.get_vendor()[0] == "Open MPI":
        return None
    from mpicoll._launch import mpiexec

    library = mpiexec.mpi_library()
    if library.vendor != mpiexec.MPICH or library.has_pmix:
        return None
    return f"{_launched()} with PMIx, which this build of {library} does not speak. {_fix()}."


def _unserved_client() -> str | None:
    if variables.place(os.environ).size == 1:
        return None
    if (client := intel_pmi.unserved_client(os.environ)) is None:
        return None
    from mpicoll._launch import mpiexec

    if mpiexec.mpi_library().vendor != mpiexec.INTEL_MPI:
        return None
    return f"{_launched()} without {client}, which Intel MPI is set to use. {_fix()}."


def _size_variable() -> str:
    return next((name for name in variables.SIZE if name in os.environ), "")


def _launched() -> str:
    return f"the launcher started {variables.place(os.environ).size} processes ({_size_variable()})"


def _fix() -> str:
    from mpicoll._launch import mpiexec, srun

    library = mpiexec.mpi_library()
    if _size_variable() == "SLURM_STEP_NUM_TASKS" or "SLURM_MPI_TYPE" in os.environ:
        plugins = " or ".join(f"--mpi={name}" for name in srun.fitting_plugins(library, os.environ))
        fix = (
            f"Start the job with srun {plugins} (srun --mpi=list shows what the site has), or with "
            "mpicoll run, which picks the plugin"
        )
        if library.vendor == mpiexec.INTEL_MPI:
            fix += ". I_MPI_PMI_LIBRARY has to name that plugin's library: libpmi2.so or libpmix.so"
        return fix
    return (
        f"The launcher belongs to another MPI. Start the job with mpicoll run -n "
        f"{variables.place(os.environ).size} SCRIPT, which picks {library.vendor}'s own mpiexec"
    )
