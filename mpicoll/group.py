"""The public interface of a group of ranks."""

# The engine's results are untyped, and a cast would cost each call a tenth of its time.
# mypy: no-warn-return-any

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast, overload

from mpicoll._calls import names
from mpicoll._calls.messages import Status
from mpicoll._calls.recipe import Recipe, checked_ranks, is_undefined
from mpicoll._engine.call import (
    ALLGATHER,
    ALLGATHER_OBJECT,
    ALLGATHERV,
    ALLREDUCE,
    ALLREDUCE_MANY,
    ALLTOALL,
    ALLTOALLV,
    ANY_SOURCE,
    BARRIER,
    BROADCAST,
    BROADCAST_MANY,
    BROADCAST_OBJECT,
    EXCHANGE,
    EXSCAN,
    GATHER,
    GATHER_OBJECT,
    GATHERV,
    PROBE,
    RECV,
    RECV_OBJECT,
    REDISTRIBUTE,
    REDUCE,
    REDUCE_SCATTER,
    SCAN,
    SCATTER,
    SCATTER_OBJECT,
    SCATTERV,
    SEND,
    SEND_OBJECT,
    SENDRECV,
    Kind,
    Source,
    Tag,
)
from mpicoll._engine.frameless import frameless
from mpicoll._faults import repeats
from mpicoll._faults.cause import Cause
from mpicoll._launch.signals import stop_was_requested, warn_once_if_unwatched
from mpicoll._trace.history import CallRecord
from mpicoll.errors import in_context, name_call
from mpicoll.grid import Grid
from mpicoll.work import Work

if TYPE_CHECKING:
    import numpy as np
    from mpi4py import MPI
    from numpy.typing import DTypeLike, NDArray
    from typing_extensions import TypeVar

    class _Array(Protocol):
        def __dlpack_device__(self) -> Any: ...

    # An array in gives one of its kind out. Anything else gives what NumPy makes of it.
    A = TypeVar("A", bound=_Array, default=Any)
    Values = complex | str | bytes | np.generic | Sequence[Any]

Op = Literal["sum", "prod", "min", "max", "mean", "avg", "and", "or", "xor"] | Callable[..., Any]
RankOp = Literal["argmin", "argmax"]


