"""How a rank leaves its groups: by close or abort, by an uncaught exception, or by exiting."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from threading import Lock

from mpi4py import MPI

from mpicoll import _settings as settings
from mpicoll._calls.names import WORLD
from mpicoll._clock import awake
from mpicoll._engine import _native, progress
from mpicoll._engine.link import Link
from mpicoll._faults.group_state import EXITED, GroupState
from mpicoll._faults.members import lost_ranks
from mpicoll._gpu.nccl.connection import finish_aborts
from mpicoll._groups.member import Member
from mpicoll._launch import exits
from mpicoll._launch.resilience import is_resilient
from mpicoll.errors import CollectiveError, logger, name_ranks

# A rank that only saw another's failure lets that one's traceback reach the screen first.
_CULPRIT_FIRST_SECONDS = 1.0
_FLUSH_SECONDS = 2.0
# For a resignation that crosses this rank's own. A later one is not sent.
_CROSSING_SECONDS = 0.2


class _Process:
    def __init__(self) -> None:
        self.members: list[Member] = []
        # Of broken groups that other ranks may yet shrink, though all have said goodbye.
        self.unsettled: list[Member] = []
        self.broken_links: list[Link] = []  # of groups that have retired
        self.lock = Lock()
        self.is_hooked = False
        self.on_exception = "abort"
        # The timeout of the last group that broke, unless all ranks have met again since.
        self.broken_timeout: float | None = None
        self.world: GroupState | None = None  # the latest
        self.has_left = False  # on purpose, or put out by a shrink: the others go on
        self.is_expelled = False


_process = _Process()


def take_charge(on_exception: str | None, *, finalize: bool) -> None:
    """Hooks the process's ways out, once; and sets what an uncaught exception does."""
    if not _process.is_hooked:
        _process.is_hooked = True
        _process.on_exception = "leave" if exits.is_interactive() or is_resilient() else "abort"
        exits.before_finalize(_leave_all, then_finalize=finalize and not is_resilient())
        if MPI.COMM_WORLD.size > 1:
            exits.on_uncaught(_after_uncaught)
        if is_resilient():
            _native.stage_receives()
        os.register_at_fork(after_in_child=_disown_all)
    if on_exception is not None:
        _process.on_exception = on_exception
    if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
        progress.start()


def exception_policy() -> str:
    return _process.on_exception


def open_groups() -> set[GroupState]:
    return {member.state for member in _process.members if member.state.ended is None}


def join(member: Member) -> None:
    for earlier in list(_process.members):
        if earlier.state.engine.is_dropped and earlier.state.ended is None:
            member.state.engine.inside(earlier.state.tend)
    member.state.engine.inside(_retire_finished)
    _process.members.append(member)
    lost_ranks.difference_update(member.footing.roster.world_ranks)
    if member.state.group == WORLD:
        _process.world = member.state
    if member.control.size == MPI.COMM_WORLD.size:
        _process.broken_timeout, _process.has_left, _process.is_expelled = None, False, False
        _process.unsettled = []
        for earlier in _process.members:
            earlier.state.is_forgiven = earlier.state.cause is not None


def close(member: Member, manner: str) -> None:
    state = member.state
    if state.engine.is_forked or MPI.Is_finalized():
        return
    if state.ended is not None and _native.is_inside():
        return  # from a signal handler, whose thread may hold the lock. The exit does the rest
    state.close(manner)
    member.is_closed = True
    state.engine.inside(member.resign)
    state.engine.inside(_retire_finished)


def note_expulsion() -> None:
    """Whatever this rank does next must not end the job, which is now the others'."""
    _process.has_left = _process.is_expelled = True


def _retire_finished() -> None:
    """Frees the communicators of groups that all members have left."""
    if not _process.lock.acquire(blocking=False):
        return
    try:
        for member in [member for member in _process.members if member.state.ended]:
            state = member.state
            if (leftovers := member.retire()) is not None:
                if member.is_known_broken:
                    _process.broken_links.append(member.footing.link)
                if leftovers.records:
                    _process.broken_links.append(member.footing.control_link)
                _process.members.remove(member)
                if state.cause is not None and not state.is_forgiven:
                    _process.broken_timeout = state.timeout or math.inf
                    _process.unsettled = [m for m in (*_process.unsettled, member) if m.may_shrink]
        _native.release_abandoned()
    finally:
        _process.lock.release()


def _after_uncaught(error: BaseException) -> None:
    if _process.on_exception == "abort" and not _process.is_expelled:
        is_bystander = isinstance(error, CollectiveError)
        exits.end_job(_CULPRIT_FIRST_SECONDS if is_bystander else 0)
    _process.has_left = _process.is_expelled or all(
        m.state.cause is None or m.state.is_own for m in _process.members
    )
    for member in list(_process.members):
        if member.control.size > 1:
            member.state.abort(error)


