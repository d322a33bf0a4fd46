"""Checks the collectives of a program that is written for mpi4py. Importing this starts no MPI."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpicoll import _settings as settings

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["checked"]


def checked(comm: MPI.Intracomm | None = None, *, timeout: float | None = None) -> MPI.Intracomm:
    """The same communicator, with its blocking collectives checked across ranks.

    All of its ranks call this, and make those collectives through the result. Communicators that
    are made from the result are checked too. `mpicoll.from_mpi` gives a Group of the same ranks.

    Args:
        comm: Default: the world.
        timeout: Seconds that a collective or a blocking receive may take; `math.inf` for no limit.
            Default: MPICOLL_TIMEOUT, else 1800.
    """
    seconds = settings.timeout(settings.DEFAULT if timeout is None else timeout)
    from mpicoll.mpi4py._comms import wrap  # which imports mpi4py.MPI, and so starts MPI

    return wrap(comm, seconds, is_given=timeout is not None)
