"""Point-to-point calls: round a ring, between pairs, and to four neighbours."""

from __future__ import annotations

from math import isqrt
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import mpicoll
from mpicoll._cli.bench.cells.base import ArrayCell


class MessageCell(ArrayCell):
    def _prepare(self) -> None:
        super()._prepare()
        self._xs = list(self._inputs)
        self._raw_xs = [(x, self._datatype) for x in self._xs]
        self._raw_out = (self._out, self._datatype)

    def _input_shape(self, rank: int) -> tuple[int, ...]:
        return self._output_shape()

    def _output_shape(self) -> tuple[int, ...]:
        return (self._count,)


class Sendrecv(MessageCell):
    def _prepare(self) -> None:
        super()._prepare()
        self._dst, self._src = _along_ring(self._world, 1), _along_ring(self._world, -1)

    def _ours(self) -> None:
        call, dst, src, out = self._world.sendrecv, self._dst, self._src, self._out
        for x in self._xs:
            call(x, dst, src, out=out)

    def _raw(self) -> None:
        call, dst, src, out = self._comm.Sendrecv, self._dst, self._src, self._raw_out
        for x in self._raw_xs:
            call(x, dst, 0, out, src, 0)

    def _expected(self) -> NDArray[Any]:
        return self._input_of(self._src)


class PingPong(MessageCell):
    """A round trip between each even rank and the next. A last even rank looks on."""

    def _prepare(self) -> None:
        super()._prepare()
        self._peer = self._world.rank ^ 1
        self._answers = self._peer < self._world.rank
        self._serves = self._world.rank < self._peer < self._world.size

    def _ours(self) -> None:
        send, recv, peer, out = self._world.send, self._world.recv, self._peer, self._out
        if self._serves:
            for x in self._xs:
                send(x, peer)
                recv(peer, out=out)
        elif self._answers:
            for x in self._xs:
                recv(peer, out=out)
                send(x, peer)

    def _raw(self) -> None:
        send, recv, peer, out = self._comm.Send, self._comm.Recv, self._peer, self._raw_out
        if self._serves:
            for x in self._raw_xs:
                send(x, peer)
                recv(out, peer, 0)
        elif self._answers:
            for x in self._raw_xs:
                recv(out, peer, 0)
                send(x, peer)

    def _expected(self) -> NDArray[Any] | None:
        return self._input_of(self._peer) if self._serves or self._answers else None


class Faces(ArrayCell):
    """A halo exchange on a grid whose rows join up as a helix, so that no face stays at home."""

    def _prepare(self) -> None:
        super()._prepare()
        width = isqrt(self._world.size)
        steps = (1, -1, width, -width)
        self._srcs = [_along_ring(self._world, -step) for step in steps]
        dsts = [_along_ring(self._world, step) for step in steps]

        def posts(faces: Any, peers: list[int], raw: bool) -> list[tuple[Any, int, int]]:
            return [
                ((face, self._datatype) if raw else face, peers[tag], tag)
                for tag, face in enumerate(faces)
            ]

        self._recvs, self._raw_recvs = (posts(self._out, self._srcs, raw) for raw in (False, True))
        self._sends, self._raw_sends = (
            [posts(x, dsts, raw) for x in self._inputs] for raw in (False, True)
        )

    def _input_shape(self, rank: int) -> tuple[int, ...]:
        return self._output_shape()

    def _output_shape(self) -> tuple[int, ...]:
        return (4, self._count)

    def _ours(self) -> None:
        isend, irecv, wait_all = self._world.isend, self._world.irecv, mpicoll.wait_all
        recvs = self._recvs
        for sends in self._sends:
            works = [irecv(src, tag=tag, out=out) for out, src, tag in recvs]
            works += [isend(x, dst, tag=tag) for x, dst, tag in sends]
            wait_all(works)

    def _raw(self) -> None:
        isend, irecv, wait_all = self._comm.Isend, self._comm.Irecv, MPI.Request.Waitall
        recvs = self._raw_recvs
        for sends in self._raw_sends:
            works = [irecv(out, src, tag) for out, src, tag in recvs]
            works += [isend(x, dst, tag) for x, dst, tag in sends]
            wait_all(works)

    def _expected(self) -> NDArray[Any]:
        return np.stack([self._input_of(src)[face] for face, src in enumerate(self._srcs)])


def _along_ring(world: mpicoll.Group, step: int) -> int:
    return (world.rank + step) % world.size