class Group(ABC):
    """Ranks that make the same collective calls in the same order.

    Inputs are never changed, the result is returned, and `out=` says where to put it. Below, N is
    the group's size and S any shape. Each array call has a nonblocking twin with an `i` in front.

    Ranks compare each collective, its label, and the arguments that its docstring names. If they
    differ, all get MismatchError and nothing is written. Where pieces are joined, strings take the
    widest rank's width, and a piece with no rows takes the others' dtype and row shape.

    An op is a name, or any associative `f(a, b)` on whole arrays, which is folded in rank order.
    Ranks compare its name. If it raises, that rank gets the error and the others PeerError.

    A value that an array cannot hold as it is, such as one with units or a mask, is a TypeError. A
    reduction of Python's ints is exact, or OverflowError on every rank; NumPy's integers wrap.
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
    """What carries host arrays: "shm", or "mpi" if that carries any of them."""
    _milestone: int
    """How far this rank has got. After a shrink, the furthest that any survivor had."""
    _is_ahead = False
    """Whether a collective succeeded here but not on every survivor of a shrink, until level."""
    _guard: object = None
    # Each takes the fields of a Call. The second starts it without waiting for any peer.
    _run: Callable[..., Any]
    _submit: Callable[..., Work]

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
        self._run(Kind.CONNECT)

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
        """The ranks that pass the same color, ordered by `key`, then by rank.

        A rank that passes None or `MPI.UNDEFINED` stays out, and gets None.
        """
        return self._make(Recipe(Kind.SPLIT, name, None if is_undefined(color) else color, key))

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
        if group is not None:
            repeats.pass_on(self, group)
            if recipe.name is not None:
                names.register(group)
        return group

    def shrink(self) -> Group:
        """After a failure: the ranks that are left, in their old order and under this name.

        Every survivor calls it, and all get the same members. A rank that the others went on
        without gets GroupClosedError. If this group still works, the call breaks it.

        Survivors may be at different calls. If they then repeat those, all get MismatchError.
        """
        successor: Group = repeats.shrink(self)
        names.hand_over(self, successor)
        return successor

    # Reductions

    @frameless
    def allreduce(self, x: A | Values, *, op: Op | RankOp = "sum", out: Any = None) -> A:
        """S -> S: the ranks' arrays combined, with the same bits on every rank.

        Ranks agree on dtype, shape and op. "argmin" and "argmax" give ranks, as int64.
        """
        return self._run(ALLREDUCE, x, out, op)

    @frameless
    def reduce(
        self, x: A | Values, *, op: Op | RankOp = "sum", root: int = 0, out: Any = None
    ) -> A | None:
        """S -> S: the ranks' arrays combined on the root, None elsewhere.

        Ranks agree on dtype, shape, op and root.
        """
        return self._run(REDUCE, x, out, op, root)

    @frameless
    def scan(self, x: A | Values, *, op: Op = "sum", out: Any = None) -> A:
        """S -> S: the arrays of ranks 0 to this one, combined.

        Ranks agree on dtype, shape and op.
        """
        return self._run(SCAN, x, out, op)

    @overload
    def exscan(
        self, x: A | Values, initial: None = None, *, op: Op = "sum", out: Any = None
    ) -> A | None: ...
    @overload
    def exscan(
        self, x: A | Values, initial: Values | _Array, *, op: Op = "sum", out: Any = None
    ) -> A: ...
    @frameless
    def exscan(self, x: Any, initial: Any = None, *, op: Op = "sum", out: Any = None) -> Any:
        """S -> S: `initial` and the arrays of the ranks before this one, combined.

        Ranks agree on dtype, shape, op and `initial`. Without that, rank 0 gets None.
        """
        return self._run(EXSCAN, x, out, op, 0, initial)

    @frameless
    def reduce_scatter(self, x: A | Values, *, op: Op = "sum", out: Any = None) -> A:
        """(N, *S) -> S: rank r gets every rank's `x[r]`, combined.

        Ranks agree on dtype, shape and op.
        """
        return self._run(REDUCE_SCATTER, x, out, op)

    @frameless
    def allreduce_many(self, arrays: Any, *, op: Op = "sum", out: Any = None) -> Any:
        """Arrays in lists, tuples and dicts at any depth -> the same, each as `allreduce`.

        Ranks agree on op, the nesting, the lengths or keys, and each entry's dtype and shape.
        """
        return self._run(ALLREDUCE_MANY, arrays, out, op)

    @frameless
    def fsum(self, x: Any, axis: int | None = None, *, out: Any = None) -> Any:
        """The correctly rounded sum of all ranks' elements, or with `axis=0` rows, as float64.

        Its bits do not depend on the number of ranks or on the split. Ranks agree on axis; and
        those that have values on dtype, and on the shape of a row.
        """
        return self._run(Kind.FSUM, x, out, None, 0, axis)

    # Moves

    @frameless
    def broadcast(self, x: A | Values | None = None, *, root: int = 0, out: Any = None) -> A:
        """S on the root -> S. Elsewhere `x` is only compared: pass `out=x` to fill it.

        Ranks agree on root, and on the dtype and shape of any `x` or `out` that they pass.
        """
        return self._run(BROADCAST, x, out, None, root)

    @frameless
    def broadcast_many(self, arrays: Any = None, *, root: int = 0, out: Any = None) -> Any:
        """Arrays in nested lists, tuples and dicts on the root -> the same, each as `broadcast`.

        Ranks agree on root, and on the nesting, keys, dtypes and shapes of what they pass.
        """
        return self._run(BROADCAST_MANY, arrays, out, None, root)

    @frameless
    def gather(self, x: A | Values, *, root: int = 0, out: Any = None) -> A | None:
        """S -> (N, *S) on the root, None elsewhere.

        Ranks agree on dtype, shape and root.
        """
        return self._run(GATHER, x, out, None, root)

    @frameless
    def allgather(self, x: A | Values, *, out: Any = None) -> A:
        """S -> (N, *S): the ranks' arrays, stacked.

        Ranks agree on dtype and shape.
        """
        return self._run(ALLGATHER, x, out)

    @frameless
    def scatter(self, x: A | Values | None = None, *, root: int = 0, out: Any = None) -> A:
        """(N, *S) on the root -> S. Elsewhere `x` is not read.

        Ranks agree on root, and on the dtype and shape of any `out` that they pass.
        """
        return self._run(SCATTER, x, out, None, root)

    @frameless
    def alltoall(self, x: A | Values, *, out: Any = None) -> A:
        """(N, *S) -> (N, *S): piece r of the result is rank r's piece for this rank.

        Ranks agree on dtype and shape.
        """
        return self._run(ALLTOALL, x, out)

    @frameless
    def barrier(self) -> None:
        """Ends once every rank has called it.

        Ranks agree on the call and the label, as in every collective.
        """
        return self._run(BARRIER)

    # Uneven pieces

    @overload
    def gatherv(
        self,
        x: A | Values,
        *,
        root: int = 0,
        axis: int = 0,
        out: Any = None,
        return_counts: Literal[False] = False,
    ) -> A | None: ...
    @overload
    def gatherv(
        self, x: Any, *, root: int = 0, axis: int = 0, out: Any = None, return_counts: bool
    ) -> Any: ...
    @frameless
    def gatherv(
        self, x: Any, *, root: int = 0, axis: int = 0, out: Any = None, return_counts: bool = False
    ) -> Any:
        """(k, *S), k by rank -> all joined on the root, None elsewhere. k stands at `axis`.

        Ranks agree on root and axis, and those with rows on dtype and S. With `return_counts`, the
        root also gets each k.
        """
        return self._run(GATHERV, x, out, None, root, None, None, None, 0, return_counts, axis)

    @overload
    def allgatherv(
        self,
        x: A | Values,
        *,
        axis: int = 0,
        out: Any = None,
        return_counts: Literal[False] = False,
    ) -> A: ...
    @overload
    def allgatherv(self, x: Any, *, axis: int = 0, out: Any = None, return_counts: bool) -> Any: ...
    @frameless
    def allgatherv(
        self, x: Any, *, axis: int = 0, out: Any = None, return_counts: bool = False
    ) -> Any:
        """(k, *S), k by rank -> all joined. k stands at `axis`.

        Ranks agree on axis, and those with rows on dtype and S. With `return_counts`, they also get
        each k.
        """
        return self._run(ALLGATHERV, x, out, None, 0, None, None, None, 0, return_counts, axis)

    @frameless
    def scatterv(
        self,
        x: A | Values | None = None,
        *,
        root: int = 0,
        counts: Any = None,
        axis: int = 0,
        out: Any = None,
    ) -> A:
        """(K, *S) on the root, split by `counts` or as `np.array_split`; or N pieces -> (k, *S).

        K and k stand at `axis`. Ranks agree on root and axis. Each `out` has to fit its piece.
        """
        return self._run(SCATTERV, x, out, None, root, counts, None, None, 0, False, axis)

    @frameless
    def alltoallv(self, pieces: Sequence[A | Values] | A, *, out: Any = None) -> list[A]:
        """N arrays (k, *S), one for each rank -> a list of N arrays, one from each rank.

        Pieces that have rows agree on dtype and S.
        """
        return self._run(ALLTOALLV, pieces, out)

    @frameless
    def redistribute(
        self, x: A | Values, from_axis: int, to_axis: int, *, counts: Any = None, out: Any = None
    ) -> A:
        """This rank's block of an array that is split along `from_axis` -> that along `to_axis`.

        The new blocks have the lengths `counts`, or those of `np.array_split`. Equal axes
        rebalance. Ranks agree on both axes and counts, and those with rows on dtype and on their
        shape but for `from_axis`.
        """
        return self._run(REDISTRIBUTE, x, out, None, 0, counts, to_axis, None, 0, False, from_axis)

    @overload
    def exchange(
        self, rows: A, dst: Any, *, out: Any = None, return_counts: Literal[False] = False
    ) -> A: ...
    @overload
    def exchange(
        self, rows: Any, dst: Any, *, out: Any = None, return_counts: bool = False
    ) -> Any: ...
    @frameless
    def exchange(self, rows: Any, dst: Any, *, out: Any = None, return_counts: bool = False) -> Any:
        """Row i goes to rank `dst[i]` -> the rows that came here, by sender and then in order.

        `rows` is an array (k, *S), or a dict or tuple of arrays of one length. Ranks agree on its
        keys, and those with rows on each dtype and S. With `return_counts`, they also get how many
        came from each rank.
        """
        return self._run(EXCHANGE, rows, out, None, 0, None, dst, None, 0, return_counts)

    # One copy for each node

    def broadcast_shared(self, x: Any = None, *, root: int = 0) -> NDArray[Any]:
        """S on the root -> S: a read-only NumPy array, whose memory the ranks of a node share.

        Ranks agree on root, and on the dtype and shape of any `x` that they pass. If it does not
        fit on some node, all get MemoryError. The memory goes back with its last view.
        """
        return self._run(Kind.BROADCAST_SHARED, x, None, None, root)

    def ibroadcast_shared(self, x: Any = None, *, root: int = 0) -> Work[NDArray[Any]]:
        """S on the root -> S: a read-only NumPy array, whose memory the ranks of a node share.

        Ranks agree on root, and on the dtype and shape of any `x` that they pass.

        As `broadcast_shared`, but it returns at once. `wait()` gives the result or the error.
        Leave the input alone until then.
        """
        return self._submit(Kind.BROADCAST_SHARED, x, None, None, root)

    def zeros_shared(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
        """A writable NumPy array of zeros for each node, which the node's ranks share.

        Ranks agree on shape and dtype. What a rank writes before a `barrier`, the others on its
        node read after it. Otherwise as `broadcast_shared`.
        """
        return self._run(Kind.ZEROS_SHARED, (shape, dtype))

    # Blocks of an array

    def grid(
        self,
        shape: int | Sequence[int],
        *,
        dims: Sequence[int] | None = None,
        periodic: bool | Sequence[bool] = False,
    ) -> Grid[Group]:
        """Splits an array of this shape into one block for each rank.

        `dims` fixes the number of ranks along each axis. Where it has 0, the blocks get the least
        surface. Ranks agree on shape, dims and periodic.
        """
        return Grid(self, shape, dims, periodic)

    # Point to point

    @frameless
    def send(self, x: Any, dst: int | None, *, tag: int = 0) -> None:
        """Sends an array with its dtype and shape. It may wait for the receive.

        Messages keep their order for each destination and tag. None for `dst` skips the call.
        """
        return self._run(SEND, x, None, None, 0, None, dst, None, tag)

    @overload
    def recv(
        self,
        src: int | Source | None,
        *,
        tag: int | Tag = 0,
        out: A | None = None,
        return_source: Literal[False] = False,
    ) -> A: ...
    @overload
    def recv(
        self, src: int | Source | None, *, tag: int | Tag = 0, out: Any = None, return_source: bool
    ) -> Any: ...
    @frameless
    def recv(
        self,
        src: int | Source | None,
        *,
        tag: int | Tag = 0,
        out: Any = None,
        return_source: bool = False,
    ) -> Any:
        """The next array from `src` with this tag; with `return_source`, also its sender.

        An `out` of another dtype or shape is a MismatchError, and the message is consumed. None
        for `src` skips the call, whose result is then None.
        """
        return self._run(RECV, None, out, None, 0, None, None, src, tag, return_source)

    @frameless
    def sendrecv(
        self,
        x: A | Values | None,
        dst: int | None,
        src: int | Source | None,
        *,
        tag: int = 0,
        out: Any = None,
    ) -> A:
        """Sends and receives at once, so that a ring cannot deadlock. None skips that half.

        An `out` of another dtype or shape is a MismatchError, and the message is consumed.
        """
        return self._run(SENDRECV, x, out, None, 0, None, dst, src, tag)

    @overload
    def probe(
        self, src: int | Source = ANY_SOURCE, tag: int | Tag = 0, *, timeout: None = None
    ) -> Status: ...
    @overload
    def probe(
        self,
        src: int | Source | None = ANY_SOURCE,
        tag: int | Tag = 0,
        *,
        timeout: float | None = None,
    ) -> Status | None: ...
    @frameless
    def probe(
        self,
        src: int | Source | None = ANY_SOURCE,
        tag: int | Tag = 0,
        *,
        timeout: float | None = None,
    ) -> Status | None:
        """The sender, tag, dtype and shape of the message that a receive would take. It stays.

        With `timeout`, in place of the group's, the result is None once that has passed; 0 polls.
        None for `src` skips the call.
        """
        return self._run(PROBE, timeout, None, None, 0, None, None, src, tag)

    # Anything that pickles

    @frameless
    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any:
        """The root's object. Ranks agree on root."""
        return self._run(BROADCAST_OBJECT, obj, None, None, root)

    @frameless
    def gather_object(self, obj: Any, *, root: int = 0) -> Any:
        """A list of the objects by rank on the root, None elsewhere. Ranks agree on root."""
        return self._run(GATHER_OBJECT, obj, None, None, root)

    @frameless
    def allgather_object(self, obj: Any) -> list[Any]:
        """A list of the objects by rank. They may be of any types."""
        return self._run(ALLGATHER_OBJECT, obj)

    @frameless
    def allreduce_object(self, obj: Any, op: Callable[[Any, Any], Any] = operator.add) -> Any:
        """The ranks' objects, folded in rank order by the associative `op(a, b)`.

        Ranks agree on its name. If it raises, that rank gets the error and the others PeerError.
        """
        return self._run(Kind.ALLREDUCE_OBJECT, obj, None, op)

    @frameless
    def scatter_object(self, obj: Sequence[Any] | None = None, *, root: int = 0) -> Any:
        """This rank's item of the root's N objects. Ranks agree on root."""
        return self._run(SCATTER_OBJECT, obj, None, None, root)

    @frameless
    def send_object(self, obj: Any, dst: int | None, *, tag: int = 0) -> None:
        """Sends an object, which only `recv_object` takes. It may wait for the receive.

        None for `dst` skips the call.
        """
        return self._run(SEND_OBJECT, obj, None, None, 0, None, dst, None, tag)

    @frameless
    def recv_object(
        self, src: int | Source | None, *, tag: int | Tag = 0, return_source: bool = False
    ) -> Any:
        """The next object from `src` with this tag; with `return_source`, also its sender.

        None for `src` skips the call, whose result is then None.
        """
        return self._run(RECV_OBJECT, None, None, None, 0, None, None, src, tag, return_source)

    # Nonblocking twins

    @frameless
    def iallreduce(self, x: A | Values, *, op: Op | RankOp = "sum", out: Any = None) -> Work[A]:
        """S -> S: the ranks' arrays combined, with the same bits on every rank.

        Ranks agree on dtype, shape and op.

        As `allreduce`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(ALLREDUCE, x, out, op)

    @frameless
    def ireduce(
        self, x: A | Values, *, op: Op | RankOp = "sum", root: int = 0, out: Any = None
    ) -> Work[A | None]:
        """S -> S: the ranks' arrays combined on the root, None elsewhere.

        Ranks agree on dtype, shape, op and root.

        As `reduce`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(REDUCE, x, out, op, root)

    @frameless
    def iscan(self, x: A | Values, *, op: Op = "sum", out: Any = None) -> Work[A]:
        """S -> S: the arrays of ranks 0 to this one, combined.

        Ranks agree on dtype, shape and op.

        As `scan`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(SCAN, x, out, op)

    @overload
    def iexscan(
        self, x: A | Values, initial: None = None, *, op: Op = "sum", out: Any = None
    ) -> Work[A | None]: ...
    @overload
    def iexscan(
        self, x: A | Values, initial: Values | _Array, *, op: Op = "sum", out: Any = None
    ) -> Work[A]: ...
    @frameless
    def iexscan(self, x: Any, initial: Any = None, *, op: Op = "sum", out: Any = None) -> Work[Any]:
        """S -> S: `initial` and the arrays of the ranks before this one, combined.

        Ranks agree on dtype, shape, op and `initial`. Without that, rank 0 gets None.

        As `exscan`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(EXSCAN, x, out, op, 0, initial)

    @frameless
    def ireduce_scatter(self, x: A | Values, *, op: Op = "sum", out: Any = None) -> Work[A]:
        """(N, *S) -> S: rank r gets every rank's `x[r]`, combined.

        Ranks agree on dtype, shape and op.

        As `reduce_scatter`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(REDUCE_SCATTER, x, out, op)

    @frameless
    def iallreduce_many(self, arrays: Any, *, op: Op = "sum", out: Any = None) -> Work[Any]:
        """Arrays in lists, tuples and dicts at any depth -> the same, each as `allreduce`.

        Ranks agree on op, the nesting, the lengths or keys, and each entry's dtype and shape.

        As `allreduce_many`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(ALLREDUCE_MANY, arrays, out, op)

    @frameless
    def ifsum(self, x: Any, axis: int | None = None, *, out: Any = None) -> Work[Any]:
        """The correctly rounded sum of all ranks' elements, or with `axis=0` rows, as float64.

        Its bits do not depend on the number of ranks or on the split. Ranks agree on axis; and
        those that have values on dtype, and on the shape of a row.

        As `fsum`, but it waits for no peer. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(Kind.FSUM, x, out, None, 0, axis)

    @frameless
    def ibroadcast(self, x: A | Values | None = None, *, root: int = 0, out: Any = None) -> Work[A]:
        """S on the root -> S. Elsewhere `x` is only compared: pass `out=x` to fill it.

        Ranks agree on root, and on the dtype and shape of any `x` or `out` that they pass.

        As `broadcast`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(BROADCAST, x, out, None, root)

    @frameless
    def ibroadcast_many(self, arrays: Any = None, *, root: int = 0, out: Any = None) -> Work[Any]:
        """Arrays in nested lists, tuples and dicts on the root -> the same, each as `broadcast`.

        Ranks agree on root, and on the nesting, keys, dtypes and shapes of what they pass.

        As `broadcast_many`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(BROADCAST_MANY, arrays, out, None, root)

    @frameless
    def igather(self, x: A | Values, *, root: int = 0, out: Any = None) -> Work[A | None]:
        """S -> (N, *S) on the root, None elsewhere.

        Ranks agree on dtype, shape and root.

        As `gather`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(GATHER, x, out, None, root)

    @frameless
    def iallgather(self, x: A | Values, *, out: Any = None) -> Work[A]:
        """S -> (N, *S): the ranks' arrays, stacked.

        Ranks agree on dtype and shape.

        As `allgather`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(ALLGATHER, x, out)

    @frameless
    def iscatter(self, x: A | Values | None = None, *, root: int = 0, out: Any = None) -> Work[A]:
        """(N, *S) on the root -> S. Elsewhere `x` is not read.

        Ranks agree on root, and on the dtype and shape of any `out` that they pass.

        As `scatter`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(SCATTER, x, out, None, root)

    @frameless
    def ialltoall(self, x: A | Values, *, out: Any = None) -> Work[A]:
        """(N, *S) -> (N, *S): piece r of the result is rank r's piece for this rank.

        Ranks agree on dtype and shape.

        As `alltoall`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(ALLTOALL, x, out)

    @frameless
    def ibarrier(self) -> Work[None]:
        """Ends once every rank has called it.

        Ranks agree on the call and the label, as in every collective.

        As `barrier`, but it returns at once. `wait()` gives the result or the error.
        """
        return self._submit(BARRIER)

    @overload
    def igatherv(
        self,
        x: A | Values,
        *,
        root: int = 0,
        axis: int = 0,
        out: Any = None,
        return_counts: Literal[False] = False,
    ) -> Work[A | None]: ...
    @overload
    def igatherv(
        self, x: Any, *, root: int = 0, axis: int = 0, out: Any = None, return_counts: bool
    ) -> Work[Any]: ...
    @frameless
    def igatherv(
        self, x: Any, *, root: int = 0, axis: int = 0, out: Any = None, return_counts: bool = False
    ) -> Work[Any]:
        """(k, *S), k by rank -> all joined on the root, None elsewhere. k stands at `axis`.

        Ranks agree on root and axis, and those with rows on dtype and S. With `return_counts`, the
        root also gets each k.

        As `gatherv`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(GATHERV, x, out, None, root, None, None, None, 0, return_counts, axis)

    @overload
    def iallgatherv(
        self,
        x: A | Values,
        *,
        axis: int = 0,
        out: Any = None,
        return_counts: Literal[False] = False,
    ) -> Work[A]: ...
    @overload
    def iallgatherv(
        self, x: Any, *, axis: int = 0, out: Any = None, return_counts: bool
    ) -> Work[Any]: ...
    @frameless
    def iallgatherv(
        self, x: Any, *, axis: int = 0, out: Any = None, return_counts: bool = False
    ) -> Work[Any]:
        """(k, *S), k by rank -> all joined. k stands at `axis`.

        Ranks agree on axis, and those with rows on dtype and S. With `return_counts`, they also get
        each k.

        As `allgatherv`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(ALLGATHERV, x, out, None, 0, None, None, None, 0, return_counts, axis)

    @frameless
    def iscatterv(
        self,
        x: A | Values | None = None,
        *,
        root: int = 0,
        counts: Any = None,
        axis: int = 0,
        out: Any = None,
    ) -> Work[A]:
        """(K, *S) on the root, split by `counts` or as `np.array_split`; or N pieces -> (k, *S).

        K and k stand at `axis`. Ranks agree on root and axis. Each `out` has to fit its piece.

        As `scatterv`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(SCATTERV, x, out, None, root, counts, None, None, 0, False, axis)

    @frameless
    def ialltoallv(self, pieces: Sequence[A | Values] | A, *, out: Any = None) -> Work[list[A]]:
        """N arrays (k, *S), one for each rank -> a list of N arrays, one from each rank.

        Pieces that have rows agree on dtype and S.

        As `alltoallv`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(ALLTOALLV, pieces, out)

    @frameless
    def iredistribute(
        self, x: A | Values, from_axis: int, to_axis: int, *, counts: Any = None, out: Any = None
    ) -> Work[A]:
        """This rank's block of an array that is split along `from_axis` -> that along `to_axis`.

        The new blocks have the lengths `counts`, or those of `np.array_split`. Equal axes
        rebalance. Ranks agree on both axes and counts, and those with rows on dtype and on their
        shape but for `from_axis`.

        As `redistribute`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(
            REDISTRIBUTE, x, out, None, 0, counts, to_axis, None, 0, False, from_axis
        )

    @overload
    def iexchange(
        self, rows: A, dst: Any, *, out: Any = None, return_counts: Literal[False] = False
    ) -> Work[A]: ...
    @overload
    def iexchange(
        self, rows: Any, dst: Any, *, out: Any = None, return_counts: bool = False
    ) -> Work[Any]: ...
    @frameless
    def iexchange(
        self, rows: Any, dst: Any, *, out: Any = None, return_counts: bool = False
    ) -> Work[Any]:
        """Row i goes to rank `dst[i]` -> the rows that came here, by sender and then in order.

        `rows` is an array (k, *S), or a dict or tuple of arrays of one length. Ranks agree on its
        keys, and those with rows on each dtype and S. With `return_counts`, they also get how many
        came from each rank.

        As `exchange`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(EXCHANGE, rows, out, None, 0, None, dst, None, 0, return_counts)

    @frameless
    def isend(self, x: Any, dst: int | None, *, tag: int = 0) -> Work[None]:
        """Sends an array with its dtype and shape. It may wait for the receive.

        Messages keep their order for each destination and tag. None for `dst` skips the call.

        As `send`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(SEND, x, None, None, 0, None, dst, None, tag)

    @overload
    def irecv(
        self,
        src: int | Source | None,
        *,
        tag: int | Tag = 0,
        out: A | None = None,
        return_source: Literal[False] = False,
    ) -> Work[A]: ...
    @overload
    def irecv(
        self, src: int | Source | None, *, tag: int | Tag = 0, out: Any = None, return_source: bool
    ) -> Work[Any]: ...
    @frameless
    def irecv(
        self,
        src: int | Source | None,
        *,
        tag: int | Tag = 0,
        out: Any = None,
        return_source: bool = False,
    ) -> Work[Any]:
        """The next array from `src` with this tag; with `return_source`, also its sender.

        An `out` of another dtype or shape is a MismatchError, and the message is consumed. None
        for `src` skips the call, whose result is then None.

        As `recv`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(RECV, None, out, None, 0, None, None, src, tag, return_source)

    @frameless
    def isendrecv(
        self,
        x: A | Values | None,
        dst: int | None,
        src: int | Source | None,
        *,
        tag: int = 0,
        out: Any = None,
    ) -> Work[A]:
        """Sends and receives at once, so that a ring cannot deadlock. None skips that half.

        An `out` of another dtype or shape is a MismatchError, and the message is consumed.

        As `sendrecv`, but it returns at once. `wait()` gives the result or the error.
        Leave the input and `out` alone until then.
        """
        return self._submit(SENDRECV, x, out, None, 0, None, dst, src, tag)

    @frameless
    def isend_object(self, obj: Any, dst: int | None, *, tag: int = 0) -> Work[None]:
        """As `send_object`, but it returns at once. The object is pickled now, so it may change."""
        return self._submit(SEND_OBJECT, obj, None, None, 0, None, dst, None, tag)

    @frameless
    def irecv_object(
        self, src: int | Source | None, *, tag: int | Tag = 0, return_source: bool = False
    ) -> Work[Any]:
        """As `recv_object`, but it returns at once. `wait()` gives the result or the error."""
        return self._submit(RECV_OBJECT, None, None, None, 0, None, None, src, tag, return_source)
