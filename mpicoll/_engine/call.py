"""A call as its caller made it."""

from __future__ import annotations

import enum
import operator
import pickle
from typing import Any, Final, NamedTuple

from mpicoll._engine import _native


class Kind(enum.IntEnum):
    # As the engine numbers them. First the movements that it carries out.
    BARRIER = 0
    ALLREDUCE = enum.auto()
    REDUCE = enum.auto()
    SCAN = enum.auto()
    EXSCAN = enum.auto()
    REDUCE_SCATTER = enum.auto()
    BROADCAST = enum.auto()
    GATHER = enum.auto()
    ALLGATHER = enum.auto()
    SCATTER = enum.auto()
    ALLTOALL = enum.auto()
    # Collectives made of those.
    GATHERV = enum.auto()
    ALLGATHERV = enum.auto()
    SCATTERV = enum.auto()
    ALLTOALLV = enum.auto()
    REDISTRIBUTE = enum.auto()
    EXCHANGE = enum.auto()
    BROADCAST_OBJECT = enum.auto()
    GATHER_OBJECT = enum.auto()
    ALLGATHER_OBJECT = enum.auto()
    SCATTER_OBJECT = enum.auto()
    CONNECT = enum.auto()
    ALLREDUCE_MANY = enum.auto()
    BROADCAST_MANY = enum.auto()
    SPLIT = enum.auto()
    SPLIT_BY_NODE = enum.auto()
    DUP = enum.auto()
    DECLARE_GROUPS = enum.auto()
    FSUM = enum.auto()
    ALLREDUCE_OBJECT = enum.auto()
    BROADCAST_SHARED = enum.auto()
    ZEROS_SHARED = enum.auto()
    GRID = enum.auto()
    GRID_SCATTER = enum.auto()
    GRID_GATHER = enum.auto()
    GRID_ALLGATHER = enum.auto()
    FILL_HALO = enum.auto()
    # Point to point.
    SEND = enum.auto()
    RECV = enum.auto()
    SENDRECV = enum.auto()
    SEND_OBJECT = enum.auto()
    RECV_OBJECT = enum.auto()
    PROBE = enum.auto()
    SUBGROUP = enum.auto()

    def __str__(self) -> str:
        return self.name.lower()


# Looking a member up on its enum costs a tenth of a small call.
BARRIER: Final = Kind.BARRIER
ALLREDUCE: Final = Kind.ALLREDUCE
REDUCE: Final = Kind.REDUCE
SCAN: Final = Kind.SCAN
EXSCAN: Final = Kind.EXSCAN
REDUCE_SCATTER: Final = Kind.REDUCE_SCATTER
BROADCAST: Final = Kind.BROADCAST
GATHER: Final = Kind.GATHER
ALLGATHER: Final = Kind.ALLGATHER
SCATTER: Final = Kind.SCATTER
ALLTOALL: Final = Kind.ALLTOALL
GATHERV: Final = Kind.GATHERV
ALLGATHERV: Final = Kind.ALLGATHERV
SCATTERV: Final = Kind.SCATTERV
ALLTOALLV: Final = Kind.ALLTOALLV
REDISTRIBUTE: Final = Kind.REDISTRIBUTE
EXCHANGE: Final = Kind.EXCHANGE
BROADCAST_OBJECT: Final = Kind.BROADCAST_OBJECT
GATHER_OBJECT: Final = Kind.GATHER_OBJECT
ALLGATHER_OBJECT: Final = Kind.ALLGATHER_OBJECT
SCATTER_OBJECT: Final = Kind.SCATTER_OBJECT
ALLREDUCE_MANY: Final = Kind.ALLREDUCE_MANY
BROADCAST_MANY: Final = Kind.BROADCAST_MANY
FILL_HALO: Final = Kind.FILL_HALO
SEND: Final = Kind.SEND
RECV: Final = Kind.RECV
SENDRECV: Final = Kind.SENDRECV
SEND_OBJECT: Final = Kind.SEND_OBJECT
RECV_OBJECT: Final = Kind.RECV_OBJECT
PROBE: Final = Kind.PROBE

REDUCTIONS = frozenset({ALLREDUCE, REDUCE, SCAN, EXSCAN, REDUCE_SCATTER})
FROM_ROOT = frozenset(
    {BROADCAST, SCATTER, SCATTERV, BROADCAST_OBJECT, SCATTER_OBJECT, Kind.BROADCAST_SHARED}
)
TO_ROOT = frozenset({REDUCE, GATHER, Kind.GATHERV, Kind.GATHER_OBJECT})
OF_ONE_ARRAY = frozenset({*(k for k in Kind if k < BROADCAST_OBJECT), Kind.BROADCAST_SHARED})
OF_ONE_ARRAY |= {Kind.FSUM}
FUSED = frozenset({Kind.ALLREDUCE_MANY, Kind.BROADCAST_MANY})
OF_BLOCKS = frozenset({Kind.GRID_SCATTER, Kind.GRID_GATHER, Kind.GRID_ALLGATHER, FILL_HALO})
FROM_ROOT |= {Kind.GRID_SCATTER}
TO_ROOT |= {Kind.GRID_GATHER}
OF_ONE_ARRAY |= OF_BLOCKS
POINT_TO_POINT = frozenset(kind for kind in Kind if kind >= Kind.SEND)


class Source(enum.Enum):
    """Not a number, so that `rank - 1` on rank 0 is an error and not a wildcard."""

    ANY = enum.auto()

    def __repr__(self) -> str:
        return "mpicoll.ANY_SOURCE"


class Tag(enum.Enum):
    ANY = enum.auto()

    def __repr__(self) -> str:
        return "mpicoll.ANY_TAG"


ANY_SOURCE: Final = Source.ANY
ANY_TAG: Final = Tag.ANY

_ALONE = ". The group has only one rank. To start a job of more: mpicoll run -n 2 script.py"


class Call(NamedTuple):
    """The arguments, unchecked: the group that runs the call checks them against its own size.

    Groups pass these fields on by position, and may leave the last ones away.
    """

    kind: Kind
    x: Any = None
    out: Any = None
    op: Any = None
    root: Any = 0
    counts: Any = None  # or an exscan's initial, or an fsum's axis
    dst: Any = None
    src: Any = None
    tag: Any = 0
    with_details: Any = False  # return_counts or return_source
    axis: Any = 0  # a redistribute has its from_axis here, and its to_axis in `dst`


def _checked_integer(value: Any, name: str, limit: int, meaning: str, remedy: str = "") -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer; got {value!r}")
        value = operator.index(value)
    if not 0 <= value < limit:
        raise ValueError(f"{name} must be {meaning}from 0 to {limit - 1}; got {value}{remedy}")
    return int(value)


def checked_rank(value: Any, name: str, size: int) -> int:
    return _checked_integer(value, name, size, "a rank of this group, ", _ALONE * (size == 1))


def checked_tag(value: Any, kind: Kind) -> int | Tag:
    if isinstance(value, Tag):
        if kind in (RECV, RECV_OBJECT, PROBE):
            return value
        raise TypeError("a message is sent with one tag. ANY_TAG is for recv and probe")
    return _checked_integer(value, "tag", _native.LAST_TAG + 1, "")


_native.install(kinds=tuple(Kind), any_source=ANY_SOURCE, any_tag=ANY_TAG)
_native.install(dumps=pickle.dumps, loads=pickle.loads)
