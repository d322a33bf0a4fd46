"""Queues one call's NCCL work on the stream."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from mpicoll._arrays.buffers import Buffer
from mpicoll._arrays.device_buffer import DeviceBuffer
from mpicoll._arrays.dtypes import OP_CODES
from mpicoll._engine.inner import Inner, Messages, Program
from mpicoll._gpu.nccl.connection import Connection
from mpicoll._gpu.step import Step
from mpicoll._gpu.transport import Transport
from mpicoll._gpu.work import DeviceWork

# The scratch memory of an exchange in place.
IN_PLACE_BYTES = 64 << 20


def codes_of(step: Step) -> tuple[int, int, int]:
    """Its movement, element and op, as the engine numbers them."""
    assert step.spec is not None
    return step.movement, step.spec.element.code, OP_CODES[step.op or "sum"]


class Launcher(Transport):
    def __init__(
        self, inner: Inner, connection: Connection, work: DeviceWork, *, any_in_place: bool
    ) -> None:
        """`any_in_place` is agreed by all ranks, because both ends have to cut a message alike."""
        super().__init__(inner.rank, inner.size)
        self.nccl, self.work = connection.nccl, work
        self._connection, self._any_in_place = connection, any_in_place
        # In a graph it is the caller's own, so that no other call's work joins the capture.
        self.stream: int = work.captured_on or connection.gpu.nccl_handle
        connection.is_in_graph |= work.captured_on is not None
        work.check, work.launch.connection = connection.check, connection
        work.begin(self.stream)

    def launch(self, step: Step) -> None:
        """One of NCCL's own collectives, whose min and max drop NaN."""
        source, target = (0 if b is None else b.pointer for b in (step.source, step.target))
        self.work.launch.collective(*codes_of(step), step.root, source, target, step.block)

    def _launch_group(self, sends: Messages, receives: Messages) -> None:
        comm, index_of, byte = (
            self._connection.comm,
            self._connection.index_of,
            self.nccl.NCCL_UINT8,
        )

        def post_all() -> None:
            for post, messages in ((comm.recv, receives), (comm.send, sends)):
                for peer, data in messages:
                    if data.nbytes:
                        post(data.pointer, data.nbytes, byte, index_of[peer], self.stream)

        self.work.launch.group(post_all)

    def before_kernels(self, key: Hashable) -> Program[None]:
        """CUDA loads a kernel at its first use, and for that waits for all that run, with no way
        out. So until those of this key are loaded, wait for NCCL's here, where a death is seen."""
        gpu = self.work.gpu
        if self.work.captured_on is None and not gpu.has_loaded(key):
            while not gpu.is_nccl_idle():
                self._connection.check()
                yield False

    def before_delivery(self) -> Program[None]:
        if self.work.loads_kernel:
            yield from self.before_kernels(None)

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
        yield from self.before_delivery()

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