def _disown_all() -> None:
    _process.members, _process.unsettled = [], []
    _process.lock = Lock()


def _leave_all() -> None:
    """Says goodbye on every group, then waits for the other ranks' as MPI_Finalize would."""
    progress.stop()
    exits.flush_output()
    members = list(_process.members)
    try:
        # Also before the goodbyes, which peers wait for, so that they have it when they exit.
        _resign_from([*members, *_process.unsettled])
        progress.poll_until(lambda: all([m.state.close_if_idle(EXITED) for m in members]), None)
        _resign_from(members)
        _await_goodbyes()
        if _process.broken_links and not is_resilient():
            time.sleep(_CROSSING_SECONDS)
        for link in _process.broken_links:
            link.discard_unread()
    except KeyboardInterrupt:
        exits.end_job()
    finally:
        for member in _process.members:
            member.state.abort_transports()
        finish_aborts()
        _native.unbind_mpi()


def _resign_from(members: list[Member]) -> None:
    for member in members:
        if not member.state.is_forgiven:
            member.resign()


def _all_retired() -> bool:
    _retire_finished()
    return not _process.members


def _only_lost_ranks_remain() -> bool:
    return _all_retired() or not any(member.awaits_survivors() for member in _process.members)


def _is_reminded() -> bool:
    """The message may be for a destructor to send, and those run only after this wait."""
    return any(member.control.is_reminded for member in _process.members)


def _end_job_for(member: Member, limit: float) -> None:
    state, control = member.state, member.control
    fate = f"broke when {state.cause.text}" if state.cause else "has lost a rank"
    logger.error(
        "mpicoll: rank %d is ending the job. Group %r %s, and %g s after this rank's exit there is "
        "still no word from %s. The timeout and MPICOLL_EXIT_TIMEOUT set this limit.",
        control.rank,
        state.group,
        fate,
        limit,
        name_ranks(control.present),
    )
    exits.end_job()


def _tell_everyone() -> None:
    """For a rank that goes before the others have left, and so will answer no inquiry."""
    quiet = [member for member in _process.members if not member.control.news.is_loud]
    for member in quiet:
        member.speak_up()
    progress.poll_until(lambda: all(m.control.is_flushed for m in quiet), _FLUSH_SECONDS)


def _holds_within(condition: Callable[[], bool], seconds: float) -> bool:
    end = awake() + seconds
    progress.poll_until(lambda: condition() or awake() > end, None)
    return condition()


def _patience(timeout: float | None) -> float:
    """With a live rank, which may be saving its work, after a group with that timeout broke."""
    world = timeout if _process.world is None else _process.world.timeout
    return max(timeout or math.inf, world or math.inf)


def _awaits_word_of_break(member: Member) -> bool:
    state = member.state
    is_excused = state.is_forgiven or member.has_successor or _process.has_left
    return state.cause is not None and not is_excused and member.awaits_survivors()


def _outwait(member: Member, waited: float) -> None:
    """Ends the job, unless every live rank of this broken group hears of the break in time."""

    def have_all_heard() -> bool:
        _retire_finished()
        return member not in _process.members or not _awaits_word_of_break(member)

    if have_all_heard():
        return
    patience = _patience(member.state.timeout)
    logger.warning(
        "mpicoll: rank %d has finished, and waits %s for %s to hear that group %r is broken.",
        member.control.rank,
        f"up to {patience:g} s more" if patience < math.inf else "with no limit",
        name_ranks(member.control.present or member.control.unreached),
        member.state.group,
    )
    if not _holds_within(have_all_heard, patience):
        _end_job_for(member, waited + patience)


def _await_goodbyes() -> None:
    if "mpi4py.run" in sys.modules:
        # `python -m mpi4py` may be about to abort the job, which no wait of ours should delay.
        progress.poll_until(_all_retired, _FLUSH_SECONDS)
        _tell_everyone()
        return
    limit = settings.exit_timeout()
    _holds_within(lambda: _only_lost_ranks_remain() or _is_reminded(), limit)
    if is_resilient():  # MPI is never finalized, so this rank need not outlast the others
        _tell_everyone()
        return
    for member in list(_process.members):
        _outwait(member, limit)
    while not _only_lost_ranks_remain():
        if _is_reminded():
            _tell_everyone()
            return
        time.sleep(0.02)
    # MPI_Finalize would wait for the lost ones for ever.
    if not _holds_within(_all_retired, limit):
        _end_job_for(_process.members[0], limit)
    # The others know of the break. They get time to save their work, up to a limit.
    if _process.broken_timeout is not None and not _process.has_left:
        _native.die_within(limit + _patience(_process.broken_timeout))
