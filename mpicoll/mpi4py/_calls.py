"""mpi4py's blocking collectives, and what ranks have to agree on in each.

A call on buffers reaches the engine as the fields of a Call: `x` and `out` are its buffers as they
were spelt, and `with_details` is its Name. A meeting has its keys and flags in place of `dst`,
`src` and `tag`, and its Report in place of `counts`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from mpi4py import MPI

from mpicoll._engine import _native
from mpicoll._engine.call import FROM_ROOT, REDUCTIONS, TO_ROOT, Call, Kind
from mpicoll._trace.history import Alias
from mpicoll.mpi4py import _buffers as buffers
from mpicoll.mpi4py._buffers import Block, Blocks, block, is_in_place, require
from mpicoll.mpi4py._datatypes import (
    OP_NUMBERS,
    Incomparable,
    Mix,
    op_name,
    plain_datatypes,
    plain_ops,
)

_WORD = (1 << 64) - 1


class Name(Alias):
    """Of a method. The kind is the engine's own call for it, or else one that is shown alike."""

    kind: Kind
    key: int  # 0 if the engine may run it

    def __new__(cls, name: str, kind: Kind) -> Name:
        self = super().__new__(cls, name)
        self.kind, self.key = kind, crc32(name.encode()) << 32 if kind > Kind.ALLTOALL else 0
        return self


class Traffic(NamedTuple):
    """What a rank sends to some peers, or expects of them."""

    peers: Sequence[int] = ()
    sizes: Sequence[int] = ()
    mixes: Sequence[Mix] = ()


class Report(NamedTuple):
    """A rank's call. None stands for what it does not have, or what cannot be compared."""

    call: str
    root: int | None = None
    op: str | None = None
    pieces: tuple[tuple[int, Mix], ...] = ()  # in bytes, which have to be alike here and everywhere
    counts: tuple[int, ...] | None = None  # which have to be equal on every rank
    traffic: tuple[Traffic, Traffic] | None = None  # sent and expected, which has to pair up
    place: str = ""

    def details(self) -> tuple[Any, ...]:
        """For the history."""
        dtype = shape = None
        for nbytes, mix in self.pieces[:1]:
            count = mix.count_in(nbytes)
            dtype, shape = str(mix), (int(count),) if count.isdecimal() else None
        return dtype, shape, self.op and self.op.lower(), self.root, None, None, 0, (0, None)


def meeting(name: Name, report: Report, rank: int, flags: int = 0) -> tuple[Any, ...]:
    """Ranks whose keys are equal agree, if the sum of their balances is zero too.

    Others may still agree, which their reports then show.
    """
    keys = {_native.array_key(mix.key * (size > 0), (size,)) for size, mix in report.pieces}
    key = max(keys, default=0)
    if report.counts is not None:
        key = hash((key, report.counts)) & _WORD
    flags |= _native.FAULTY if len(keys) > 1 else 0
    flags |= 0 if name.key else _native.IN_PYTHON  # other ranks may have left it to the engine
    balance = None if report.traffic is None else _balance(rank, *report.traffic)
    op = OP_NUMBERS[report.op] if report.op else 0
    return name.kind, balance, None, op, report.root or 0, report, name.key, key, flags, name


def _balance(rank: int, sent: Traffic, expected: Traffic) -> Any:
    """A transfer adds its hash on its sender, and takes the same away on its receiver."""

    def total(senders: Any, receivers: Any, traffic: Traffic) -> int:
        keys = (mix.key for mix in traffic.mixes)
        transfers = zip(senders, receivers, traffic.sizes, keys, strict=False)
        return sum(map(hash, compress(transfers, traffic.sizes)))

    own = repeat(rank)
    balance = total(own, sent.peers, sent) - total(expected.peers, own, expected)
    return np.array([balance & _WORD], np.uint64)


def arguments_of(call: Call) -> tuple[Any, ...]:
    """As mpi4py takes them."""
    name, kind = call.with_details, call.kind
    if kind is Kind.BARRIER:
        return ()
    given = (call.x,) if kind is Kind.BROADCAST else (call.x, call.out)
    if name == "Reduce_scatter":
        return *given, call.counts, call.op
    return *given, *[call.op] * (kind in REDUCTIONS), *[call.root] * _has_root(kind)


def _has_root(kind: Kind) -> bool:
    return kind in FROM_ROOT or kind in TO_ROOT


def checked_root(root: Any) -> int:
    number = int(root) if hasattr(root, "__int__") else buffers.integer(root)
    require(-(1 << 31) <= number < 1 << 31)
    return number


def report_on(call: Call, comm: MPI.Intracomm) -> Report:
    """For a call on buffers. Raises Rejected if mpi4py will refuse it."""
    name, kind = call.with_details, call.kind
    root = checked_root(call.root) if _has_root(kind) else None
    op = None
    if kind in REDUCTIONS or name == "Reduce_scatter":
        require(isinstance(call.op, MPI.Op))
        op = op_name(call.op)
    report = Report(str(name), root, op)
    try:
        if name == "Reduce_scatter":
            return report._replace(**_uneven_reduction(call, comm))
        if name.key:
            return Report(*report[:3], traffic=_traffic(call, comm, root))
        return Report(*report[:3], tuple(map(Block.amount, _blocks(call, comm, root))))
    except Incomparable:
        has_balance = name.key and name != "Reduce_scatter"
        return report._replace(traffic=(UNKNOWN, UNKNOWN) if has_balance else None)


