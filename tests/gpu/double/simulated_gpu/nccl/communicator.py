"""One rank of a communicator: its links, its numbered messages, its start and its end."""

import collections
import functools
import itertools
import os
import threading

from .. import devices, ledger, scheduler, wire
from ..scheduler import entry_point
from ..settings import settings
from . import INVALID_USAGE, REMOTE, Failure, bootstrap

# The `number`th message on a channel, to or from `peer`.
Slot = collections.namedtuple("Slot", "peer channel number")
Member = collections.namedtuple("Member", "host bus_id pid size version shares_gpu")

live = {}
_handles = itertools.count(0x4E00_0000_0000, 0x40)
_FIRST_VERSION_TO_SHARE_A_GPU = 23003


@functools.cache
def host_id():
    """NCCL reads this once in a process, so setting it late has no effect."""
    return os.environ.get("NCCL_HOSTID", "this host")


class Communicator:
    def __init__(self, unique_id, size, rank, device):
        self.unique_id, self.size, self.rank, self.device = unique_id, size, rank, device
        self.handle = next(_handles)
        self.peers = [peer for peer in range(size) if peer != rank]
        self.links = {}
        self.members = []
        self.mail = {}
        self.issued = collections.Counter()
        self.probes = []
        self.launches = collections.deque()
        self.graphs = set()  # that have captured it
        self.clock = {}
        self.collectives = 0
        self.error = 0
        self.released = False  # whether its kernels give up, leaving garbage
        self.in_use = threading.RLock()
        self.last_thread = threading.get_ident()

    def __repr__(self):
        return f"<NCCL rank {self.rank} of {self.size} on device {self.device}>"

    def next_slot(self, peer, channel):
        self.issued[peer, channel] += 1
        return Slot(peer, channel, self.issued[peer, channel] - 1)

    def post(self, slot, header=None, payload=b""):
        message = slot.channel, slot.number, header
        if slot.peer == self.rank:
            self._deliver(self.rank, message, payload)
        else:
            self.links[slot.peer].send(message, payload)

    def _deliver(self, peer, message, payload):
        channel, number, header = message
        if channel == "probe":
            self.probes.append((peer, *header))
        elif channel == "misuse":
            self._give_up(*header)
        else:
            self.mail[Slot(peer, channel, number)] = header, payload

    def condemn(self, kind, message):
        """Report on every rank what would hang or corrupt, and fail instead."""
        self._give_up(kind, message)
        for peer in self.peers:
            self.post(Slot(peer, "misuse", 0), (kind, message))

    def _give_up(self, kind, message):
        if not self.released:
            ledger.report(kind, message)
            self.error, self.released = INVALID_USAGE, True
            wire.wake_sleepers()

    def has_lost(self, peer):
        return peer != self.rank and self.links[peer].peer_gone

    def shares_host_with(self, peer):
        return self.members[peer].host == host_id()

    def exchange(self, channel, value):
        """A blocking allgather on the host."""
        slots = [self.next_slot(peer, channel) for peer in range(self.size)]
        for slot in slots:
            self.post(slot, value)

        def all_answered():
            missing = [slot for slot in slots if slot not in self.mail]
            if any(self.has_lost(slot.peer) for slot in missing):
                raise Failure(REMOTE)
            return not missing

        scheduler.block_until(all_answered, f"NCCL's {channel}")
        return [self.mail.pop(slot)[0] for slot in slots]

    @entry_point
    def start(self):
        for peer, connection in bootstrap.meet(self.unique_id, self.size, self.rank).items():
            self.links[peer] = wire.Link(connection, functools.partial(self._deliver, peer))
        version = settings.nccl_version
        shares_gpu = (
            os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
            and version >= _FIRST_VERSION_TO_SHARE_A_GPU
        )
        me = Member(
            host_id(), devices.bus_id(self.device), os.getpid(), self.size, version, shares_gpu
        )
        try:
            self.members = self.exchange("init", me)
            bootstrap.retire(self.unique_id)
            self._check_members()
        except BaseException:
            self.abort()
            raise
        live[self.handle] = self

    def _check_members(self):
        if len({member.size for member in self.members}) > 1:
            ledger.report("mismatch", "ranks disagree about the communicator's size")
            raise Failure(INVALID_USAGE)
        gpus = {(member.host, member.bus_id) for member in self.members}
        may_share = all(member.shares_gpu for member in self.members)
        versions = {member.version for member in self.members}
        if len(versions) > 1 or (len(gpus) < self.size and not may_share):
            raise Failure(INVALID_USAGE)

    @entry_point
    def split_with(self, color, key):
        """The id, size and rank of this rank's part; None if it joins none."""
        choices = self.exchange("split", (color, key))
        ranks = [rank for rank in range(self.size) if choices[rank][0] == color]
        ranks.sort(key=lambda rank: choices[rank][1])
        leads = color >= 0 and ranks[0] == self.rank
        ids = self.exchange("split", bootstrap.new_id() if leads else None)
        return (ids[ranks[0]], len(ranks), ranks.index(self.rank)) if color >= 0 else None

    @entry_point
    def abort(self):
        self.released = True
        live.pop(self.handle, None)
        for link in self.links.values():
            link.close()
        wire.wake_sleepers()

    @entry_point
    def destroy(self):
        """Wait for this rank's work, then for the other processes on its host to let go too."""
        neighbours = [
            self.links[peer]
            for peer in self.peers
            if self.shares_host_with(peer) and self.members[peer].pid != os.getpid()
        ]
        try:
            scheduler.block_until(
                lambda: scheduler.advance(self.clock) or self.error, "NCCL's destroy"
            )
            if self.launches and not self.released:
                ledger.report("destroy", f"{self} has failed work queued, and needs abort")
            for link in self.links.values():
                link.say_goodbye()
            scheduler.block_until(
                lambda: self.error or all(link.peer_gone for link in neighbours), "NCCL's destroy"
            )
        finally:
            self.abort()
