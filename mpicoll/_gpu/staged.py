"""The fallback for GPU arrays: over the host's links, a chunk at a time through pinned memory.

While one chunk travels, the next is being fetched from the GPU and the last written back. Ranks
with host arrays take part in the same way, and never touch CUDA.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays.buffers import Buffer, HostBuffer, address, as_bytes
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._engine import tags
from mpicoll._engine.call import BROADCAST, REDUCE_SCATTER, REDUCTIONS, Call
from mpicoll._engine.inner import Inner, Messages, Program
from mpicoll._gpu import grouped
from mpicoll._gpu.step import Step
from mpicoll._gpu.transport import Transport
from mpicoll._gpu.work import DeviceWork

CHUNK_BYTES = 2 << 20
_SHORTEST_CHUNK = 4 << 10
# Of all of a wave's messages together, and the bounds for one.
_WAVE_BYTES, _SHORTEST_WAVE, _LONGEST_WAVE = 16 << 20, 64 << 10, 4 << 20


def _at_address(pointer: int, length: int) -> Any:
    return (ctypes.c_char * length).from_address(pointer)


def _keep_for_ever(*objects: object) -> None:
    """Through interpreter shutdown too, which comes before MPI_Finalize."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


class Round(NamedTuple):
    outgoing: Sequence[Buffer]
    incoming: Sequence[Buffer]
    # Given the host's copies of those, joined end to end.
    transfer: Callable[[HostBuffer, HostBuffer], Program[None]]


