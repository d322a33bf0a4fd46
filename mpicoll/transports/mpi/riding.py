"""What travels with a signature over MPI: the format, and how payloads load, merge and unload.

A message is a header, the root's note (broadcast and scatter only), and a body. Bodies of a
reduction are folded on the way; all others are joined in rank order.
"""

from __future__ import annotations

import struct

import numpy as np

from mpicoll._arrays.buffers import as_bytes
from mpicoll._arrays.dtypes import OP_CODES
from mpicoll._engine.call import (
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    EXSCAN,
    REDUCE,
    REDUCE_SCATTER,
    SCAN,
    SCATTER,
)
from mpicoll._gpu.folds import bound_quietly, fold_for
from mpicoll.step import DEVICE, FAULTY, NOTED, Step, write_note

RIDING_BYTES = 4096
_LONGEST_NOTE = 512

# The call: label key, kind, op, root. Then the data: its key (0 for none), the flags, and the
# lengths of the note and of the whole message.
_CALL = struct.Struct("<QHHI")
DATA = struct.Struct("<QHHI")
CALL_BYTES = _CALL.size
HEADER_BYTES = _CALL.size + DATA.size
# Twice the payload, since 16-bit floats ride as float32.
LONGEST_MESSAGE = HEADER_BYTES + _LONGEST_NOTE + 2 * RIDING_BYTES

_FOLDED = frozenset({ALLREDUCE, REDUCE, REDUCE_SCATTER})


def rides(step: Step, size: int) -> bool:
    """Whether all ranks' payloads, once merged, are small. It depends on the signature alone,
    unless some rank has a GPU array: all bodies are then dropped."""
    movement = step.movement
    if step.flags & DEVICE:
        return False
    if step.block == 0:
        return True
    if step.op and step.spec and not fold_for(step.spec.element, step.op).is_repeatable:
        return False
    if movement in (ALLREDUCE, REDUCE, BROADCAST):
        return step.block <= RIDING_BYTES
    return step.block * size * (size if movement is ALLTOALL else 1) <= RIDING_BYTES


class Ride:
    """All that a step's signature determines, worked out once for a step that is repeated."""

    def __init__(
        self, step: Step, rank: int, size: int, outbox: bytearray, inbox: bytearray
    ) -> None:
        self.label = step.label
        self.rides = rides(step, size)
        self.fold = None
        flags, note, source, body_bytes = step.flags, b"", step.source, 0
        if step.movement in (BROADCAST, SCATTER) and step.root == rank:
            assert step.spec is not None
            note = write_note(step.spec, step.origin)
            note = note if len(note) <= _LONGEST_NOTE else b""
            flags |= NOTED if note else 0
        self.body_start = HEADER_BYTES + len(note)
        self.loads = source is not None and self.rides and source.nbytes > 0
        if source is not None and self.loads:
            body_bytes = source.nbytes
            if step.movement in _FOLDED:
                assert step.spec is not None
                self.fold = fold_for(step.spec.element, step.op)
                self.totals, self.arrived = (
                    np.ndarray(source.shape, self.fold.accumulated, box, HEADER_BYTES)
                    for box in (outbox, inbox)
                )
                body_bytes = self.totals.nbytes
                # Both ranks of a pair fold into the lower one's values, for the same bits.
                self.fold_higher, self.fold_lower = (
                    bound_quietly(self.fold.ufunc, low, high, out=low)
                    for low, high in ((self.totals, self.arrived), (self.arrived, self.totals))
                )
        # Whether the totals are the result as they stand.
        self.is_plain = bool(
            self.fold
            and not (self.fold.widens or self.fold.is_mean or step.movement is REDUCE_SCATTER)
        )
        self.length = self.body_start + body_bytes
        op = OP_CODES[step.op] if step.op else 0
        self.header = _CALL.pack(step.label.key, step.kind, op, step.root) + DATA.pack(
            step.spec.key if step.spec else 0, flags, len(note), self.length
        )
        self.opening = self.header + note
        # The last merge of this rank's bodiless opening: its header, the other message, the result.
        self.last_join = (b"", b"", b"")

    def load(self, step: Step, outbox: bytearray) -> None:
        assert step.source is not None
        if self.fold is None:
            outbox[self.body_start : self.length] = step.source.tobytes()
        else:
            self.totals.reshape(-1)[:] = self.fold.widen(self.fold.flat(step.source))

    def unload(self, step: Step, body: memoryview, rank: int, size: int) -> None:
        """Takes this rank's result out of the merged payloads."""
        assert step.target is not None and step.spec is not None
        movement, fold, count = step.movement, self.fold, size
        if fold is not None:
            totals = self.totals.reshape(-1)
            if movement is REDUCE_SCATTER:
                totals = totals.reshape(size, -1)[rank]
        elif movement in (SCAN, EXSCAN):
            fold, count = fold_for(step.spec.element, step.op), rank + (movement is SCAN)
            rows = fold.widen(np.frombuffer(body, fold.stored)).reshape(size, -1)
            totals = rows[0].copy()
            for row in rows[1:count]:
                fold.combine(totals, row, totals)
        else:
            joined = np.frombuffer(body, np.uint8)
            if movement in (SCATTER, ALLTOALL):
                joined = joined.reshape(-1, size, step.block)[:, rank].ravel()
            as_bytes(step.target)[:] = joined
            return
        fold.average(totals, count)
        fold.store(totals, fold.flat(step.target))


def join(low: bytearray, high: bytearray) -> bytearray:
    """The message that stands for both, `low` being the lower ranks'. Not for bodies to fold."""
    low_key, low_flags, low_note, low_length = DATA.unpack_from(low, CALL_BYTES)
    high_key, high_flags, high_note, high_length = DATA.unpack_from(high, CALL_BYTES)
    call, flags = low[:CALL_BYTES], low_flags | high_flags
    data_differs = low_key and high_key and low_key != high_key
    if flags & FAULTY or data_differs or not high.startswith(call):
        return call + DATA.pack(0, FAULTY, 0, HEADER_BYTES)
    if flags & DEVICE:
        low_length, high_length = HEADER_BYTES + low_note, HEADER_BYTES + high_note
    length = low_length + high_length - HEADER_BYTES
    data = DATA.pack(low_key or high_key, flags, low_note + high_note, length)
    return call + data + low[HEADER_BYTES:low_length] + high[HEADER_BYTES:high_length]
