"""Queues one call's NCCL work on the stream. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._clock import awake, awake_at
from mpicoll._engine.inner import Inner, Messages, Program
from mpicoll._gpu.nccl import watchdog
from mpicoll._gpu.nccl.connection import Connection, failure
from mpicoll._gpu.nccl.native import NativeCall
from mpicoll._gpu.transport import Transport
from mpicoll._gpu.work import DeviceWork

# The scratch memory of an exchange in place.
IN_PLACE_BYTES = 64 << 20


class Launcher(Transport):
    def __init__(
        self, inner: Inner, connection: Connection, work: DeviceWork, *, any_in_place: bool
    ) -> None:
        """`any_in_place` is agreed by all ranks, because both ends have to cut a message alike."""
        super().__init__(inner.rank, inner.size)
        self.nccl, self.work = connection.nccl, work
        self._connection, self._any_in_place = connection, any_in_place
        self.stream: int = connection.gpu.nccl_stream.ptr
        work.check = connection.check
        work.begin(self.stream)

    @contextmanager
    def _inside_nccl(self) -> Iterator[None]:
        work = self.work
        now = awake()
        started = now if work.started is None else awake_at(work.started)
        watchdog.inside[work] = work.call, work.timeout and started + work.timeout
        try:
            with work.gpu.current():
                yield
        except self.nccl.NcclError as error:
            raise failure(error) from error
        finally:
            del watchdog.inside[work]

    def launch(self, call: NativeCall, source: int, target: int) -> None:
        with self._inside_nccl():
            getattr(self._connection.comm, call.method)(
                source, target, *call.arguments, self.stream
            )

    def _launch_group(self, sends: Messages, receives: Messages) -> None:
        nccl, comm, index_of = self.nccl, self._connection.comm, self._connection.index_of
        with self._inside_nccl():
            nccl.groupStart()
            try:
                for post, messages in ((comm.recv, receives), (comm.send, sends)):
                    for peer, data in messages:
                        if data.nbytes:
                            post(
                                data.pointer,
                                data.nbytes,
                                nccl.NCCL_UINT8,
                                index_of[peer],
                                self.stream,
                            )
            finally:
                nccl.groupEnd()

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, DeviceBuffer]:
        """A CuPy array that the caller may drop at any time, as only this stream uses it."""
        with self.work.gpu.on(self.stream):
            array = self.work.gpu.cupy.empty(shape, dtype)
        return array, DeviceBuffer(self.work, self.stream, array.data.ptr, shape, dtype)

    def exchange(
        self,
        sends: Messages,
        receives: Messages,
        copy: tuple[Buffer, Buffer] | None = None,
        *,
        in_place: bool = False,
    ) -> Program[None]:
        if self._any_in_place:
            self._exchange_in_waves(sends, receives)
        else:
            self._launch_group(sends, receives)
        if copy is not None:
            self.work.copy_bytes(copy[0].pointer, copy[1].pointer, copy[1].nbytes)
        yield from ()

    def _exchange_in_waves(self, sends: Messages, receives: Messages) -> None:
        wave = max(IN_PLACE_BYTES // self.size, 64 << 10)
        longest = max([len(data) for _, data in (*sends, *receives)], default=0)
        targets = {data.pointer for _, data in receives}
        for start in range(0, longest, wave):
            outgoing, copies = [], []
            for peer, data in sends:
                part = data[start : start + wave]
                if data.pointer in targets and part.nbytes:
                    array, aside = self.scratch(part.shape, part.dtype)
                    copies.append(array)
                    self.work.copy_bytes(aside.pointer, part.pointer, part.nbytes)
                    part = aside
                outgoing.append((peer, part))
            self._launch_group(outgoing, [(p, data[start : start + wave]) for p, data in receives])