class StagedTransport(Transport):
    """Serves one call. `work` is None on a rank with host arrays only."""

    def __init__(self, inner: Inner, work: DeviceWork | None, *, cuda_aware: bool) -> None:
        super().__init__(inner.rank, inner.size)
        self._inner, self._work, self._cuda_aware = inner, work, cuda_aware
        self._stages: dict[tuple[str, int], HostBuffer] = {}
        if work is not None:
            assert work.captured_on is None
            # A stream of its own, so that no other call's wait holds up its copies.
            stream = work.gpu.new_stream()
            work.held.append(stream)
            work.begin(stream.ptr)

    def exchange(
        self,
        sends: Messages,
        receives: Messages,
        copy: tuple[Buffer, Buffer] | None = None,
        *,
        in_place: bool = False,
        tag: int = tags.TRANSFER,
    ) -> Program[None]:
        inner = self._inner
        wave = min(max(_WAVE_BYTES // (self.size - 1 or 1), _SHORTEST_WAVE), _LONGEST_WAVE)
        longest = max([len(data) for _, data in (*sends, *receives)], default=0)

        def parts(messages: Messages, index: int) -> Messages:
            start = index * wave
            return [
                (peer, data[start : start + wave]) for peer, data in messages if len(data) > start
            ]

        def round_at(index: int) -> Round:
            outgoing, incoming = parts(sends, index), parts(receives, index)

            def transfer(outbox: HostBuffer, inbox: HostBuffer) -> Program[None]:
                return inner.trade(_laid_over(outgoing, outbox), _laid_over(incoming, inbox), tag)

            return Round([data for _, data in outgoing], [data for _, data in incoming], transfer)

        count = -(-longest // wave)
        if self._cuda_aware and self._work is not None and not in_place:
            work = self._work
            # MPI knows nothing of streams, and beside running NCCL kernels it can deadlock.
            yield from self._wait(self._mark())
            yield from self._wait(work.gpu.mark(work.gpu.nccl_handle))
            try:
                for index in range(count):
                    yield from inner.trade(
                        _raw(parts(sends, index)), _raw(parts(receives, index)), tag
                    )
            except BaseException:
                _keep_for_ever(*work.held)  # a bare address does not hold its memory
                raise
        else:
            yield from self._pipeline(count, round_at)
        if copy is not None:
            yield from self.copy_own(*copy)

    def move(self, step: Step) -> Program[None]:
        if step.movement is BROADCAST or step.movement in REDUCTIONS:
            return self._move_by_chunks(step)
        return grouped.move(self, step)

    def _move_by_chunks(self, step: Step) -> Program[None]:
        """The host's algorithm on each chunk, as these treat every element alike."""
        assert step.spec is not None
        is_broadcast_root = step.movement is BROADCAST and step.source is not None
        pieces = self.size if step.movement is REDUCE_SCATTER else 1
        chunk = max(CHUNK_BYTES // pieces // 16 * 16, _SHORTEST_CHUNK)
        rows = [] if step.source is None else as_bytes(step.source, (pieces, step.block))
        targets = [] if step.target is None or is_broadcast_root else [as_bytes(step.target)]
        dtype = np.dtype(np.uint8) if step.movement is BROADCAST else step.spec.element.dtype

        def round_at(index: int) -> Round:
            part = slice(index * chunk, (index + 1) * chunk)

            def transfer(outbox: HostBuffer, inbox: HostBuffer) -> Program[None]:
                source = outbox.view(dtype) if len(rows) else None
                if source is not None and step.movement is REDUCE_SCATTER:
                    source = source.reshape(pieces, -1)
                target = outbox if is_broadcast_root else inbox.view(dtype) if targets else None
                return self._inner.run(Call(step.movement, source, target, step.op, step.root))

            outgoing = [rows[row][part] for row in range(len(rows))]
            return Round(outgoing, [target[part] for target in targets], transfer)

        yield from self._pipeline(-(-step.block // chunk), round_at)
        if is_broadcast_root:
            yield from self.copy_own(as_bytes(step.target), as_bytes(step.source))

    def copy_own(self, target: Buffer, source: Buffer) -> Program[None]:
        self.copy(target, source)
        if type(target) is not DeviceBuffer:  # the host may read it as soon as this returns
            yield from self._wait(self._mark())

    def _pipeline(self, count: int, round_at: Callable[[int], Round]) -> Program[None]:
        def fetch(index: int) -> tuple[Round, HostBuffer, Any]:
            parts = round_at(index)
            outbox = self._stage("out", index, parts.outgoing)
            for piece, data in zip(
                _split_like(outbox, parts.outgoing), parts.outgoing, strict=True
            ):
                self.copy(piece, data)
            return parts, outbox, self._mark()

        following = fetch(0)
        yield from self._wait(following[2])
        for index in range(count):
            parts, outbox, fetched = following
            if index + 1 < count:
                following = fetch(index + 1)
            # One stream does all copies, so this also waits for the last use of this round's inbox.
            yield from self._wait(fetched)
            inbox = self._stage("in", index, parts.incoming)
            yield from parts.transfer(outbox, inbox)
            for data, piece in zip(parts.incoming, _split_like(inbox, parts.incoming), strict=True):
                self.copy(data, piece)
            yield True

    def _stage(self, direction: str, index: int, pieces: Sequence[Buffer]) -> HostBuffer:
        """Rounds alternate between two buffers, which only the first of a move may outgrow."""
        length, key = sum(map(len, pieces)), (direction, index % 2)
        if key not in self._stages or len(self._stages[key]) < length:
            self._stages[key] = self.host_memory(length)
        return self._stages[key][:length]

    def host_memory(self, length: int) -> HostBuffer:
        if self._work is None or length == 0:
            return np.empty(length, np.uint8)
        with self._work.gpu.current():
            pinned = self._work.gpu.cupy.cuda.alloc_pinned_memory(length)
        self._work.held.append(pinned)
        return np.frombuffer(pinned, np.uint8, length)

    def copy(self, target: Buffer, source: Buffer) -> None:
        if type(target) is DeviceBuffer or type(source) is DeviceBuffer:
            assert self._work is not None
            self._work.held += (target, source)
            self._work.copy_bytes(address(target), address(source), len(source))
        else:
            target[:] = source

    def _mark(self) -> Any:
        work = self._work
        return None if work is None or work.stream is None else work.gpu.mark(work.stream)

    def _wait(self, event: Any) -> Program[None]:
        while self._work is not None and not self._work.gpu.is_done(event):
            yield False


def _split_like(joined: HostBuffer, pieces: Sequence[Buffer]) -> list[HostBuffer]:
    return grouped.split(joined, [len(piece) for piece in pieces])


def _laid_over(messages: Messages, joined: HostBuffer) -> Messages:
    pieces = _split_like(joined, [data for _, data in messages])
    return [(peer, piece) for (peer, _), piece in zip(messages, pieces, strict=True)]


def _raw(messages: Messages) -> Messages:
    return [
        (
            peer,
            _at_address(data.pointer, len(data)) if type(data) is DeviceBuffer else data,
        )
        for peer, data in messages
    ]
