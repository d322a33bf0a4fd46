"""The collectives that are nothing but grouped send/recv, written once for every transport.

All buffers are flat bytes. Pieces may differ in length, so these serve the `v` calls as well.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from mpicoll.arrays import Buffer
from mpicoll.step import Program
from mpicoll.transports.interface import Messages, Transport

# By rank: a list of buffers, or one buffer with a row for each.
Pieces = Sequence[Buffer] | Buffer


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
