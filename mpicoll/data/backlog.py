"""A queue of pickled items whose memory is bounded."""

from __future__ import annotations

import os
import struct
import tempfile
from collections import deque

_MOST_BYTES = 16 << 20
_LENGTH = struct.Struct("<Q")


class _Spool:
    """Items in a temporary file, which is written and then read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.read_at = self.write_at = 0

    def write(self, item: bytes) -> None:
        view, offset = memoryview(_LENGTH.pack(len(item)) + item), self.write_at
        while view:
            written = os.pwrite(self._file.fileno(), view, offset)
            view, offset = view[written:], offset + written
        self.write_at = offset

    def read(self) -> bytes:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            data += os.pread(self._file.fileno(), length - len(data), self.read_at + len(data))
        self.read_at += length
        return data

    def close(self) -> None:
        with self._file:
            self._file.truncate(0)  # a worker may have a copy of it


class Backlog:
    """Is full at `buffer` items, or fewer large ones. Beyond twice that, which leaves room for one
    `pop_some` of another backlog, items go to temporary files."""

    def __init__(self, buffer: int) -> None:
        self._buffer = buffer
        self._held: deque[bytes] = deque()
        self._count = self._bytes = 0
        self._spools: deque[_Spool] = deque()  # at most two, none of them empty

    def __len__(self) -> int:
        return self._count

    def is_full(self, stretch: int = 1) -> bool:
        return self._count >= self._buffer * stretch or self._bytes >= _MOST_BYTES * stretch

    def append(self, item: bytes) -> None:
        if self._spools or self.is_full(2):
            self._spill(item)
        else:
            self._held.append(item)
        self._count += 1
        self._bytes += len(item)

    def popleft(self) -> bytes:
        item = self._held.popleft() if self._held else self._unspill()
        self._count -= 1
        self._bytes -= len(item)
        return item

    def pop_some(self, most_bytes: int = _MOST_BYTES) -> list[bytes]:
        """At most `buffer` items, ending with the one that reaches `most_bytes`."""
        items: list[bytes] = []
        floor = self._bytes - most_bytes
        while self._count and len(items) < self._buffer and self._bytes > floor:
            items.append(self.popleft())
        return items

    def _spill(self, item: bytes) -> None:
        try:
            # One that is being read takes no more, or it would grow for as long as the epoch lasts.
            if self._spools and not self._spools[-1].read_at:
                self._spools[-1].write(item)
            else:
                spool = _Spool()
                spool.write(item)
                self._spools.append(spool)
        except OSError as error:
            raise OSError(
                error.errno,
                f"dispatch cannot put aside the items of a consumer that is {self._count} behind "
                f"({error.strerror}). Set TMPDIR to a larger disk, or filter before dispatch()",
            ) from error

    def _unspill(self) -> bytes:
        spool = self._spools[0]
        item = spool.read()
        if spool.read_at == spool.write_at:
            self._spools.popleft().close()
        return item

    def close(self) -> None:
        self._held.clear()
        self._count = self._bytes = 0
        while self._spools:
            self._spools.pop().close()
