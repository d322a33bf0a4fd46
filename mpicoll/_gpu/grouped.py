"""The collectives that are nothing but grouped send/recv, written once for NCCL and its fallback.

All buffers are flat bytes. Pieces may differ in length, so these serve the `v` calls as well.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from mpicoll._arrays.buffers import Buffer, as_bytes
from mpicoll._arrays.overlap import may_overlap
from mpicoll._engine.call import ALLGATHER, GATHER, SCATTER
from mpicoll._engine.inner import Messages, Program
from mpicoll._gpu.step import Step
from mpicoll._gpu.transport import Transport

# By rank: a list of buffers, or one buffer with a row for each.
Pieces: TypeAlias = Any


def split(whole: Buffer, lengths: Sequence[int]) -> list[Buffer]:
    return [whole[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _of_peers(transport: Transport, pieces: Pieces) -> Messages:
    return [(peer, pieces[peer]) for peer in transport.peers]


def gather(transport: Transport, mine: Buffer, pieces: Pieces, root: int) -> Program[None]:
    if transport.rank != root:
        return transport.exchange([(root, mine)], ())
    return transport.exchange((), _of_peers(transport, pieces), (pieces[root], mine))


def scatter(transport: Transport, pieces: Pieces, mine: Buffer, root: int) -> Program[None]:
    if transport.rank != root:
        return transport.exchange((), [(root, mine)])
    return transport.exchange(_of_peers(transport, pieces), (), (mine, pieces[root]))


def alltoall(
    transport: Transport, outgoing: Pieces, incoming: Pieces, *, in_place: bool
) -> Program[None]:
    own = incoming[transport.rank], outgoing[transport.rank]
    sends, receives = _of_peers(transport, outgoing), _of_peers(transport, incoming)
    return transport.exchange(sends, receives, own, in_place=in_place)


def allgather(transport: Transport, mine: Buffer, pieces: Pieces) -> Program[None]:
    return alltoall(transport, [mine] * transport.size, pieces, in_place=False)


def move(transport: Transport, step: Step) -> Program[None]:
    """A step's gather, scatter, allgather or alltoall."""
    movement, rows = step.movement, (transport.size, step.block)
    if movement is SCATTER:
        return scatter(transport, _pieces(step.source, rows), as_bytes(step.target), step.root)
    pieces = _pieces(step.target, rows)
    if movement is GATHER:
        return gather(transport, as_bytes(step.source), pieces, step.root)
    if movement is ALLGATHER:
        return allgather(transport, as_bytes(step.source), pieces)
    in_place = (
        type(step.source) is list
        or type(step.target) is list
        or may_overlap(step.source, step.target)
    )
    return alltoall(transport, _pieces(step.source, rows), pieces, in_place=in_place)


def _pieces(stack: Buffer, rows: tuple[int, int]) -> Pieces:
    return list(map(as_bytes, stack)) if type(stack) is list else as_bytes(stack, rows)
