"""The groups on which checked communicators meet.

Each takes two of MPI's communicators, of which MPICH has about 2,000, and 1 MiB of shared memory.
So only so many are kept. One whose communicator is gone waits for the next of the same ranks.
"""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from mpicoll import _settings as settings
from mpicoll._engine import _native, link
from mpicoll._gpu.device import DeviceChoice
from mpicoll._groups import bootstrap, departures
from mpicoll._groups.mpi_group import MpiGroup
from mpicoll._launch import mismatches
from mpicoll.errors import LaunchError, warn_once
from mpicoll.mpi4py._waits import Informer

MOST_GROUPS = 16


class Lease(NamedTuple):
    group: MpiGroup
    serial: int  # the same on all ranks
    purpose: tuple[object, ...]  # what a communicator has to be like, to take the group over


_leased: set[int] = set()
_idle: dict[int, Lease] = {}
_closed: list[MpiGroup] = []  # whose communicators are freed once their other ranks close them too


def lease_first(comm: MPI.Intracomm, name: str, timeout: float | None) -> tuple[Lease | None, int]:
    """For a communicator whose ranks may yet be late, or never come."""
    _native.check_entry(None)
    link.bind()
    try:
        mismatches.check_world_size(MPI.COMM_WORLD.size)
    except LaunchError as error:  # a program may be meant to run as separate copies
        warn_once(f"mpicoll: {error}")
    departures.take_charge(None, finalize=False)
    group = _build(comm, name, timeout)
    serial, is_full, _ = _agree(comm, 0)
    if is_full and comm != MPI.COMM_WORLD:
        group.close()
        return None, serial
    _leased.add(serial)
    return Lease(group, serial, ()), serial


def lease(comm: MPI.Intracomm, name: str, timeout: float | None) -> tuple[Lease | None, int]:
    """For one that its ranks have just made. With the lease, a number that only it has."""
    purpose = name, comm.rank, bootstrap.ranks_in(MPI.COMM_WORLD, comm)
    offered = _take_idle(purpose)
    serial, is_full, is_common = _agree(comm, offered.serial if offered else 0)
    if offered and is_common:
        offered.group.timeout = timeout
        _leased.add(offered.serial)
        return offered, serial
    if offered:
        _idle[offered.serial] = offered
    if is_full:
        return None, serial
    _leased.add(serial)
    for oldest in list(_idle)[: max(len(_leased) + len(_idle) - MOST_GROUPS, 0)]:
        if unused := _idle.pop(oldest, None):
            unused.group.close()
            _closed.append(unused.group)
    bare = MPI.Intracomm(comm.Split())  # a copy would run the callbacks of the program's attributes
    try:
        return Lease(_build(bare, name, timeout), serial, purpose), serial
    finally:
        bare.Free()


def give_back(ended: Lease) -> None:
    """The collector may call this at any point, so it makes no call of MPI's."""
    _leased.discard(ended.serial)
    if ended.purpose:
        _idle[ended.serial] = ended


def _take_idle(purpose: tuple[object, ...]) -> Lease | None:
    for idle in reversed(list(_idle.values())):
        is_fit = idle.purpose == purpose and not idle.group._has_ended()
        if is_fit and _idle.pop(idle.serial, None) is not None:  # else another thread was first
            return idle
    return None


def _is_full() -> bool:
    for group in _closed[MOST_GROUPS - 1 : MOST_GROUPS]:
        group.close()  # again, which frees all that can be freed
    _closed[:] = [group for group in _closed if not group._member._is_retired]
    return max(len(_leased), len(_closed)) >= MOST_GROUPS


def _agree(comm: MPI.Intracomm, offer: int) -> tuple[int, bool, bool]:
    """A new serial; whether some rank has too many groups; and whether all offer the same."""
    fresh = int.from_bytes(os.urandom(7), "little") + 1
    votes = np.array([fresh, _is_full(), offer, -offer], np.int64)
    comm.Allreduce(MPI.IN_PLACE, votes, MPI.MAX)
    serial, is_full, highest, lowest = votes.tolist()
    return serial, bool(is_full), highest == -lowest


def _build(comm: MPI.Intracomm, name: str, timeout: float | None) -> MpiGroup:
    transport = settings.transport(settings.DEFAULT)
    footing = bootstrap.build(comm, name, transport, timeout, lends=False)
    group = MpiGroup(footing, name, timeout, DeviceChoice(None, footing.roster.local_rank))
    group._state.control.informant = Informer(name, group._history)
    return group
