"""The connection between a rank and one of its workers.

It carries numbered streams of items. Small items go through a socket. Large ones are copied to a
file in memory, so that the sender need not wait for the receiver, and the socket says where they
are. The receiver acknowledges what it takes, which bounds each stream and frees the file's space.
"""

from __future__ import annotations

import os
import socket
import struct
import tempfile
from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from mpicoll.data.packing import LARGE_BYTES, Parts

ITEM, END, ERROR, SEEN, _ACK = range(5)
_HEADER = struct.Struct("<B?HI")  # kind, whether it is in the file, stream, length or count
_WINDOW_BYTES = 8 << 20
_PAGE = 4096


@dataclass
class Stream:
    # The sender's side: each unacknowledged message's items, bytes and place in the file.
    sent: deque[tuple[int, int, int | None]] = field(default_factory=deque)
    sent_items: int = 0
    sent_bytes: int = 0
    # The receiver's side.
    inbox: deque[tuple[int, bool, bytearray]] = field(default_factory=deque)
    taken: int = 0
    is_complete: bool = False  # its last message has come

    def has_room(self, window: int) -> bool:
        count = self.sent_items
        return count < window and (count < 2 or self.sent_bytes < _WINDOW_BYTES)


def _memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("mpicoll-items")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    def __init__(self, end: socket.socket, outgoing: int, incoming: int) -> None:
        self.socket = end
        self.streams: defaultdict[int, Stream] = defaultdict(Stream)
        self.is_cut = False
        self.outbox = bytearray()
        self._outgoing, self._incoming = outgoing, incoming
        self._extents: dict[int, int] = {}  # of the outgoing file that are in use: start to end
        self._unparsed = bytearray()

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        """The rank's end, which never blocks, and the worker's."""
        near, far = socket.socketpair()
        near.setblocking(False)
        far.setblocking(True)
        down, up = _memory_file(), _memory_file()
        return cls(near, down, up), cls(far, up, down)

    def put(self, kind: int, number: int, parts: Parts, items: int = 1) -> None:
        """Queues a message for `flush`. The parts may be changed once this returns."""
        stream, body, start = self.streams[number], parts[0], None
        size = len(body)
        if len(parts) > 1 or size >= LARGE_BYTES:
            sizes = [len(part) for part in parts]
            size = sum(sizes)
            start = self._store(parts, size)
            body = array("q", [start, *sizes]).tobytes()
        stream.sent.append((items, size, start))
        stream.sent_items += items
        stream.sent_bytes += size
        self.outbox += _HEADER.pack(kind, start is not None, number, len(body)) + body

    def _store(self, parts: Parts, size: int) -> int:
        start = 0
        for used, end in sorted(self._extents.items()):
            if used - start >= size:
                break
            start = end
        offset = start
        for part in parts:
            view = memoryview(part)
            while view:
                written = os.pwrite(self._outgoing, view, offset)
                view, offset = view[written:], offset + written
        self._extents[start] = offset + -offset % _PAGE
        return start

    def flush(self) -> None:
        try:
            while self.outbox:
                del self.outbox[: self.socket.send(self.outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.outbox.clear()
            # What the other side sent before it went is still to be read.
            while not self.is_cut and self.receive(socket.MSG_DONTWAIT):
                pass

    def receive(self, flags: int = 0) -> bool:
        """Sorts what has come into the streams. False if nothing has."""
        try:
            data = self.socket.recv(1 << 16, flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        self.is_cut = not data
        unparsed, offset = self._unparsed, 0
        unparsed += data
        while offset + _HEADER.size <= len(unparsed):
            kind, is_stored, number, length = _HEADER.unpack_from(unparsed, offset)
            stream, start = self.streams[number], offset + _HEADER.size
            if kind == _ACK:
                self._release(stream, length)
                offset = start
            elif start + length <= len(unparsed):
                offset = start + length
                stream.inbox.append((kind, is_stored, unparsed[start:offset]))
                stream.is_complete = kind in (END, ERROR)
            else:
                break
        del unparsed[:offset]
        return bool(data)

    def _release(self, stream: Stream, count: int) -> None:
        for _ in range(count):
            items, size, start = stream.sent.popleft()
            stream.sent_items -= items
            stream.sent_bytes -= size
            if start is not None:
                del self._extents[start]

    def take(self, number: int, window: int = 1) -> tuple[int, Parts]:
        """The oldest message of a stream that has one. Half a window is acknowledged at once."""
        stream = self.streams[number]
        kind, is_stored, body = stream.inbox.popleft()
        parts = self._fetch(*array("q", body)) if is_stored else [body]
        stream.taken += 1
        if is_stored or not stream.inbox or 2 * stream.taken >= window:
            self.outbox += _HEADER.pack(_ACK, False, number, stream.taken)
            stream.taken = 0
            self.flush()
        return kind, parts

    def _fetch(self, offset: int, *sizes: int) -> Parts:
        parts = [np.empty(size, np.uint8) for size in sizes]
        for part in parts:
            view = part.data
            while view:
                if not (count := os.preadv(self._incoming, [view], offset)):
                    raise EOFError("the other process has closed the channel")
                view, offset = view[count:], offset + count
        return parts

    def hang_up(self) -> None:
        """Unlike a close, this is seen even if other forks have a copy of the socket."""
        self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
        for file in (self._outgoing, self._incoming):
            os.ftruncate(file, 0)  # other forks may have a copy of this too
            os.close(file)
