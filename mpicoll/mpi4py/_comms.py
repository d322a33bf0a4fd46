"""mpi4py's communicator classes, with their blocking collectives and receives checked."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from ctypes import memmove
from functools import cache, partial, wraps
from pkgutil import resolve_name
from typing import Any, TypeVar

from mpi4py import MPI

from mpicoll._engine.call import Kind
from mpicoll._engine.frameless import frameless
from mpicoll.mpi4py._buffers import Rejected
from mpicoll.mpi4py._calls import Name, checked_root
from mpicoll.mpi4py._checker import SPINS, Checker, abandoned
from mpicoll.mpi4py._datatypes import USER_OP, op_name

_ANY_SOURCE, _ANY_TAG, _PROC_NULL = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL
_irecv = MPI.Comm.Irecv
_iprobe = MPI.Comm.Iprobe

Method = Callable[..., Any]
C = TypeVar("C", bound=MPI.Intracomm)


def _on_buffers(name: str, kind: Kind = Kind.ALLTOALLV) -> Method:
    """Each form has the parameters of mpi4py's method, and hands them on as a Call's fields."""
    end = None, None, 0, Name(name, kind)

    def barrier(self: Any) -> Any:
        return self._run(kind, None, None, None, 0, None, *end)

    def broadcast(self: Any, buf: Any, root: int = 0) -> Any:
        return self._run(kind, buf, None, None, root, None, *end)

    def move(self: Any, sendbuf: Any, recvbuf: Any) -> Any:
        return self._run(kind, sendbuf, recvbuf, None, 0, None, *end)

    def rooted_move(self: Any, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        return self._run(kind, sendbuf, recvbuf, None, root, None, *end)

    def fold(self: Any, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM) -> Any:
        return self._run(kind, sendbuf, recvbuf, op, 0, None, *end)

    def reduce(self: Any, sendbuf: Any, recvbuf: Any, op: MPI.Op = MPI.SUM, root: int = 0) -> Any:
        return self._run(kind, sendbuf, recvbuf, op, root, None, *end)

    def reduce_scatter(
        self: Any, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: MPI.Op = MPI.SUM
    ) -> Any:
        return self._run(kind, sendbuf, recvbuf, op, 0, recvcounts, *end)

    forms: dict[str, Method] = {
        **{"Barrier": barrier, "Bcast": broadcast},
        **{"Reduce": reduce, "Reduce_scatter": reduce_scatter},
        **dict.fromkeys(("Gather", "Gatherv", "Scatter", "Scatterv"), rooted_move),
        **dict.fromkeys(("Allreduce", "Reduce_scatter_block", "Scan", "Exscan"), fold),
    }
    return frameless(_like(name)(forms.get(name, move)))


def _like(name: str) -> Callable[[Method], Method]:
    return wraps(getattr(MPI.Cartcomm, name), ("__name__", "__qualname__", "__doc__"), ())


def _on_objects(name: str, kind: Kind = Kind.ALLGATHER_OBJECT) -> Method:
    called, unchecked = Name(name, kind), getattr(MPI.Cartcomm, name)
    is_sent_by_root = kind is Kind.BROADCAST_OBJECT or kind is Kind.SCATTER_OBJECT
    is_for_each = name in ("scatter", "alltoall", "neighbor_alltoall")

    def run(self: Intracomm, obj: Any, op: Any, root: Any, *rest: Any) -> Any:
        checker = self._checker
        try:
            root = None if kind is Kind.ALLGATHER_OBJECT else checked_root(root)
        except Rejected:
            return unchecked(self, obj, *rest)
        sends = not is_sent_by_root or root == self.rank
        if is_for_each and sends and obj is not None:
            obj = list(obj)
            if len(obj) != (self.outdegree if name.startswith("neighbor") else self.size):  # type: ignore[attr-defined]
                return unchecked(self, obj, *rest)
        # A function of the program's may well do what one of MPI's ops does on another rank.
        op = op_name(op) if isinstance(op, MPI.Op) else None
        with checker.turn:
            report = checker.meet(called, root, None if op == USER_OP else op)
            try:
                return unchecked(self, obj, *rest)
            except Exception:
                if sends and not _can_pickle(obj):
                    checker.unanswered.add(report)
                raise

    def broadcast(self: Any, obj: Any, root: int = 0) -> Any:
        return run(self, obj, None, root, root)

    def move(self: Any, sendobj: Any) -> Any:
        return run(self, sendobj, None, None)

    def rooted_move(self: Any, sendobj: Any, root: int = 0) -> Any:
        return run(self, sendobj, None, root, root)

    def fold(self: Any, sendobj: Any, op: Any = MPI.SUM) -> Any:
        return run(self, sendobj, op, None, op)

    def reduce(self: Any, sendobj: Any, op: Any = MPI.SUM, root: int = 0) -> Any:
        return run(self, sendobj, op, root, op, root)

    forms: dict[str, Method] = {
        **{"bcast": broadcast, "reduce": reduce, "gather": rooted_move, "scatter": rooted_move},
        **dict.fromkeys(("allreduce", "scan", "exscan"), fold),
    }
    return _like(name)(forms.get(name, move))


def _can_pickle(obj: object) -> bool:
    with suppress(Exception):
        MPI.pickle.dumps(obj)
        return True
    return False


def _making(name: str, meets_as: str | None = "") -> Method:
    """A method that makes a communicator. With `meets_as` None, not all ranks call it."""
    called, unchecked = Name(meets_as or name, Kind.SPLIT), getattr(MPI.Cartcomm, name)

    def make(self: Intracomm, *arguments: Any, **keywords: Any) -> Any:
        checker = self._checker
        if meets_as is not None:
            checker.meet(called)
        made = unchecked(self, *arguments, **keywords)
        if isinstance(made, MPI.Intercomm):
            return made
        return _derived(made, checker, meets_as or name)

    return _like(name)(make)


def _copying(name: str) -> Method:
    unchecked = getattr(MPI.Comm, name)

    def copy(self: Intracomm, *arguments: Any, **keywords: Any) -> Any:
        made, request = unchecked(self, *arguments, **keywords)
        return _derived(made, self._checker, "Idup", is_ready=False), request

    return _like(name)(copy)


def _derived(made: MPI.Intracomm, parent: Checker, call: str, *, is_ready: bool = True) -> Any:
    # A copy's class may be the program's own. `made` is kept, since MPI may yet read it for Idup.
    unchecked = made if type(made) in _CHECKED else _unchecked(made)
    comm = made if isinstance(made, Intracomm) else _alias(_CHECKED[type(unchecked)], made)
    comm._adopt(parent.derive(unchecked, call, is_ready=is_ready))
    return comm


def _probing(name: str) -> Method:
    unchecked = getattr(MPI.Comm, name)

    def probe(self: Any, source: int = _ANY_SOURCE, tag: int = _ANY_TAG, status: Any = None) -> Any:
        self._await_message(name, source, tag)
        return unchecked(self, source, tag, status)

    return _like(name)(probe)


def _freeing(name: str) -> Method:
    unchecked = getattr(MPI.Comm, name)

    def free(self: Intracomm) -> None:
        if name == "free" and self is MPI.COMM_WORLD:  # which mpi4py leaves alone
            return
        unchecked(self)
        self._adopt(Checker(_unchecked(self)))

    return _like(name)(free)


class Intracomm(MPI.Intracomm):
    """A communicator whose blocking collectives are checked across ranks."""

    __slots__ = ("_checker", "_receive", "_run")
    _checker: Checker

    def __new__(cls, comm: MPI.Comm | None = None) -> Any:
        if comm is None and cls in _UNCHECKED:
            # mpi4py fills in the handle later, as in MPI.Comm.Dup(comm), and no checker would know.
            return _UNCHECKED[cls]()
        self = MPI.Intracomm.__new__(cls, comm)
        self._adopt(comm._checker if isinstance(comm, Intracomm) else Checker(_unchecked(self)))
        return self

    def _adopt(self, checker: Checker) -> None:
        self._checker, self._run, self._receive = checker, checker.runner(), checker.receiver()

    def __reduce__(self) -> Any:
        if self == MPI.COMM_WORLD:
            return resolve_name, ("mpi4py.MPI:COMM_WORLD",)
        return _unchecked(self).__reduce__()

    Barrier = barrier = _on_buffers("Barrier", Kind.BARRIER)
    Bcast = _on_buffers("Bcast", Kind.BROADCAST)
    Gather = _on_buffers("Gather", Kind.GATHER)
    Scatter = _on_buffers("Scatter", Kind.SCATTER)
    Allgather = _on_buffers("Allgather", Kind.ALLGATHER)
    Alltoall = _on_buffers("Alltoall", Kind.ALLTOALL)
    Reduce = _on_buffers("Reduce", Kind.REDUCE)
    Allreduce = _on_buffers("Allreduce", Kind.ALLREDUCE)
    Reduce_scatter_block = _on_buffers("Reduce_scatter_block", Kind.REDUCE_SCATTER)
    Scan = _on_buffers("Scan", Kind.SCAN)
    Exscan = _on_buffers("Exscan", Kind.EXSCAN)
    Gatherv = _on_buffers("Gatherv", Kind.GATHERV)
    Scatterv = _on_buffers("Scatterv", Kind.SCATTERV)
    Allgatherv = _on_buffers("Allgatherv", Kind.ALLGATHERV)
    Alltoallv = _on_buffers("Alltoallv")
    Alltoallw = _on_buffers("Alltoallw")
    Reduce_scatter = _on_buffers("Reduce_scatter")

    bcast = _on_objects("bcast", Kind.BROADCAST_OBJECT)
    gather = _on_objects("gather", Kind.GATHER_OBJECT)
    scatter = _on_objects("scatter", Kind.SCATTER_OBJECT)
    reduce = _on_objects("reduce", Kind.GATHER_OBJECT)
    allgather = _on_objects("allgather")
    alltoall = _on_objects("alltoall")
    allreduce = _on_objects("allreduce")
    scan = _on_objects("scan")
    exscan = _on_objects("exscan")

    Dup = _making("Dup")
    Clone = _making("Clone", "Dup")
    Dup_with_info = _making("Dup_with_info", "Dup")
    Idup = _copying("Idup")
    Idup_with_info = _copying("Idup_with_info")
    Create = _making("Create")
    Create_group = _making("Create_group", None)
    Split = _making("Split")
    Split_type = _making("Split_type")
    Create_cart = _making("Create_cart")
    Create_graph = _making("Create_graph")
    Create_dist_graph = _making("Create_dist_graph")
    Create_dist_graph_adjacent = _making("Create_dist_graph_adjacent")
    Create_intercomm = _making("Create_intercomm")
    Spawn = _making("Spawn")
    Spawn_multiple = _making("Spawn_multiple")
    Accept = _making("Accept")
    Connect = _making("Connect")
    # Programs free in destructors, at other moments on each rank. So these do not meet.
    Free = _freeing("Free")
    free = _freeing("free")
    Disconnect = _freeing("Disconnect")

    Probe = _probing("Probe")
    probe = _probing("probe")
    Mprobe = _probing("Mprobe")
    mprobe = _probing("mprobe")

    def _await_message(self, call: str, source: int, tag: int) -> None:
        for _ in SPINS:
            if _iprobe(self, source, tag):
                return
        self._checker.await_message(call, source, partial(_iprobe, self, source, tag))

    @frameless
    @_like("Recv")
    def Recv(
        self, buf: Any, source: int = _ANY_SOURCE, tag: int = _ANY_TAG, status: Any = None
    ) -> None:
        return self._receive(buf, source, tag, status)

    @_like("recv")
    def recv(
        self, buf: Any = None, source: int = _ANY_SOURCE, tag: int = _ANY_TAG, status: Any = None
    ) -> Any:
        self._await_message("recv", source, tag)
        return super().recv(buf, source, tag, status)

    @_like("Sendrecv")
    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = _ANY_SOURCE,
        recvtag: int = _ANY_TAG,
        status: Any = None,
    ) -> None:
        if source == _PROC_NULL or not (status is None or isinstance(status, MPI.Status)):
            return super().Sendrecv(sendbuf, dest, sendtag, recvbuf, source, recvtag, status)
        # Neither half starts before both have been found valid.
        send, request = self.Send_init(sendbuf, dest, sendtag), None
        try:
            request = _irecv(self, recvbuf, source, recvtag)
            send.Start()
            for _ in SPINS:
                if request.Test(status):
                    break
            else:
                self._checker.await_receive("Sendrecv", source, request, status)
            send.Wait()
        except BaseException as error:
            abandoned.append(send)
            if request and not isinstance(error, MPI.Exception):  # as when a signal handler raises
                request.Cancel()
                request.Wait()
            raise
        return send.Free()

    @_like("sendrecv")
    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = _ANY_SOURCE,
        recvtag: int = _ANY_TAG,
        status: Any = None,
    ) -> Any:
        send = self.isend(sendobj, dest, sendtag)
        try:
            self._await_message("sendrecv", source, recvtag)
            received = super().recv(recvbuf, source, recvtag, status)
        except BaseException:
            abandoned.append(send)
            raise
        send.Wait()
        return received


class Topocomm(Intracomm, MPI.Topocomm):
    __slots__ = ()

    Neighbor_allgather = _on_buffers("Neighbor_allgather")
    Neighbor_allgatherv = _on_buffers("Neighbor_allgatherv")
    Neighbor_alltoall = _on_buffers("Neighbor_alltoall")
    Neighbor_alltoallv = _on_buffers("Neighbor_alltoallv")
    Neighbor_alltoallw = _on_buffers("Neighbor_alltoallw")
    neighbor_allgather = _on_objects("neighbor_allgather")
    neighbor_alltoall = _on_objects("neighbor_alltoall")


class Cartcomm(Topocomm, MPI.Cartcomm):
    __slots__ = ()

    Sub = _making("Sub")


class Graphcomm(Topocomm, MPI.Graphcomm):
    __slots__ = ()


class Distgraphcomm(Topocomm, MPI.Distgraphcomm):
    __slots__ = ()


_CHECKED: dict[type[MPI.Intracomm], type[Intracomm]] = {
    MPI.Cartcomm: Cartcomm,
    MPI.Graphcomm: Graphcomm,
    MPI.Distgraphcomm: Distgraphcomm,
    MPI.Topocomm: Topocomm,
    MPI.Intracomm: Intracomm,
}
_UNCHECKED = {checked: unchecked for unchecked, checked in _CHECKED.items()}


def _alias(cls: type[C], comm: MPI.Comm) -> C:
    """mpi4py's constructors call MPI, which may not have started, or finished making `comm`."""
    made = MPI.Intracomm.__new__(cls) if cls in _UNCHECKED else cls()
    memmove(MPI._addressof(made), MPI._addressof(comm), MPI._sizeof(comm))
    return made


