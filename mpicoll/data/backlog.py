"""A queue of pickled items whose memory is bounded."""

from __future__ import annotations

import os
import struct
import tempfile
from collections import deque
from typing import IO

_MOST_BYTES = 16 << 20
_LENGTH = struct.Struct("<Q")


class Backlog:
    """Keeps `buffer` items in memory, or fewer large ones, and any more in a temporary file."""

    def __init__(self, buffer: int) -> None:
        self._buffer = buffer
        self._held: deque[bytes] = deque()
        self._count = self._bytes = 0
        self._file: IO[bytes] | None = None
        self._read_at = self._write_at = 0

    def __len__(self) -> int:
        return self._count

    def is_full(self, stretch: int = 1) -> bool:
        return self._count >= self._buffer * stretch or self._bytes >= _MOST_BYTES * stretch

    def append(self, item: bytes) -> None:
        if self._write_at or self.is_full():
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
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            view = memoryview(_LENGTH.pack(len(item)) + item)
            while view:
                written = os.pwrite(self._file.fileno(), view, self._write_at)
                view, self._write_at = view[written:], self._write_at + written
        except OSError as error:
            raise OSError(
                error.errno,
                f"dispatch cannot put aside the items of a consumer that is {self._count} behind "
                f"({error.strerror}). Set TMPDIR to a larger disk, or filter before dispatch()",
            ) from error

    def _unspill(self) -> bytes:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        item = self._read(length)
        if self._read_at == self._write_at:
            self._read_at = self._write_at = 0
        return item

    def _read(self, length: int) -> bytes:
        assert self._file is not None
        data = b""
        while len(data) < length:
            data += os.pread(self._file.fileno(), length - len(data), self._read_at + len(data))
        self._read_at += length
        return data

    def close(self) -> None:
        self._held.clear()
        self._count = self._bytes = self._read_at = self._write_at = 0
        if self._file is not None:
            self._file.close()
            self._file = None
