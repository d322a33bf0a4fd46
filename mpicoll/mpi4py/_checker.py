"""Checks the calls on one communicator: ranks meet, and what the engine has not run goes to MPI."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from itertools import count
from threading import RLock
from typing import Any

import numpy as np
from mpi4py import MPI

from mpicoll._engine import _native
from mpicoll._engine.call import Call
from mpicoll._groups.mpi_group import MpiGroup
from mpicoll._launch import lineage
from mpicoll.errors import CollectiveError, GroupClosedError, MismatchError, shorten
from mpicoll.mpi4py import _groups as groups
from mpicoll.mpi4py._buffers import Rejected
from mpicoll.mpi4py._calls import Name, Report, arguments_of, meeting, report_on
from mpicoll.mpi4py._datatypes import OP_NUMBERS
from mpicoll.mpi4py._referee import Referee, with_place
from mpicoll.mpi4py._verdict import judge
from mpicoll.mpi4py._waits import LATE_REMEDY, Wait

_LONGEST_NAME = 60
_BROKEN = "the communicator takes no more collectives, since"
SPINS = range(100)  # polls of MPI before a wait gives up the processor

# MPI cannot cancel these, and uses their buffers if the late ranks come after all.
abandoned: list[MPI.Request] = []

_HANDLE_AT, _STATUS_AT = (MPI._addressof(each) - id(each) for each in (MPI.Request(), MPI.Status()))


class Checker:
    """Without a group it meets through MPI, on the communicator itself."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        timeout: float | None = None,
        name: str = "",
        root: Checker | None = None,
    ) -> None:
        self.comm = comm  # an unchecked object for it
        self.name, self._timeout = name, timeout
        self._root = root  # that it was made from in the end, whose group can ask all its ranks
        self._lease: groups.Lease | None = None
        self._serial = 0
        self._copies = count()
        self._failure = ""
        self.is_on = self.is_pending = False
        # mpi4py lets threads take turns at the collectives for objects.
        self.turn = RLock()
        # The meetings that peers have gone on from, to wait in MPI for a call that failed here.
        self.unanswered: set[Report] = set()

    def __del__(self, give_back: Callable[[groups.Lease], None] = groups.give_back) -> None:
        if self._lease is not None:
            give_back(self._lease)

    @property
    def group(self) -> MpiGroup | None:
        return self._lease and self._lease.group

    def set_timeout(self, seconds: float | None) -> None:
        self._timeout = seconds
        if self.group is not None:
            self.group.timeout = seconds

    def start(self) -> None:
        """All ranks call it. Before MPI has started, it is put off until the first collective."""
        self.is_pending = not MPI.Is_initialized()
        if not (self.is_pending or self.is_on or lineage.is_child()):
            self.name = shorten(self.comm.Get_name()) or "an unnamed communicator"
            self._begin(*groups.lease_first(self.comm, self.name, self._timeout))

    def _begin(self, lease: groups.Lease | None, serial: int) -> None:
        self._lease, self._serial, self.is_on = lease, serial, True
        if lease is not None:
            lease.group._engine.adapter = Referee(lease.group._state, self.comm)

    def _has_left(self) -> bool:
        """At exit, when destructors may still make calls; or in a forked child."""
        group = (self._root or self).group
        return group is not None and group._has_ended() and group._cause() is None

    def derive(self, comm: MPI.Intracomm, call: str, *, is_ready: bool = True) -> Checker:
        name = f"{self.name}.{call}"
        name = name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"
        made = Checker(comm, self._timeout, name, self._root or self)
        if not comm or not self.is_on or self._has_left():
            return made
        if not is_ready:
            if self.comm.size > 1:
                made._begin(None, hash((self._serial, next(self._copies))))
        elif comm.size > 1:
            made._begin(*groups.lease(comm, name, self._timeout))
        return made

    def runner(self) -> Callable[..., None]:
        """For the calls on buffers. It takes the fields of a Call."""
        if self.group is None:
            return self._run
        return _native.mpi4py_runner(self.group._engine, self._finish)

    def _run(self, *fields: Any) -> None:
        if self.is_pending:
            self.start()
        if self.group is not None:
            return self.runner()(*fields)
        call = Call(*fields)
        try:
            if self.is_on and not self._has_left():
                self._meet_through_mpi(call.with_details, report_on(call, self.comm))
        except Rejected:
            pass
        return self._leave_to_mpi(call)

    def _finish(self, outcome: Any, *fields: Any) -> None:
        """For a call that the engine has not carried out."""
        call = Call(*fields)
        if isinstance(outcome, BaseException):
            if not isinstance(outcome, Rejected):
                self._fail(call.with_details, outcome)
        elif outcome is not True and outcome[0]:
            report = report_on(call, self.comm)
            self._meet_on_engine(meeting(call.with_details, report, 0, _native.FAULTY))
        self._leave_to_mpi(call)

    def _leave_to_mpi(self, call: Call) -> None:
        getattr(self.comm, call.with_details)(*arguments_of(call))

    def meet(self, name: Name, root: int | None = None, op: str | None = None) -> Report:
        """For a call that has no buffers."""
        report = Report(str(name), root, op)
        if self.is_pending:
            self.start()
        if self.unanswered and report in self.unanswered:
            self.unanswered.remove(report)
        elif self._lease is not None:
            number = OP_NUMBERS[op] if op else 0
            self._meet_on_engine(
                (name.kind, None, None, number, root or 0, report, name.key, 0, 0, name)
            )
        elif self.is_on and not self._has_left():
            self._meet_through_mpi(name, report)
        return report

    def _meet_on_engine(self, fields: tuple[Any, ...]) -> None:
        assert self._lease is not None
        try:
            self._lease.group._run(*fields)
        except CollectiveError as error:
            self._fail(fields[-1], error)

    def _fail(self, name: Name, error: BaseException) -> None:
        """Raises it in mpi4py's terms. Returns if nothing is checked any more."""
        assert self.group is not None
        if isinstance(error, MismatchError) or not isinstance(error, CollectiveError):
            raise error from error.__cause__
        if (cause := self.group._cause()) is None:
            return
        remedy = LATE_REMEDY if cause.is_timeout else cause.remedy
        text = f"{cause.text}. {remedy}.{cause.details}"
        if isinstance(error, GroupClosedError):
            text = f"{_BROKEN} {cause.text}."
        raise type(error)(f"{name} on {self.name}: {text}", error.ranks) from None

    def _meet_through_mpi(self, name: Name, report: Report) -> None:
        context = f"{name} on {self.name}"
        if self._failure:
            raise GroupClosedError(f"{context}: {_BROKEN} {self._failure}.")
        kind, balance, _, op, root, _, name_key, key, flags, _ = meeting(
            name, report, self.comm.rank
        )
        own = hash((kind, op, root, name_key, key))
        # Equal on all ranks if each bit is set either on all or on none. The balance is summed too.
        votes = np.zeros(66, np.uint64)
        votes[:64] = np.unpackbits(np.array([own]).view(np.uint8))
        votes[64], votes[65] = 0 if balance is None else balance[0], flags & _native.FAULTY
        request = self.comm.Iallreduce(MPI.IN_PLACE, votes)
        try:
            if not any(request.Test() for _ in SPINS):
                self._wait(context, None, self._serial).until(request.Test, self._timeout)
        except BaseException as error:
            self._failure = f"{name} failed with {type(error).__name__}"
            abandoned.append(request)
            raise
        is_alike = not votes[64:].any() and not (votes[:64] % np.uint64(self.comm.size)).any()
        if not is_alike and (mismatch := judge(context, self._all_reports(report))):
            raise mismatch

    def _all_reports(self, report: Report) -> list[Report]:
        """Not by mpi4py's pickler, for which the program may have put another."""
        own = pickle.dumps(with_place(report))
        sizes = np.empty(self.comm.size, np.int64)
        self.comm.Allgather(np.array([len(own)], np.int64), sizes)
        joined = np.empty(sizes.sum(), np.uint8)
        self.comm.Allgatherv(own, [joined, sizes])
        return [pickle.loads(part.data) for part in np.split(joined, sizes.cumsum()[:-1])]

    def _wait(self, context: str, peer: int | None, meeting: int | None = None) -> Wait:
        return Wait(self.comm, (self._root or self).group, context, peer, meeting)

    def receiver(self) -> Callable[..., None]:
        """For Recv."""
        return _native.mpi4py_receiver(
            self.comm.Irecv,
            self._go_on_receiving,
            MPI.PROC_NULL,
            MPI.Status,
            _HANDLE_AT,
            _STATUS_AT,
        )

    def _go_on_receiving(
        self, request: MPI.Request | None, code: int, buf: Any, source: int, tag: int, status: Any
    ) -> None:
        if code:
            raise MPI.Exception(code)
        if request is None:
            self.comm.Recv(buf, source, tag, status)
        else:
            self.await_receive("Recv", source, request, status)

    def await_message(self, call: str, source: int, is_there: Callable[[], object]) -> None:
        peer = None if source == MPI.ANY_SOURCE else int(source)
        self._wait(f"{call} on {self.name}", peer).until(is_there, self._timeout)

    def await_receive(
        self, call: str, source: int, request: MPI.Request, status: MPI.Status | None
    ) -> None:
        """If the wait fails, the receive is withdrawn, so that the next one gets its message."""
        try:
            self.await_message(call, source, partial(request.Test, status))
        except MPI.Exception:
            raise
        except BaseException as error:
            if not request:
                raise
            status = MPI.Status() if status is None else status
            request.Cancel()
            request.Wait(status)
            if status.Is_cancelled() or not isinstance(error, CollectiveError):
                raise