def _unchecked(comm: MPI.Comm) -> MPI.Intracomm:
    """Another object for the same communicator, of mpi4py's own class."""
    return _alias(next((cls for cls in _CHECKED if isinstance(comm, cls)), MPI.Intracomm), comm)


def _not_yet_checked(comm: MPI.Comm) -> Intracomm:
    unchecked = _unchecked(comm)
    made = _alias(_CHECKED[type(unchecked)], comm)
    made._adopt(Checker(unchecked))
    return made


@cache
def _world() -> Intracomm:
    return _not_yet_checked(MPI.COMM_WORLD)


def wrap(comm: MPI.Intracomm | None, timeout: float | None, *, is_given: bool) -> Intracomm:
    if comm is None or (comm == MPI.COMM_WORLD and not isinstance(comm, Intracomm)):
        comm = _world()
    elif isinstance(comm, MPI.Comm) and not comm:
        raise ValueError("comm is MPI.COMM_NULL, or freed. Call checked on its members only")
    elif not isinstance(comm, MPI.Comm) or (comm != MPI.COMM_WORLD and comm.Is_inter()):
        raise TypeError(f"comm must be an mpi4py intracommunicator; got {type(comm).__name__}")
    if not isinstance(comm, Intracomm):
        comm = _not_yet_checked(comm)
    checker = comm._checker
    if is_given or not checker.is_on:
        checker.set_timeout(timeout)
    checker.start()
    comm._adopt(checker)
    return comm
