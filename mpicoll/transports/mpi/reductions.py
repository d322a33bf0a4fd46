"""Large reductions over send/recv, a chunk at a time so that scratch memory is bounded."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mpicoll._arrays.buffers import Buffer
from mpicoll._gpu.folds import Fold
from mpicoll.step import Program
from mpicoll.transports.mpi.cube import Cube
from mpicoll.transports.mpi.link import Link

CHUNK_BYTES = 2 << 20


class Reductions:
    """Sources and targets are flat arrays of the fold's stored dtype."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._cube = Cube(link.rank, link.size)
        self._scratch: dict[str, Buffer] = {}

    def _spare(self, purpose: str, fold: Fold, length: int) -> Buffer:
        # Kept between calls: fresh pages cost more than the arithmetic.
        if purpose not in self._scratch:
            self._scratch[purpose] = np.empty(CHUNK_BYTES, np.uint8)
        return np.ndarray(length, fold.accumulated, self._scratch[purpose])

    def _totals_for(self, fold: Fold, out: Buffer | None, length: int) -> Buffer:
        return self._spare("totals", fold, length) if out is None or fold.widens else out

    @staticmethod
    def _chunks(fold: Fold, length: int) -> Iterator[slice]:
        most = CHUNK_BYTES // fold.accumulated.itemsize
        return (slice(start, start + most) for start in range(0, length, most))

    def reduce(
        self, fold: Fold, source: Buffer, target: Buffer | None, root: int | None
    ) -> Program[None]:
        """To the root, or with None to every rank. Each element is reduced on one rank only, so
        all get the same bits."""
        link = self._link
        cube = Cube(link.rank, link.size, root) if root else self._cube
        for chunk in self._chunks(fold, source.size):
            mine = fold.widen(source[chunk])
            out = None if target is None else target[chunk]
            totals = self._totals_for(fold, out, mine.size)
            if cube.host is None:
                yield from self._halve_and_join(fold, cube, mine, totals, root)
            else:
                yield from link.trade([(cube.host, mine)], ())
                if root is None:
                    yield from link.trade((), [(cube.host, totals)])
            if out is not None:
                fold.store(totals, out)

    def _halve_and_join(
        self, fold: Fold, cube: Cube, mine: Buffer, totals: Buffer, root: int | None
    ) -> Program[None]:
        """Rabenseifner's algorithm: reduce-scatter by recursive halving, then the way back."""
        link = self._link
        inbox = self._spare("inbox", fold, mine.size)
        if cube.guest is not None:
            yield from link.trade((), [(cube.guest, inbox)])
            fold.combine(mine, inbox, totals)
        elif not cube.edges:
            totals[:] = mine
        partial = mine if cube.guest is None else totals

        start, end = 0, mine.size
        rounds = []
        for bit, peer in cube.edges:
            middle = (start + end) // 2
            low, high = slice(start, middle), slice(middle, end)
            kept, given = (high, low) if cube.corner & bit else (low, high)
            start, end = kept.start, kept.stop
            arrived = inbox[: end - start]
            yield from link.trade([(peer, partial[given])], [(peer, arrived)])
            fold.combine(partial[kept], arrived, totals[kept])
            partial = totals
            rounds.append((bit, peer, kept, given))
        fold.average(totals[start:end], link.size)

        for bit, peer, kept, given in reversed(rounds):
            send, receive = [(peer, totals[kept])], [(peer, totals[given])]
            if root is None:
                yield from link.trade(send, receive)
            elif (cube.corner ^ cube.corner_of(root)) & bit:
                yield from link.trade(send, ())
                return
            else:
                yield from link.trade((), receive)
        if root is None and cube.guest is not None:
            yield from link.trade([(cube.guest, totals)], ())

    def reduce_scatter(self, fold: Fold, source: Buffer, target: Buffer) -> Program[None]:
        link = self._link
        rank, size = link.rank, link.size
        pieces = source.reshape(size, target.size)
        for chunk in self._chunks(fold, target.size):
            out = target[chunk]
            totals = self._totals_for(fold, out, out.size)
            inbox = np.ndarray(out.size, fold.stored, self._spare("inbox", fold, out.size))
            partial = fold.widen(pieces[rank, chunk])
            for distance in range(1, size):
                to = (rank + distance) % size
                yield from link.trade(
                    [(to, pieces[to, chunk])], [((rank - distance) % size, inbox)]
                )
                fold.combine(partial, fold.widen(inbox), totals)
                partial = totals
            if size > 1:
                fold.average(totals, size)
            fold.store(partial, out)

    def scan(
        self, fold: Fold, source: Buffer, target: Buffer | None, *, inclusive: bool
    ) -> Program[None]:
        """In each round a rank passes on the fold of a run that ends with it, twice as long."""
        link = self._link
        rank, size = link.rank, link.size
        for chunk in self._chunks(fold, source.size):
            mine = fold.widen(source[chunk])
            inbox = self._spare("inbox", fold, mine.size)
            run = self._spare("totals", fold, mine.size)
            run[:] = mine
            result = run if inclusive else self._spare("before", fold, mine.size)
            distance = 1
            while distance < size:
                sends = [(rank + distance, run)] if rank + distance < size else []
                receives = [(rank - distance, inbox)] if rank >= distance else []
                yield from link.trade(sends, receives)
                if receives:
                    fold.combine(inbox, run, run)
                    if not inclusive and distance == 1:
                        result[:] = inbox
                    elif not inclusive:
                        fold.combine(inbox, result, result)
                distance *= 2
            if target is not None:
                fold.average(result, rank + inclusive)
                fold.store(result, target[chunk])
