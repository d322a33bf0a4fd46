"""Moves host buffers of any size between any ranks."""

from __future__ import annotations

import numpy as np
from mpi4py import MPI

from mpicoll._arrays.buffers import Buffer, address, as_bytes
from mpicoll._engine.call import (
    ALLGATHER,
    ALLREDUCE,
    BROADCAST,
    REDUCE,
    REDUCE_SCATTER,
    REDUCTIONS,
    SCAN,
)
from mpicoll._gpu import grouped
from mpicoll._gpu.folds import fold_for
from mpicoll.step import Program, Step
from mpicoll.transports.interface import Messages, Transport
from mpicoll.transports.mpi.link import TRANSFER_TAG, WAVE_BYTES, Link, collective
from mpicoll.transports.mpi.reductions import Reductions

_SHORTEST_WAVE = 64 << 10
_SHORT_WAVE = 4 << 20
# Up to this many ranks, sending to each directly beats MPI's trees and rings.
DIRECT_RANKS = 3


class MpiTransport(Transport):
    def __init__(self, link: Link) -> None:
        super().__init__(link.rank, link.size)
        self.link = link
        self._reductions = Reductions(link)
        # So that all of a wave's messages together are about WAVE_BYTES.
        self._wave = max(WAVE_BYTES // (link.size - 1 or 1), _SHORTEST_WAVE)
        # For whatever may have a GPU at either end, whose copies overlap the waves.
        self.short_wave = min(self._wave, _SHORT_WAVE)

    def exchange(
        self,
        sends: Messages,
        receives: Messages,
        copy: tuple[Buffer, Buffer] | None = None,
        *,
        in_place: bool = False,
        tag: int = TRANSFER_TAG,
    ) -> Program[None]:
        wave = self._wave if tag == TRANSFER_TAG else self.short_wave
        is_one_wave = not in_place and (copy is None or len(copy[0]) <= wave)
        for _, data in (*sends, *receives):
            if not 0 < len(data) <= wave:
                is_one_wave = False
        if is_one_wave:
            return self.link.trade(sends, receives, tag, copy)
        return self._in_waves(sends, receives, copy, tag, wave)

    def _in_waves(
        self,
        sends: Messages,
        receives: Messages,
        copy: tuple[Buffer, Buffer] | None,
        tag: int,
        wave: int,
    ) -> Program[None]:
        """The first part of every message, then the second, and so on."""
        lengths = [len(data) for _, data in (*sends, *receives)]
        longest = max(0 if copy is None else len(copy[0]), 0, *lengths)
        incoming = dict(receives)
        in_place = {p for p, data in sends if p in incoming and _is_same(data, incoming[p])}
        for start in range(0, longest, wave):
            part = slice(start, start + wave)
            yield from self.link.trade(
                [
                    (peer, data[part].copy() if peer in in_place else data[part])
                    for peer, data in sends
                    if len(data) > start
                ],
                [(peer, data[part]) for peer, data in receives if len(data) > start],
                tag,
                None if copy is None else (copy[0][part], copy[1][part]),
            )
            if start + wave < longest:
                yield True

    def move(self, step: Step) -> Program[None]:
        movement = step.movement
        if movement in REDUCTIONS:
            return self._reduce(step)
        if movement is BROADCAST:
            return self._broadcast(as_bytes(step.source), as_bytes(step.target), step.root)
        if (
            movement is ALLGATHER
            and self.link.has_collectives
            and DIRECT_RANKS < self.size <= WAVE_BYTES // step.block
        ):
            pieces = as_bytes(step.target, (self.size, step.block))
            pieces[self.rank] = as_bytes(step.source)
            return collective(self.link.comm.Iallgather, MPI.IN_PLACE, pieces)
        return grouped.move(self, step)

    def _broadcast(self, source: Buffer, target: Buffer, root: int) -> Program[None]:
        if self.size <= DIRECT_RANKS:
            return grouped.scatter(self, [source] * self.size, target, root)
        return self._broadcast_by_tree(source, target, root)

    def _broadcast_by_tree(self, source: Buffer, target: Buffer, root: int) -> Program[None]:
        for start in range(0, target.size, WAVE_BYTES):
            part = slice(start, start + WAVE_BYTES)
            if self.rank == root:
                target[part] = source[part]
            if self.link.has_collectives:
                yield from collective(self.link.comm.Ibcast, target[part], root)
            else:
                yield from self._pass_down_tree(target[part], root)
            yield True

    def _pass_down_tree(self, data: Buffer, root: int) -> Program[None]:
        size, place = self.size, (self.rank - root) % self.size
        depth = place.bit_length()
        if place:
            yield from self.link.trade((), [((self.rank - (1 << depth - 1)) % size, data)])
        for bit in range(depth, (size - 1 - place).bit_length()):
            yield from self.link.trade([((self.rank + (1 << bit)) % size, data)], ())

    def _reduce(self, step: Step) -> Program[None]:
        assert step.spec is not None and step.source is not None
        fold = fold_for(step.spec.element, step.op)
        source = fold.flat(step.source)
        target = None if step.target is None else fold.flat(step.target)
        if step.movement is ALLREDUCE:
            return self._reductions.reduce(fold, source, target, None)
        if step.movement is REDUCE:
            return self._reductions.reduce(fold, source, target, step.root)
        if step.movement is REDUCE_SCATTER:
            assert target is not None
            return self._reductions.reduce_scatter(fold, source, target)
        return self._reductions.scan(fold, source, target, inclusive=step.movement is SCAN)


def _is_same(a: Buffer, b: Buffer) -> bool:
    return np.may_share_memory(a, b) and address(a) == address(b)