# Of a rank whose buffers cannot be compared.
UNKNOWN = Traffic((-1,))


def _blocks(call: Call, comm: MPI.Intracomm, root: int | None) -> list[Block]:
    """Those that this rank sends and receives, in a call in which all are alike."""
    kind, size, is_root = call.kind, comm.size, comm.rank == root
    sent = size if kind in (Kind.SCATTER, Kind.ALLTOALL, Kind.REDUCE_SCATTER) else 1
    received = size if kind in (Kind.GATHER, Kind.ALLGATHER, Kind.ALLTOALL) else 1
    if kind is Kind.BARRIER:
        return []
    if kind is Kind.BROADCAST:
        return [block(call.x, writes=not is_root)]
    if kind is Kind.SCATTER and not is_root:
        return [block(call.out, writes=True)]
    if is_in_place(call.out) if kind is Kind.SCATTER else kind in TO_ROOT and not is_root:
        return [block(call.x, sent, writes=False)]
    if kind is not Kind.SCATTER and is_in_place(call.x):
        is_split = kind is not Kind.REDUCE_SCATTER or not buffers.wraps_in_place(call.x)
        return [block(call.out, max(sent, received) if is_split else 1, writes=True)]
    blocks = [block(call.x, sent, writes=False), block(call.out, received, writes=True)]
    require(kind not in REDUCTIONS or blocks[0].amount() == blocks[1].amount())
    return blocks


def _uneven_reduction(call: Call, comm: MPI.Intracomm) -> dict[str, Any]:
    whole = own = block(call.out, writes=True)
    if not is_in_place(call.x):
        whole = block(call.x, writes=False)
    if call.counts is None and whole is not own:  # mpi4py gathers them
        return {"pieces": (whole.amount(),)}
    counts = buffers.integers(call.counts, comm.size)
    require(whole.amount() == Block(sum(counts), own.datatype).amount())
    require(whole is own or own.length == counts[comm.rank])
    return {"pieces": (whole.amount(),), "counts": tuple(counts)}


def _to_each(spec: Any, count: int, *, writes: bool, blocks: int = 1) -> Blocks:
    size, mix = block(spec, blocks, writes=writes).amount()
    return Blocks([size] * count, [mix] * count)


def _split(spec: Any, count: int, *, writes: bool) -> Blocks:
    return _to_each(spec, count, writes=writes, blocks=count)


# How the buffer that is sent is read, and the one that is received.
_LAYOUTS: dict[str, tuple[Callable[..., Blocks], Callable[..., Blocks]]] = {
    "gatherv": (_to_each, buffers.vector),
    "scatterv": (buffers.vector, _to_each),
    "allgather": (_to_each, _split),
    "allgatherv": (_to_each, buffers.vector),
    "alltoall": (_split, _split),
    "alltoallv": (buffers.vector, buffers.vector),
    "alltoallw": (buffers.typed_vector, buffers.typed_vector),
}


def _traffic(call: Call, comm: Any, root: int | None) -> tuple[Traffic, Traffic]:
    name, rank = call.with_details.lower(), comm.rank
    layout = name.removeprefix("neighbor_")
    read_sent, read_received = _LAYOUTS[layout]

    def sent(peers: Sequence[int]) -> Traffic:
        return _real(peers, read_sent(call.x, len(peers), writes=False))

    def expected(peers: Sequence[int]) -> Traffic:
        return _real(peers, read_received(call.out, len(peers), writes=True))

    def own_of(traffic: Traffic, peers: Sequence[int]) -> Traffic:
        return Traffic(peers, *([column[rank]] * len(peers) for column in traffic[1:]))

    if layout != name:
        sources, destinations = comm.inoutedges
        return sent(destinations), expected(sources)
    everyone = range(comm.size)
    if root is not None and root != rank:
        return (sent([root]), Traffic()) if name == "gatherv" else (Traffic(), expected([root]))
    if name == "scatterv":
        given = sent(everyone)
        return given, own_of(given, [rank]) if is_in_place(call.out) else expected([rank])
    taken, receivers = expected(everyone), [rank] if name == "gatherv" else everyone
    if not is_in_place(call.x):
        return sent(receivers), taken
    return own_of(taken, receivers) if read_sent is _to_each else taken, taken


def _real(peers: Sequence[int], blocks: Blocks) -> Traffic:
    if MPI.PROC_NULL not in peers:
        return Traffic(peers, *blocks)
    kept = [peer != MPI.PROC_NULL for peer in peers]
    return Traffic._make(list(compress(column, kept)) for column in (peers, *blocks))


_native.install_mpi4py(Name, MPI.IN_PLACE, plain_datatypes(), plain_ops())
