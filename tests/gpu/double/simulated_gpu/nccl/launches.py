"""Turns a closed group into one kernel, after connecting on the host where that is still due."""

import collections
import copy
import itertools
import os
import threading
import time

from .. import ledger, memory, scheduler
from ..devices import CUDARuntimeError
from ..scheduler import entry_point
from . import CUDA_ERROR, INVALID_USAGE, REMOTE, Failure, progress
from .communicator import Slot
from .transfers import Collective, PointToPoint


class Launch(progress.Waiter):
    def __init__(self, transfers):
        super().__init__("+".join(dict.fromkeys(transfer.name for transfer in transfers)))
        self.transfers = transfers
        self.comms = list(dict.fromkeys(transfer.comm for transfer in transfers))
        self.targets = [transfer.target for transfer in transfers if transfer.target]
        self.queued_at = time.monotonic()

    def enqueue(self):
        for transfer in self.transfers:
            transfer.number()
            self.needs += [(transfer.comm, slot) for slot in transfer.needs]
        first, *others = dict.fromkeys(transfer.stream for transfer in self.transfers)
        # A communicator runs its kernels one at a time, whichever streams they are on.
        after = [comm.clock for comm in self.comms] + [other.next_clock() for other in others]
        sources = [transfer.source for transfer in self.transfers if transfer.source]
        self.clock = scheduler.enqueue(first, self.name, self._step, sources, self.targets, after)
        self.stream, self.number = first, first.issued
        for other in others:
            scheduler.enqueue(other, self.name, after=[self.clock])
        for comm in self.comms:
            comm.clock = self.clock
            comm.launches.append(self)
        progress.keep_moving(self.comms)

    def offers(self, comm, slot):
        return any(each.comm is comm and slot in each.offers for each in self.transfers)

    def _is_released(self):
        return any(comm.released for comm in self.comms)

    def _step(self):
        if not self._is_released():
            if not self._exchange():
                return False
            for transfer in self.transfers:
                transfer.finish()
        if self._is_released():
            for target in self.targets:
                target.view.view("u1")[...] = memory.GARBAGE
        for comm in self.comms:
            comm.launches.popleft()
        return True

    def _exchange(self):
        for transfer in self.transfers:
            transfer.comm.error = transfer.comm.error or transfer.asynchronous_error
        if any(comm.error for comm in self.comms):
            return False
        if self.started_at is None:
            self.started_at = time.monotonic()
            for transfer in self.transfers:
                transfer.start()
        missing = self.missing()
        for comm, slot in missing:
            # Only a network notices a lost peer. Within a host, the kernel just goes on waiting.
            if comm.has_lost(slot.peer) and not comm.shares_host_with(slot.peer):
                comm.error = REMOTE
        return not missing and not any(
            comm.links[slot.peer].unsent for comm, slot in self.needs if slot.peer != comm.rank
        )


def _connect(transfers):
    waiter = progress.Waiter("a first connection")
    for transfer in transfers:
        comm = transfer.comm
        if isinstance(transfer, Collective) and os.environ.get("NCCL_RUNTIME_CONNECT") == "0":
            continue
        for peer, mine, theirs in transfer.connections():
            if not comm.issued[peer, mine]:
                comm.post(comm.next_slot(peer, mine))
                waiter.needs.append((comm, Slot(peer, theirs, 0)))

    def connected():
        missing = waiter.missing()
        for comm, slot in missing:
            if comm.released or comm.has_lost(slot.peer):
                comm.error = comm.error or REMOTE
                raise Failure(comm.error)
        return not missing

    if waiter.needs:
        waiter.started_at = time.monotonic()
        progress.connecting[threading.get_ident()] = waiter
        progress.keep_moving(comm for comm, _ in waiter.needs)
        try:
            scheduler.block_until(connected, "NCCL's first connection to a peer")
        finally:
            del progress.connecting[threading.get_ident()]


def _is_with_self(transfer):
    return isinstance(transfer, PointToPoint) and transfer.peer == transfer.comm.rank


def _check_group(transfers):
    unpaired = collections.Counter()
    for transfer in filter(_is_with_self, transfers):
        unpaired[transfer.comm] += 1 if transfer.name == "send" else -1
    if any(unpaired.values()):
        ledger.report("self send", "a send to oneself and its recv must share a group")
        raise Failure(INVALID_USAGE)
    for writer, other in itertools.permutations(transfers, 2):
        for region in (other.source, other.target):
            if writer.target and region and writer.target.overlaps(region):
                both_local = _is_with_self(writer) and _is_with_self(other)
                if not (both_local and region is other.source and region.ptr == writer.target.ptr):
                    message = f"{writer.name} writes what {other.name} uses in the same group"
                    ledger.report("overlap", message)
                    return


def _replay(transfers, twins):
    replayed = list(map(copy.copy, transfers))
    for transfer in replayed:
        transfer.stream = twins[transfer.stream]
    Launch(replayed).enqueue()


@entry_point
def launch(transfers):
    _check_group(transfers)
    _connect(transfers)
    try:
        if not any([transfer.stream.is_capturing() for transfer in transfers]):
            Launch(transfers).enqueue()
            return
        graph = scheduler.capturing_streams.get(transfers[0].stream)
        if any(scheduler.capturing_streams.get(each.stream) is not graph for each in transfers):
            ledger.report("capture", "a group's streams are not all in one capture")
            raise Failure(INVALID_USAGE)
        graph.add(transfers[0].stream, lambda twins, _: _replay(transfers, twins))
        for transfer in transfers:
            transfer.comm.graphs.add(graph)
    except CUDARuntimeError as error:
        raise Failure(CUDA_ERROR) from error
