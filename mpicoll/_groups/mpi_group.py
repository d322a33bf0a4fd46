"""The group that really communicates: Group method -> Call -> program -> schedule."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from mpi4py import MPI

from mpicoll import _settings as settings
from mpicoll._arrays.dtypes import OP_CODES
from mpicoll._calls import fixed, membership
from mpicoll._calls.arguments import Arrays
from mpicoll._calls.messages import Messenger
from mpicoll._calls.starters import DATA_STARTERS, Starter
from mpicoll._engine import progress
from mpicoll._engine.call import FUSED, POINT_TO_POINT, Call, Kind, Label
from mpicoll._engine.progress import is_from_signal_handler, waiting_threads
from mpicoll._faults.cause import Cause
from mpicoll._faults.control import Control
from mpicoll._faults.late_ranks import Informant
from mpicoll._gpu.device import DeviceChoice
from mpicoll._gpu.routing import Router
from mpicoll._groups import departures, names
from mpicoll._groups.bootstrap import Footing
from mpicoll._groups.member import Member
from mpicoll._groups.recipe import Recipe
from mpicoll._groups.shrink import Expelled
from mpicoll._trace.history import CallRecord, Recorder
from mpicoll.agreement import Agreement
from mpicoll.errors import GroupClosedError, MismatchError, Refusal, in_context, name_call
from mpicoll.gpu_shortcut import GpuShortcut
from mpicoll.group import Group
from mpicoll.many_shortcut import ManyShortcut
from mpicoll.operation import Operation
from mpicoll.schedule import Schedule
from mpicoll.shortcut import Shortcut
from mpicoll.step import failing
from mpicoll.transports.interface import BlockingCall
from mpicoll.transports.mpi.transport import MpiTransport
from mpicoll.work import Work

_STARTERS: dict[Kind, Starter] = {
    **DATA_STARTERS,
    Kind.CONNECT: fixed.start_connect,
    Kind.SPLIT: membership.start_split,
    Kind.SPLIT_BY_NODE: membership.start_split,
    Kind.DUP: membership.start_split,
    Kind.DECLARE_GROUPS: membership.start_declare,
}

# Each is called with every new group. A notebook's engine follows its groups this way.
on_creation: list[Callable[[MpiGroup], None]] = []


class MpiGroup(Group):
    def __init__(
        self, footing: Footing, name: str, timeout: float | None, choice: DeviceChoice
    ) -> None:
        link, meeting, roster = footing.link, footing.meeting, footing.roster
        self.name = name
        self.rank, self.size = link.rank, link.size
        self.local_rank, self.local_size = roster.local_rank, len(roster.on_node)
        self.world_ranks = roster.world_ranks
        self.transport = meeting.name

        self._choice = choice
        self._fast_path = meeting.fast_path
        self._recorder = self._new_recorder()
        control = Control(footing.control_link, roster, Informant(name, self._recorder))
        router = Router(name, MpiTransport(link), choice, footing.gpu_policy, self.world_ranks)
        agreement = self._agreement = Agreement(name, meeting, router)
        schedule = self._schedule = Schedule(name, control, meeting, timeout, router.abort)
        self._messenger = Messenger(name, router, control.ledger)

        self._gpu_shortcut = GpuShortcut(agreement, router, schedule, self._take_general_path)
        self._shortcut, self._call = self._new_paths()  # type: ignore[method-assign]
        self._many_shortcut = ManyShortcut(agreement, schedule)
        self.label = ""
        self._member = Member(schedule, control, footing)
        self._is_given_up = False  # by the program itself, and not only broken by a failure
        departures.join(self._member)
        for follow in on_creation:
            follow(self)

    def _new_recorder(self) -> Recorder:
        if folder := settings.trace_folder():
            from mpicoll._trace.writer import tracer_for  # slow to import

            job = MPI.COMM_WORLD
            return tracer_for(folder, job.rank, job.size, self.name, self.world_ranks)
        return Recorder(self._fast_path.journal) if self._fast_path else Recorder()

    def _new_paths(self) -> tuple[Shortcut, BlockingCall]:
        """A blocking call tries the fast path for host arrays, then that for GPU arrays."""
        native, recorder = self._fast_path, self._recorder
        general: BlockingCall = self._gpu_shortcut.call
        resume: BlockingCall = self._resume
        # The fast paths record the calls that they finish, but cannot trace them.
        if is_traced := type(recorder) is not Recorder:
            recorder = Recorder()
        else:
            general, resume = self._recorded(general), self._recorded(resume, is_counted=True)
        shortcut = Shortcut(self._agreement, self._schedule, recorder, general)
        if native is not None:
            native.bind(OP_CODES, waiting_threads, general, resume, self._schedule.interrupt)
        first = (native or shortcut).call
        return shortcut, self._recorded(first) if is_traced else first

    def _recorded(self, path: BlockingCall, *, is_counted: bool = False) -> BlockingCall:
        schedule, begin, end = self._schedule, self._recorder.begin, self._recorder.end

        def call(kind: Kind, x: Any, out: Any, op: Any, root: Any) -> Any:
            entry = begin(schedule.issued + (not is_counted), kind, x, out, op, root)
            try:
                result = path(kind, x, out, op, root)
            except BaseException as error:
                end(entry, error)
                raise
            end(entry, None)
            return result

        return call

    def history(self) -> list[CallRecord]:
        return self._recorder.history()

    @property
    def device(self) -> int | None:
        return self._choice.index_if_any()

    @property
    def gpu_transport(self) -> str | None:
        router = self._agreement.router
        return "nccl" if router.connection else "mpi" if router.has_tried else None

    @property
    def mpi_comm(self) -> MPI.Intracomm:
        if self._schedule.ended is not None:
            raise GroupClosedError(f"group {self.name!r} has no mpi_comm: {self._schedule.ended}.")
        return self._member.public_comm()

    @property
    def timeout(self) -> float | None:
        return self._schedule.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._schedule.timeout = settings.checked_timeout(seconds)

    @property
    def label(self) -> str:
        return self._label.text

    @label.setter
    def label(self, text: str) -> None:
        self._label = self._shortcut.label = self._gpu_shortcut.label = Label.checked(text)
        self._recorder.label = text
        if self._fast_path is not None:
            self._fast_path.label_key, self._fast_path.label = self._label.key, str(text)

    @property
    def _milestone(self) -> int:
        return self._member.control.milestone

    @_milestone.setter
    def _milestone(self, value: int) -> None:
        self._member.control.milestone = value

    def _operation(self, call: Call) -> Operation:
        """Checks the arguments. A collective with bad ones still meets, to tell the others."""
        kind, schedule = call.kind, self._schedule
        schedule.check_open(kind)
        schedule.check_free()
        arrays = Arrays(self._choice)
        try:
            if kind is Kind.SUBGROUP:
                mailbox = self._messenger.mailbox
                program, transfers = membership.start_subgroup(
                    self.name, self.rank, mailbox, call.x
                )
                return Operation(kind, program, schedule, transfers)
            if kind in POINT_TO_POINT:
                outgoing = Arrays(self._choice)
                program, transfers = self._messenger.start(call, arrays, outgoing)
                return self._with_arrays(
                    Operation(kind, program, schedule, transfers), arrays, outgoing
                )
            program = _STARTERS[kind](self._agreement, call, self._label, arrays)
            return self._with_arrays(Operation(kind, program, schedule), arrays)
        except Exception as fault:
            if is_from_signal_handler(fault):
                raise
            if kind in POINT_TO_POINT:
                program = failing(Refusal(in_context(fault, name_call(str(kind), self.name))))
            else:
                program = self._agreement.refuse(kind, self._label, fault)
            return Operation(kind, program, schedule)

    @staticmethod
    def _with_arrays(operation: Operation, *all_arrays: Arrays) -> Operation:
        operation.works = [arrays.work for arrays in all_arrays if arrays.work is not None]
        return operation

    def _submit(self, call: Call) -> Work:
        entry = self._recorder.begin_call(self._schedule.issued, call)
        try:
            operation = self._operation(call)
            operation.on_end = partial(self._recorder.end, entry)
            progress.inside(self._schedule, self._schedule.submit, operation)
        except BaseException as error:
            self._recorder.end(entry, error)
            raise
        progress.background.notify()
        return Work(operation)

    def _run(self, call: Call) -> Any:
        entry = self._recorder.begin_call(self._schedule.issued, call)
        try:
            result = self._many_shortcut.run(call, self._label) if call.kind in FUSED else None
            if result is None:
                result = self._schedule.complete(self._operation(call))
        except BaseException as error:
            self._recorder.end(entry, error)
            raise
        self._recorder.end(entry, None)
        return result

    def _take_general_path(self, kind: Kind, x: Any, out: Any, op: Any, root: Any) -> Any:
        return self._schedule.complete(self._operation(Call(kind, x, out, op, root)))

    def _resume(self, kind: Kind, x: Any, out: Any, op: Any, root: Any) -> Any:
        """Takes over a step that the fast path has posted."""
        arrays = Arrays(self._choice)
        step = fixed.prepare(
            Call(kind, x, out, op, root), self.rank, self.size, self._label, arrays
        )
        step.posted = True
        operation = Operation(kind, fixed.run(self._agreement, step), self._schedule)
        return self._schedule.complete(self._with_arrays(operation, arrays), resumed=True)

    def _derive(self, recipe: Recipe) -> Group | None:
        if recipe.kind is Kind.SPLIT_BY_NODE:
            recipe = recipe._replace(color=min(self._member.footing.roster.on_node))
        try:
            members = self._run(Call(recipe.kind, recipe))
        except membership.Discord as error:
            self._leave(error)
            raise MismatchError(str(error), error.ranks) from None
        if not members:
            return None
        name = recipe.title(self.name)
        footing = self._member.build_part(recipe.kind, members, name)
        return MpiGroup(footing, name, self.timeout, self._choice)

    def _shrink(self) -> Group:
        try:
            footing, milestone = self._member.shrink()
        except Expelled as error:
            departures.note_expulsion()
            raise GroupClosedError(str(error), error.ranks) from None
        successor = MpiGroup(footing, self.name, self.timeout, self._choice)
        successor._milestone = milestone
        return successor

    def _has_ended(self) -> bool:
        return self._schedule.ended is not None

    def _cause(self) -> Cause | None:
        return self._schedule.cause

    def _break(self, cause: Cause) -> None:
        if self._schedule.ended is None:
            progress.inside(self._schedule, self._schedule.give_up, cause)

    def _is_usable(self) -> bool:
        schedule = self._schedule
        if schedule.ended is None:
            progress.inside(schedule, schedule.heed_goodbyes)
        return schedule.ended is None

    def close(self) -> None:
        departures.close(self._member, "closed the group")
        self._is_given_up = True
        names.release(self)

    def abort(self) -> None:
        self._is_given_up = True
        departures.abort(self._member, None)

    def _leave(self, error: BaseException) -> None:
        self._is_given_up = True
        departures.abort(self._member, error)
