"""What each collective, send and receive reads, sends and writes.

Each sends one message to every rank it involves and needs one back, so nothing is buffered.
"""

import numpy as np

from .. import ledger, operations
from ..devices import CUDARuntimeError
from ..settings import settings
from . import INVALID_ARGUMENT, Failure, arithmetic
from .communicator import live


def refuse(kind, message):
    ledger.report(kind, message)
    return Failure(INVALID_ARGUMENT)


class Transfer:
    def __init__(self, name, comm, stream, count, datatype):
        if not 0 <= datatype < len(arithmetic.STORAGE):
            raise refuse("argument", f"{name} got the unknown datatype {datatype}")
        if stream.device != comm.device:
            raise refuse("device", f"{name} on {comm} got a stream of device {stream.device}")
        self.name, self.comm, self.stream = name, comm, stream
        self.count, self.datatype = count, datatype
        self.dtype = arithmetic.STORAGE[datatype]
        self.source = self.target = None
        self.offers, self.needs = [], []
        self.asynchronous_error = 0

    def check_rank(self, rank):
        if not 0 <= rank < self.comm.size:
            raise refuse("argument", f"{self.name} on {self.comm} names rank {rank}")

    def region(self, ptr, blocks=1):
        try:
            region = operations.device_region(ptr, (self.count * blocks,), self.dtype)
            operations.check_placement(self.name, region, self.stream)
        except CUDARuntimeError as error:
            raise Failure(INVALID_ARGUMENT) from error
        return region

    def disagrees(self, peer, mine, theirs):
        if mine != theirs:
            message = f"rank {self.comm.rank} has {mine} where rank {peer} has {theirs}"
            self.comm.condemn("mismatch", message)
        return mine != theirs


class PointToPoint(Transfer):
    def __init__(self, name, comm, stream, *, buffer, count, datatype, peer):
        super().__init__(name, comm, stream, count, datatype)
        self.check_rank(peer)
        self.peer = peer
        self.opposite = "recv" if name == "send" else "send"
        self.signature = {"count": count, "datatype": datatype}
        if name == "send":
            self.source = self.region(buffer)
        else:
            self.target = self.region(buffer)

    def connections(self):
        """For each peer: the connection that this end opens, and the one it needs opened."""
        return [(self.peer, f"connect {self.name}", f"connect {self.opposite}")]

    def number(self):
        self.offers = [self.comm.next_slot(self.peer, self.name)]
        self.needs = [self.offers[0]._replace(channel=self.opposite)]

    def start(self):
        payload = self.source.view.tobytes() if self.source else b""
        self.comm.post(self.offers[0], self.signature, payload)

    def finish(self):
        signature, payload = self.comm.mail.pop(self.needs[0])
        if not self.disagrees(self.peer, self.signature, signature) and self.target:
            self.target.view[...] = np.frombuffer(payload, self.dtype)


class Collective(Transfer):
    def __init__(
        self, name, comm, stream, *, sendbuf, recvbuf, count, datatype, op=None, root=None
    ):
        super().__init__(name, comm, stream, count, datatype)
        if op is not None and not (0 <= op <= arithmetic.AVG and datatype <= arithmetic.BFLOAT16):
            raise refuse("argument", f"{name} cannot apply op {op} to datatype {datatype}")
        if root is not None:
            self.check_rank(root)
        self.op, self.root = op, root
        self.signature = {
            "call": name,
            "count": count,
            "datatype": datatype,
            "op": op,
            "root": root,
        }
        if name != "broadcast" or comm.rank == root:
            self.source = self.region(sendbuf, comm.size if name == "reduceScatter" else 1)
        if name != "reduce" or comm.rank == root:
            self.target = self.region(recvbuf, comm.size if name == "allGather" else 1)
        own_block = comm.rank * count * self.dtype.itemsize
        in_place_offset = {"allGather": own_block, "reduceScatter": -own_block}.get(name, 0)
        overlap = self.source and self.target and self.source.overlaps(self.target)
        if overlap and sendbuf - recvbuf != in_place_offset:
            raise refuse("overlap", f"{name}'s buffers overlap, but not in its in-place layout")

    def connections(self):
        return [(peer, "connect rings", "connect rings") for peer in self.comm.peers]

    def number(self):
        comm = self.comm
        self.offers = self.needs = [comm.next_slot(peer, "all") for peer in range(comm.size)]
        # Ranks that issue in one order have the same tallies for the communicators they share.
        self.tallies = {other.unique_id: other.collectives for other in live.values()}
        del self.tallies[comm.unique_id]
        comm.collectives += 1

    def _payload_for(self, peer):
        if self.source is None or (self.name == "reduce" and peer != self.root):
            return b""
        if self.name == "reduceScatter":
            return self.source.view[peer * self.count : (peer + 1) * self.count].tobytes()
        return self.source.view.tobytes()

    def start(self):
        for slot in self.offers:
            self.comm.post(slot, (self.signature, self.tallies), self._payload_for(slot.peer))

    def finish(self):
        pieces = []
        for slot in self.needs:
            (signature, tallies), payload = self.comm.mail.pop(slot)
            if self.disagrees(slot.peer, self.signature, signature):
                return
            if any(self.tallies.get(other, tally) != tally for other, tally in tallies.items()):
                ranks = f"ranks {self.comm.rank} and {slot.peer}"
                ledger.report("order", f"{ranks} use their communicators in different orders")
            pieces.append(np.frombuffer(payload, self.dtype))
        if self.name == "broadcast":
            self.target.view[...] = pieces[self.root]
        elif self.name == "allGather":
            np.concatenate(pieces, out=self.target.view)
        elif self.target:
            first = self.needs[0].number % self.comm.size
            total = arithmetic.reduce(pieces, self.datatype, self.op, first)
            written = arithmetic.elements_written(
                self.count, self.datatype, self.op, self.comm.size, settings.nccl_version
            )
            self.target.view[:written] = total[:written]
