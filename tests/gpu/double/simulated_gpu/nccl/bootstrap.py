"""Unique ids, and the sockets that ranks holding the same id open to each other."""

import atexit
import contextlib
import os
import shutil
import socket
import tempfile

from .. import ledger, scheduler
from . import INVALID_USAGE, SYSTEM_ERROR, Failure

ID_BYTES = 128
_MARK = b"\xff\x00\x80nccl"  # an id does not survive being taken for text or for a C string
_LONGEST_PARENT = 70  # a socket's whole path must fit in 107 bytes


def new_id():
    parent = tempfile.gettempdir()
    parent = parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp"
    folder = tempfile.mkdtemp(prefix="nccl-double-", dir=parent)
    atexit.register(_remove_unused, folder, os.getpid())
    return (_MARK + os.fsencode(folder)).ljust(ID_BYTES, b"\0")


def _remove_unused(folder, creator):
    if os.getpid() == creator:
        shutil.rmtree(folder, ignore_errors=True)


def _folder(unique_id):
    return os.fsdecode(unique_id[len(_MARK) :].rstrip(b"\0"))


def retire(unique_id):
    """An id serves one communicator."""
    with contextlib.suppress(OSError):
        os.rmdir(_folder(unique_id))


def meet(unique_id, size, rank):
    """Block until every other rank has come. Returns a connected socket for each."""
    folder = _folder(unique_id)
    if not unique_id.startswith(_MARK) or not os.path.isdir(folder):
        ledger.report("unique id", "the id is damaged or spent, or its maker has exited")
        raise Failure(SYSTEM_ERROR)
    connections = {}

    def call_lower_ranks():
        for peer in set(range(rank)) - connections.keys():
            connection = socket.socket(socket.AF_UNIX)
            if connection.connect_ex(f"{folder}/{peer}"):
                connection.close()
            else:
                connection.sendall(rank.to_bytes(4, "little"))
                connections[peer] = connection

    def everyone_is_here():
        call_lower_ranks()
        with contextlib.suppress(BlockingIOError):
            while True:
                connection, _ = listener.accept()
                peer = int.from_bytes(connection.recv(4, socket.MSG_WAITALL), "little")
                connections[peer] = connection
        return connections.keys() >= set(range(size)) - {rank}

    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(f"{folder}/{rank}")
        except OSError:
            ledger.report("mismatch", f"two processes claim rank {rank}")
            raise Failure(INVALID_USAGE) from None
        try:
            listener.listen(size)
            listener.setblocking(False)
            scheduler.block_until(everyone_is_here, "NCCL's init", interval=0.005)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{folder}/{rank}")
    return connections
