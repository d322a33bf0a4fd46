"""Where a group's messages go in MPI, and the engine's binding to it. Importing this starts MPI."""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from mpi4py import MPI

from mpicoll._engine import _native, tags
from mpicoll.errors import CollectiveError, LaunchError

_FUNCTIONS = ("Isend", "Irecv", "Test", "Iprobe", "Get_count", "Cancel")
_FEWEST_TAGS = 1024
_MOST_LANES = 1 << 16


def _address_of(function: str) -> int:
    # The process's own symbols come first, so that profilers and Cray's wrappers are seen.
    for library in (None, MPI.__file__):
        with suppress(AttributeError):
            return ctypes.cast(ctypes.CDLL(library)[f"MPI_{function}"], ctypes.c_void_p).value or 0
    raise LaunchError(f"the MPI library has no MPI_{function}. Check it with `mpicoll doctor`.")


def _source_offset() -> int:
    """Of MPI_SOURCE in a status, whose layout is each MPI's own."""
    status, marker = MPI.Status(), ctypes.c_int(0x5EED5EED)
    status.Set_source(marker.value)
    return ctypes.string_at(MPI._addressof(status), MPI._sizeof(status)).find(bytes(marker))


def bind() -> None:
    """Before a thread's first use of MPI. Refuses one that MPI's thread level does not allow."""
    level = MPI.Query_thread()
    if level < MPI.THREAD_SERIALIZED and not MPI.Is_thread_main():
        raise RuntimeError(_native.MAIN_THREAD_ONLY)
    _bind((level < MPI.THREAD_MULTIPLE) + (level < MPI.THREAD_SERIALIZED))


@cache
def _bind(restriction: int) -> None:
    """Lets the engine call MPI, and proves that it can."""
    functions = tuple(map(_address_of, _FUNCTIONS))
    comm = MPI.COMM_SELF.Dup()
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    constants = MPI.BYTE.handle, MPI.ANY_SOURCE, _source_offset()
    if not _native.bind_mpi(functions, *constants, comm.handle, restriction):
        raise LaunchError(
            f"mpicoll cannot call {MPI.get_vendor()[0]} from C: a message to itself went astray. "
            "Check that the process loads only one MPI library, with `mpicoll doctor`."
        )
    comm.Free()


def _tag_count() -> int:
    return int(MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) + 1


class Link:
    """All ranks of a communicator, on the lower half of its tags."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.comm_ranks: tuple[int, ...] = tuple(range(self.size))
        self.first_tag, self.tags = 0, _tag_count() // 2

    def address(self, members: Sequence[int] | None = None, tag: int = 0) -> _native.Address:
        if members is None:
            return self.comm.handle, self.comm_ranks, self.rank, self.first_tag + tag
        ranks = tuple(self.comm_ranks[member] for member in members)
        return self.comm.handle, ranks, members.index(self.rank), self.first_tag + tag

    def create_comm(self, members: Sequence[int]) -> MPI.Intracomm:
        """Blocks beyond any deadline, so only once all the members are known to be about to."""
        everyone = self.comm.Get_group()
        group = everyone.Incl([self.comm_ranks[member] for member in members])
        comm = self.comm.Create_group(group, self.first_tag + tags.CREATE)
        group.Free()
        everyone.Free()
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        return comm

    def discard_unread(self) -> None:
        """At exit, since some MPIs warn of each message that a broken group left behind."""
        for tag in tags.OF_SHORT_MESSAGES:
            _native.Port(self.address(), tag).read_into([])
        _native.release_abandoned()


class Lane(Link):
    """Some ranks of a communicator, on a range of its other tags.

    MPI makes a communicator of fewer ranks only in blocking calls, which never return if a member
    dies meanwhile. So the survivors of a failure make none: they take a lane on the one they had.
    """

    def __init__(self, parent: Link, members: Sequence[int]) -> None:
        """Takes the tags that follow the parent's, which may still hold stale messages."""
        self.comm, self.rank, self.size = parent.comm, members.index(parent.rank), len(members)
        self.comm_ranks = tuple(parent.comm_ranks[member] for member in members)
        self.first_tag = parent.first_tag + parent.tags
        self.tags = max(_FEWEST_TAGS, _tag_count() // 2 // _MOST_LANES)
        if self.first_tag + self.tags > _tag_count():
            raise CollectiveError(
                "shrink has used up MPI's tags. Restart the job, or replace a shrunken group with "
                "its dup() now and then"
            )


class Post:
    """Small pickled records among a link's ranks, sent and read without ever waiting."""

    def __init__(self, link: Link, tag: int) -> None:
        self._port, self._tag = _native.Port(link.address(), tag), tag

    @property
    def unreached(self) -> set[int]:
        """The ranks for which a record has yet to leave."""
        return self._port.unreached()

    def send(self, record: object, peers: Iterable[int]) -> None:
        data = pickle.dumps(record)
        for peer in peers:
            self._port.send(peer, data)

    def read(self) -> list[tuple[int, Any]]:
        """What has arrived since the last call, with its senders."""
        letters: list[tuple[int, bytes]] = []
        self._port.read_into(letters)
        return [(peer, pickle.loads(data)) for peer, data in letters]
