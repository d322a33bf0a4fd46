"""How a rank leaves its groups: by close or abort, by an uncaught exception, or by exiting."""

from __future__ import annotations

import math
import os
import sys
import time
from dataclasses import dataclass
from threading import Lock, get_ident

from mpi4py import MPI

from mpicoll import progress, settings
from mpicoll.control import Control
from mpicoll.errors import CollectiveError, name_ranks
from mpicoll.launch import exits
from mpicoll.schedule import Schedule
from mpicoll.transports.mpi.link import release_abandoned
from mpicoll.transports.nccl.connection import finish_aborts

# A rank that only saw another's failure lets that one's traceback reach the screen first.
_CULPRIT_FIRST_SECONDS = 1.0
_FLUSH_SECONDS = 2.0


@dataclass(eq=False)
class Member:
    """This rank's place in one group, kept until every other member has said goodbye too."""

    schedule: Schedule
    control: Control
    data_comm: MPI.Intracomm
    public_comm: MPI.Intracomm


class _Process:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self.lock = Lock()
        self.is_hooked = False
        self.on_exception = "abort"
        # The timeout of the last group that broke, unless all ranks have met again since.
        self.broken_timeout: float | None = None
        self.has_left = False  # after an exception, on purpose: the others go on


_process = _Process()


def take_charge(on_exception: str | None, *, finalize: bool) -> None:
    """Hooks the process's ways out, once; and sets what an uncaught exception does."""
    if not _process.is_hooked:
        _process.is_hooked = True
        _process.on_exception = "leave" if exits.is_interactive() else "abort"
        exits.before_finalize(_leave_all, then_finalize=finalize)
        if MPI.COMM_WORLD.size > 1:
            exits.on_uncaught(_after_uncaught)
        os.register_at_fork(after_in_child=_disown_all)
    if on_exception is not None:
        _process.on_exception = on_exception
    if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
        progress.background.start()


def exception_policy() -> str:
    return _process.on_exception


def join(member: Member) -> None:
    _retire_finished()
    _process.members.append(member)
    if member.control.size == MPI.COMM_WORLD.size:
        _process.broken_timeout, _process.has_left = None, False
        for earlier in _process.members:
            earlier.schedule.is_forgiven = earlier.schedule.cause is not None


def close(member: Member, manner: str) -> None:
    schedule = member.schedule
    if schedule.is_forked or MPI.Is_finalized():
        return
    if schedule.ended is None:
        schedule.check_free()
        progress.inside(schedule, progress.poll_until, lambda: schedule.close_if_idle(manner), None)
    _retire_finished()


def abort(member: Member, error: BaseException | None) -> None:
    schedule = member.schedule
    if schedule.ended is not None:
        return
    if get_ident() in progress.waiting_threads:
        schedule.request_abort()
        return
    progress.inside(schedule, schedule.abort, error)


def _retire_finished() -> None:
    """Frees the communicators of groups that all members have left."""
    if not _process.lock.acquire(blocking=False):
        return
    try:
        for member in [member for member in _process.members if member.schedule.ended]:
            control, schedule = member.control, member.schedule
            with schedule.lock:
                control.poll(0)
                is_over = control.all_have_left and control.is_flushed
                if is_over:
                    progress.open_runners.pop(schedule, None)
            if is_over:
                _process.members.remove(member)
                if schedule.cause is not None and not schedule.is_forgiven:
                    _process.broken_timeout = schedule.timeout or math.inf
                schedule.abort_transports()
                control.comm.Free()
                member.public_comm.free()
                # Else it is leaked, so that no later communicator meets its stale messages.
                if control.left_nothing_behind():
                    member.data_comm.Free()
        release_abandoned()
    finally:
        _process.lock.release()


def _after_uncaught(error: BaseException) -> None:
    if _process.on_exception == "abort":
        is_bystander = isinstance(error, CollectiveError)
        exits.end_job(_CULPRIT_FIRST_SECONDS if is_bystander else 0)
    _process.has_left = all(m.schedule.cause is None or m.schedule.is_own for m in _process.members)
    for member in list(_process.members):
        if member.control.size > 1:
            abort(member, error)


def _disown_all() -> None:
    for member in _process.members:
        member.schedule.disown()
    _process.members = []
    _process.lock = Lock()


def _leave_all() -> None:
    """Says goodbye on every group, then waits for the other ranks' as MPI_Finalize would."""
    progress.background.stop()
    exits.flush_output()
    members = list(_process.members)
    try:
        for member in members:
            member.schedule.cancel_unmatched_receives()
        progress.poll_until(
            lambda: all([m.schedule.close_if_idle("exited") for m in members]), None
        )
        _await_goodbyes()
    except KeyboardInterrupt:
        exits.end_job()
    finally:
        for member in _process.members:
            member.control.abandon()
            member.schedule.abort_transports()
        finish_aborts()


def _await_goodbyes() -> None:
    def all_retired() -> bool:
        _retire_finished()
        return not _process.members

    if "mpi4py.run" in sys.modules:
        # `python -m mpi4py` may be about to abort the job, which no wait of ours should delay.
        progress.poll_until(all_retired, _FLUSH_SECONDS)
        return
    limit = settings.exit_timeout()
    progress.poll_until(all_retired, limit)
    for member in _process.members:
        schedule, control = member.schedule, member.control
        if schedule.cause is not None and not schedule.is_forgiven and not _process.has_left:
            silent = [peer for peer in control.peers if peer not in control.goodbyes]
            sys.stderr.write(
                f"mpicoll: rank {control.rank} is ending the job. Group {schedule.group!r} broke "
                f"when {schedule.cause.text}, and {limit:g} s after this rank's exit there is "
                f"still no word from {name_ranks(silent)}. MPICOLL_EXIT_TIMEOUT sets this limit.\n"
            )
            exits.end_job()
    while not all_retired():
        time.sleep(0.02)
    # The others know of the break. They get time to save their work, up to a limit.
    if _process.broken_timeout is not None and not _process.has_left:
        bound = limit + _process.broken_timeout
        if bound < 2**31:
            exits.die_within(math.ceil(bound))
