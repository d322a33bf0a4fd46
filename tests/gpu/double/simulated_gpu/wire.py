"""Messages between processes, over nonblocking Unix sockets.

Whichever thread is waiting moves the bytes. Reader threads would need the GIL from a caller that
polls, which costs milliseconds a message. All but `sleep` runs under the scheduler's lock.
"""

import collections
import contextlib
import pickle
import select
import socket
import struct
import threading

_LENGTHS = struct.Struct("QQ")
_links = {}
_sleepers = set()
_thread = threading.local()


class Link:
    def __init__(self, connection, deliver):
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        self.connection = connection
        self.deliver = deliver
        self.unsent = collections.deque()
        self.received = bytearray()
        self.peer_gone = False
        _links[connection.fileno()] = self

    def send(self, header, payload=b""):
        if self.peer_gone:
            return
        header = pickle.dumps(header)
        self.unsent.append(memoryview(_LENGTHS.pack(len(header), len(payload)) + header + payload))
        self.write()

    def write(self):
        try:
            while self.unsent:
                sent = self.connection.send(self.unsent[0], socket.MSG_NOSIGNAL)
                self.unsent[0] = self.unsent[0][sent:]
                if not self.unsent[0]:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()

    def read(self):
        try:
            chunk = self.connection.recv(1 << 17)
        except BlockingIOError:
            return
        except ConnectionError:
            chunk = b""
        if not chunk:
            self.close()
        self.received += chunk
        while len(self.received) >= _LENGTHS.size:
            header_size, payload_size = _LENGTHS.unpack_from(self.received)
            middle = _LENGTHS.size + header_size
            if len(self.received) < middle + payload_size:
                break
            header = pickle.loads(self.received[_LENGTHS.size : middle])
            payload = self.received[middle : middle + payload_size]
            del self.received[: middle + payload_size]
            self.deliver(header, payload)

    def say_goodbye(self):
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)

    def close(self):
        _links.pop(self.connection.fileno(), None)
        self.connection.close()
        self.unsent.clear()
        self.peer_gone = True


def _poller():
    poller = select.poll()
    for descriptor, link in _links.items():
        poller.register(descriptor, select.POLLIN | (select.POLLOUT if link.unsent else 0))
    return poller


def pump():
    while _links and (ready := _poller().poll(0)):
        for descriptor, _ in ready:
            if link := _links.get(descriptor):
                link.write()
                link.read()
        wake_sleepers()


class _Alarm:
    def __init__(self):
        self.bell, self.button = socket.socketpair()
        self.bell.setblocking(False)

    def __del__(self):
        self.bell.close()
        self.button.close()


def wake_sleepers():
    """Tell other threads to look again: this one may have taken what they wait for."""
    while _sleepers:
        _sleepers.pop().button.send(b"!")


def sleep(lock, seconds):
    """Release the lock until there is traffic or news, or the time is up."""
    if not hasattr(_thread, "alarm"):
        _thread.alarm = _Alarm()
    alarm = _thread.alarm
    poller = _poller()
    poller.register(alarm.bell, select.POLLIN)
    _sleepers.add(alarm)
    try:
        lock.release()
        poller.poll(seconds * 1000)
    finally:
        lock.acquire()
    if alarm in _sleepers:
        _sleepers.remove(alarm)
    else:
        with contextlib.suppress(BlockingIOError):
            alarm.bell.recv(64)
