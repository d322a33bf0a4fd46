"""The public interface of a group of ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, cast

from mpicoll._engine.call import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BARRIER,
    BROADCAST,
    EXSCAN,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCAN,
    SCATTER,
    Call,
    Kind,
    Source,
)
from mpicoll._faults.cause import Cause
from mpicoll._groups import names
from mpicoll._groups.recipe import Recipe, checked_ranks
from mpicoll._launch.signals import stop_was_requested, warn_once_if_unwatched
from mpicoll._trace.history import CallRecord
from mpicoll.errors import in_context, name_call
from mpicoll.work import Work

if TYPE_CHECKING:
    from mpi4py import MPI

Op = Literal["sum", "prod", "min", "max", "mean", "avg", "and", "or", "xor"]


class Group(ABC):
    """Ranks that make the same collective calls in the same order.

    Inputs are never changed, the result is returned, and `out=` says where to put it. Below, N is
    the group's size and S any shape. Each array call has a nonblocking twin with an `i` in front.
    """

    name: str
    rank: int
    size: int
    local_rank: int
    """This rank's place among the group's ranks on its node."""
    local_size: int
    world_ranks: tuple[int, ...]
    """Each member's rank in the whole job."""
    transport: str
    """What carries host arrays: "shm" or "mpi"."""
    _milestone: int
    """How far this rank has got. After a shrink, the furthest that any survivor had."""

    @property
    @abstractmethod
    def device(self) -> int | None:
        """The index of this rank's GPU, or None if it has none. Asking starts CUDA."""

    @property
    @abstractmethod
    def gpu_transport(self) -> str | None:
        """What carries collectives on GPU arrays: "nccl" or "mpi"; None until it has connected."""

    @property
    @abstractmethod
    def mpi_comm(self) -> MPI.Intracomm:
        """A communicator of the same ranks for other libraries. mpicoll sends nothing on it."""

    @property
    @abstractmethod
    def timeout(self) -> float | None:
        """Seconds that a call may take from when it is issued; None for no limit."""

    @timeout.setter
    @abstractmethod
    def timeout(self, seconds: float | None) -> None: ...

    @property
    @abstractmethod
    def label(self) -> str:
        """Must agree on all ranks at each collective. A step number exposes a skipped call."""

    @label.setter
    @abstractmethod
    def label(self, text: str) -> None: ...

    @abstractmethod
    def history(self) -> list[CallRecord]:
        """This rank's last 64 calls, oldest first. It does not communicate."""

    @abstractmethod
    def close(self) -> None:
        """Waits for this rank's pending work, and leaves the group. Idempotent."""

    @abstractmethod
    def abort(self) -> None:
        """Fails this rank's pending work, and breaks the group on all ranks."""

    @abstractmethod
    def _submit(self, call: Call) -> Work:
        """Starts a call without waiting for any peer."""

    @abstractmethod
    def _derive(self, recipe: Recipe) -> Group | None:
        """The new group, not yet under its name; None on a rank that is not in it."""

    @abstractmethod
    def _shrink(self) -> Group:
        """The survivors' group, not yet under its name."""

    @abstractmethod
    def _has_ended(self) -> bool:
        """Whether it is closed, or known here to be broken."""

    def _is_usable(self) -> bool:
        """The opposite of `_has_ended`, after reading any news of a break on another rank."""
        return not self._has_ended()

    def _cause(self) -> Cause | None:
        """Why it broke, if it is known here to have."""
        return None

    def _break(self, cause: Cause) -> None:
        """As `abort`, but blames whoever broke another group of the same ranks."""
        self.abort()

    def _run(self, call: Call) -> Any:
        return self._submit(call).wait()

    def _call(self, kind: Kind, x: Any, out: Any, op: Any, root: Any, /) -> Any:
        """The blocking fixed-size collectives. A group may replace this with a fast path."""
        return self._run(Call(kind, x, out, op, root))

    def _leave(self, error: BaseException) -> None:
        """Ends a `with` block that raised."""
        self.abort()

    def __enter__(self) -> Group:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._leave(error)

    def __repr__(self) -> str:
        return f"<Group {self.name!r}: rank {self.rank} of {self.size}, {self.transport}>"

    def _repr_html_(self) -> str:
        from mpicoll import _tables as tables  # slow to import

        fields = {
            "rank": self.rank,
            "size": self.size,
            "ranks in the world": tables.in_order(self.world_ranks),
            "ranks on this node": self.local_size,
            "transport": self.transport,
            "state": "ended" if self._has_ended() else "open",
        }
        return tables.record(f"Group {self.name!r}", fields)

    def connect(self) -> None:
        """Starts NCCL now, on all ranks, and not in the first collective on GPU arrays."""
        self._run(Call(Kind.CONNECT))

    def stop_requested(self) -> bool:
        """True on all ranks at the same call, once any has received SIGUSR1 or SIGTERM.

        It is a collective, and `mpicoll.watch_signals()` turns it on.
        """
        if self.rank == 0:
            warn_once_if_unwatched()
        return bool(self.allreduce(stop_was_requested(), op="or"))

    # New groups. Each starts with this one's timeout, transport option and GPU, and outlives it.

    def split(
        self, color: Hashable, *, key: float | None = None, name: str | None = None
    ) -> Group | None:
        """The ranks that pass the same color, ordered by `key`, then by rank. None for None."""
        return self._make(Recipe(Kind.SPLIT, name, color, key))

    def split_by_node(self, *, name: str | None = None) -> Group:
        """The ranks on this one's node."""
        return cast(Group, self._make(Recipe(Kind.SPLIT_BY_NODE, name)))

    def dup(self, *, name: str | None = None) -> Group:
        """The same ranks, with an order of calls of their own."""
        return cast(Group, self._make(Recipe(Kind.DUP, name)))

    def subgroup(self, ranks: Iterable[int], *, name: str | None = None) -> Group | None:
        """These ranks, in this order. Only they need to call; any other gets None at once."""
        try:
            members = checked_ranks(ranks, self.size)
        except (TypeError, ValueError) as error:
            raise in_context(error, name_call(str(Kind.SUBGROUP), self.name)) from None
        if self.rank not in members:
            return None
        return self._make(Recipe(Kind.SUBGROUP, name, ranks=members))

    def _make(self, recipe: Recipe) -> Group | None:
        group = self._derive(recipe)
        if group is not None and recipe.name is not None:
            names.register(group)
        return group

    def shrink(self) -> Group:
        """After a failure: the ranks that are left, in their old order and under this name.

        Every survivor calls it, and all get the same members. A rank that the others went on
        without gets GroupClosedError. If this group still works, the call breaks it.
        """
        successor = self._shrink()
        names.hand_over(self, successor)
        return successor

    # Reductions

    def allreduce(self, x: Any, *, op: Op = "sum", out: Any = None) -> Any:
        """S -> S: the ranks' arrays combined, with the same bits on every rank."""
        return self._call(ALLREDUCE, x, out, op, 0)

    def reduce(self, x: Any, *, op: Op = "sum", root: int = 0, out: Any = None) -> Any:
        """S -> S on the root, None elsewhere."""
        return self._call(REDUCE, x, out, op, root)

    def scan(self, x: Any, *, op: Op = "sum", out: Any = None) -> Any:
        """S -> S: the arrays of ranks 0 to this one, combined."""
        return self._call(SCAN, x, out, op, 0)

    def exscan(self, x: Any, *, op: Op = "sum", out: Any = None) -> Any:
        """S -> S: the arrays of the ranks before this one, combined. None on rank 0."""
        return self._call(EXSCAN, x, out, op, 0)

    def reduce_scatter(self, x: Any, *, op: Op = "sum", out: Any = None) -> Any:
        """(N, *S) -> S: rank r gets every rank's `x[r]`, combined."""
        return self._call(REDUCE_SCATTER, x, out, op, 0)

    def allreduce_many(self, arrays: Any, *, op: Op = "sum", out: Any = None) -> Any:
        """A list or dict of arrays of any dtypes and shapes -> the same, each as `allreduce`."""
        return self._run(Call(Kind.ALLREDUCE_MANY, arrays, out, op))

    # Moves

    def broadcast(self, x: Any = None, *, root: int = 0, out: Any = None) -> Any:
        """S on the root -> S. Elsewhere `x` is only compared: pass `out=x` to fill it."""
        return self._call(BROADCAST, x, out, None, root)

    def broadcast_many(self, arrays: Any = None, *, root: int = 0, out: Any = None) -> Any:
        """A list or dict of arrays on the root -> the same, each as `broadcast`."""
        return self._run(Call(Kind.BROADCAST_MANY, arrays, out, root=root))

    def gather(self, x: Any, *, root: int = 0, out: Any = None) -> Any:
        """S -> (N, *S) on the root, None elsewhere."""
        return self._call(GATHER, x, out, None, root)

    def allgather(self, x: Any, *, out: Any = None) -> Any:
        """S -> (N, *S)."""
        return self._call(ALLGATHER, x, out, None, 0)

    def scatter(self, x: Any = None, *, root: int = 0, out: Any = None) -> Any:
        """(N, *S) on the root -> S. Elsewhere `x` is not read."""
        return self._call(SCATTER, x, out, None, root)

    def alltoall(self, x: Any, *, out: Any = None) -> Any:
        """(N, *S) -> (N, *S): piece r of the result is rank r's piece for this rank."""
        return self._call(ALLTOALL, x, out, None, 0)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._call(BARRIER, None, None, None, 0)

    # Uneven pieces

    def gatherv(
        self, x: Any, *, root: int = 0, out: Any = None, return_counts: bool = False
    ) -> Any:
        """(k, *S), k by rank -> all joined along axis 0 on the root, None elsewhere."""
        return self._run(Call(Kind.GATHERV, x, out, root=root, with_details=return_counts))

    def allgatherv(self, x: Any, *, out: Any = None, return_counts: bool = False) -> Any:
        """(k, *S), k by rank -> all joined along axis 0; with `return_counts`, also each k."""
        return self._run(Call(Kind.ALLGATHERV, x, out, with_details=return_counts))

    def scatterv(self, x: Any = None, *, root: int = 0, counts: Any = None, out: Any = None) -> Any:
        """(K, *S) on the root, split by `counts` or as `np.array_split`; or N pieces -> (k, *S)."""
        return self._run(Call(Kind.SCATTERV, x, out, root=root, counts=counts))

    def alltoallv(self, pieces: Any, *, out: Any = None) -> Any:
        """N arrays (k, *S), one for each rank -> a list of N arrays, one from each rank."""
        return self._run(Call(Kind.ALLTOALLV, pieces, out))

    # Point to point

    def send(self, x: Any, dst: int, *, tag: int = 0) -> None:
        """Sends an array with its dtype and shape. May wait for the receive."""
        self._run(Call(Kind.SEND, x, dst=dst, tag=tag))

    def recv(
        self, src: int | Source, *, tag: int = 0, out: Any = None, return_source: bool = False
    ) -> Any:
        """The next array from `src` with this tag; with `return_source`, also its sender."""
        return self._run(Call(Kind.RECV, out=out, src=src, tag=tag, with_details=return_source))

    def sendrecv(
        self, x: Any, dst: int | None, src: int | Source | None, *, tag: int = 0, out: Any = None
    ) -> Any:
        """Sends and receives at once, so that a ring cannot deadlock. None skips that half."""
        return self._run(Call(Kind.SENDRECV, x, out, dst=dst, src=src, tag=tag))

    # Anything that pickles

    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any:
        """The root's object."""
        return self._run(Call(Kind.BROADCAST_OBJECT, obj, root=root))

    def gather_object(self, obj: Any, *, root: int = 0) -> Any:
        """A list of the objects by rank on the root, None elsewhere."""
        return self._run(Call(Kind.GATHER_OBJECT, obj, root=root))

    def allgather_object(self, obj: Any) -> list[Any]:
        """A list of the objects by rank."""
        objects: list[Any] = self._run(Call(Kind.ALLGATHER_OBJECT, obj))
        return objects

    def scatter_object(self, obj: Sequence[Any] | None = None, *, root: int = 0) -> Any:
        """This rank's item of the root's N objects."""
        return self._run(Call(Kind.SCATTER_OBJECT, obj, root=root))

    def send_object(self, obj: Any, dst: int, *, tag: int = 0) -> None:
        """Sends an object, for `recv_object`."""
        self._run(Call(Kind.SEND_OBJECT, obj, dst=dst, tag=tag))

    def recv_object(self, src: int | Source, *, tag: int = 0, return_source: bool = False) -> Any:
        """The next object from `src` with this tag; with `return_source`, also its sender."""
        return self._run(Call(Kind.RECV_OBJECT, src=src, tag=tag, with_details=return_source))

    # Nonblocking twins

    def iallreduce(self, x: Any, *, op: Op = "sum", out: Any = None) -> Work:
        return self._submit(Call(ALLREDUCE, x, out, op))

    def ireduce(self, x: Any, *, op: Op = "sum", root: int = 0, out: Any = None) -> Work:
        return self._submit(Call(REDUCE, x, out, op, root))

    def iscan(self, x: Any, *, op: Op = "sum", out: Any = None) -> Work:
        return self._submit(Call(SCAN, x, out, op))

    def iexscan(self, x: Any, *, op: Op = "sum", out: Any = None) -> Work:
        return self._submit(Call(EXSCAN, x, out, op))

    def ireduce_scatter(self, x: Any, *, op: Op = "sum", out: Any = None) -> Work:
        return self._submit(Call(REDUCE_SCATTER, x, out, op))

    def iallreduce_many(self, arrays: Any, *, op: Op = "sum", out: Any = None) -> Work:
        return self._submit(Call(Kind.ALLREDUCE_MANY, arrays, out, op))

    def ibroadcast_many(self, arrays: Any = None, *, root: int = 0, out: Any = None) -> Work:
        return self._submit(Call(Kind.BROADCAST_MANY, arrays, out, root=root))

    def ibroadcast(self, x: Any = None, *, root: int = 0, out: Any = None) -> Work:
        return self._submit(Call(BROADCAST, x, out, root=root))

    def igather(self, x: Any, *, root: int = 0, out: Any = None) -> Work:
        return self._submit(Call(GATHER, x, out, root=root))

    def iallgather(self, x: Any, *, out: Any = None) -> Work:
        return self._submit(Call(ALLGATHER, x, out))

    def iscatter(self, x: Any = None, *, root: int = 0, out: Any = None) -> Work:
        return self._submit(Call(SCATTER, x, out, root=root))

    def ialltoall(self, x: Any, *, out: Any = None) -> Work:
        return self._submit(Call(ALLTOALL, x, out))

    def ibarrier(self) -> Work:
        return self._submit(Call(BARRIER))

    def igatherv(
        self, x: Any, *, root: int = 0, out: Any = None, return_counts: bool = False
    ) -> Work:
        return self._submit(Call(Kind.GATHERV, x, out, root=root, with_details=return_counts))

    def iallgatherv(self, x: Any, *, out: Any = None, return_counts: bool = False) -> Work:
        return self._submit(Call(Kind.ALLGATHERV, x, out, with_details=return_counts))

    def iscatterv(
        self, x: Any = None, *, root: int = 0, counts: Any = None, out: Any = None
    ) -> Work:
        return self._submit(Call(Kind.SCATTERV, x, out, root=root, counts=counts))

    def ialltoallv(self, pieces: Any, *, out: Any = None) -> Work:
        return self._submit(Call(Kind.ALLTOALLV, pieces, out))

    def isend(self, x: Any, dst: int, *, tag: int = 0) -> Work:
        return self._submit(Call(Kind.SEND, x, dst=dst, tag=tag))

    def irecv(
        self, src: int | Source, *, tag: int = 0, out: Any = None, return_source: bool = False
    ) -> Work:
        return self._submit(Call(Kind.RECV, out=out, src=src, tag=tag, with_details=return_source))

    def isendrecv(
        self, x: Any, dst: int | None, src: int | Source | None, *, tag: int = 0, out: Any = None
    ) -> Work:
        return self._submit(Call(Kind.SENDRECV, x, out, dst=dst, src=src, tag=tag))
