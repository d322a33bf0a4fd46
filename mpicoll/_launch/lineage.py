"""Tells a rank from the processes that a rank starts, which inherit its launcher's variables.

A launcher has one place for each rank. It goes to the first process that starts MPI, so a wrapper
script can hand it on, and whatever that process starts afterwards is no rank.
"""

from __future__ import annotations

import os
import sys

from mpicoll._launch import forks, processes, variables
from mpicoll.errors import LaunchError

_TRACE = "MPICOLL_TRACE"

_has_claimed = _has_left = False


def is_child() -> bool:
    """Whether this is a fork, or a process of `multiprocessing`'s, which never starts MPI."""
    module = sys.modules.get("multiprocessing.process")
    # A spawned worker imports the script before it knows its parent, as does a fork server.
    is_spawned = any(word.startswith("from multiprocessing.") for word in sys.orig_argv[1:])
    return forks.is_fork() or (module is not None and bool(is_spawned or module.parent_process()))


def is_started_by_a_rank() -> bool:
    if _has_claimed:
        return False
    if os.environ.get(variables.CLAIM, "").partition(" ")[2] == variables.identity(os.environ):
        return True
    # The rank may use only mpi4py, or have copied its environment before `init`.
    return variables.has_launcher(os.environ) and any(map(processes.has_mpi, rank_ancestors()))


def has_claimed() -> bool:
    return _has_claimed


def rank_ancestors() -> list[int]:
    """The processes between this one and its launcher, the nearest first."""
    identity, descriptor = variables.identity(os.environ), os.environ.get("PMI_FD", "")
    # Hydra gives its jobs no name, so only the socket tells a job from one around it.
    socket = processes.socket_behind("self", descriptor)
    found, pid = [], os.getppid()
    while pid > 1 and variables.identity(processes.first_environment(pid)) == identity:
        if socket and processes.socket_behind(pid, descriptor) not in (None, socket):
            break
        found.append(pid)
        pid = processes.parent_of(pid)
    return found


def leave_the_job() -> None:
    """Makes this a process that no launcher started."""
    global _has_left
    is_same_process = os.environ.get(variables.CLAIM, "").startswith(f"{os.getpid()} ")
    is_in_a_job = variables.place(os.environ).size > 1
    if is_same_process and is_in_a_job:
        raise LaunchError(
            "this rank started MPI and then replaced its program, and MPI cannot start twice. "
            "Call os.exec before mpicoll.init()."
        )
    _has_left = True
    for name in variables.of_the_job(os.environ):
        del os.environ[name]
    # Among the job's files, this one's would count as a later run.
    folder = os.environ.get(_TRACE)
    if folder and folder == processes.first_environment(os.getppid()).get(_TRACE) and is_in_a_job:
        os.environ[_TRACE] = os.path.join(folder, f"program-{os.getpid()}")


def claim() -> None:
    """Once MPI runs. Later programs find no way to the launcher, even with mpi4py alone."""
    global _has_claimed
    _has_claimed = True
    if not (_has_left or variables.has_launcher(os.environ)):
        return
    for name in [name for name in os.environ if name.startswith(variables.CONNECTION)]:
        del os.environ[name]
    os.environ[variables.CLAIM] = f"{os.getpid()} {variables.identity(os.environ)}"
