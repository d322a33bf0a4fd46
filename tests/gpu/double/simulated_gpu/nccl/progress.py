"""The thread that stands for a device working on its own, and its search for deadlocks.

A stalled waiter sends a probe to each rank that it waits for. That rank passes it on only if the
awaited message is stuck behind a waiter of its own, so a late peer drops it. A probe that comes
home has gone round a cycle.
"""

import itertools
import os
import threading
import time
import traceback

from .. import ledger, scheduler, wire
from ..settings import settings
from .communicator import Slot

_PROBE_SECONDS = 0.5
_serials = itertools.count()
_busy = set()
_has_work = threading.Event()
_thread = None

connecting = {}  # the waiter of each thread that is blocked on the host


class Waiter:
    """A kernel or a host call that needs messages from peers."""

    def __init__(self, name):
        self.name = name
        self.identity = os.getpid(), next(_serials), name
        self.needs = []
        self.started_at = None
        self.probed_at = 0

    def missing(self):
        return [(comm, slot) for comm, slot in self.needs if slot not in comm.mail]

    def probe(self, path):
        for comm, slot in self.missing():
            if not comm.released:
                comm.post(Slot(slot.peer, "probe", 0), (slot, (*path, self.identity)))


def keep_moving(comms):
    global _thread
    _busy.update(comms)
    _has_work.set()
    if _thread is None:
        _thread = threading.Thread(target=_run, name="simulated GPU", daemon=True)
        _thread.start()


def _oldest_launches():
    return {comm.launches[0] for comm in _busy if comm.launches}


def _running_launches():
    return [launch for launch in _oldest_launches() if launch.started_at is not None]


def _waiters_ahead_of(comm, slot):
    """What keeps this rank from sending the message `slot`."""
    if slot.number >= comm.issued[slot.peer, slot.channel]:
        return [connecting[comm.last_thread]] if comm.last_thread in connecting else []
    sender = next((launch for launch in comm.launches if launch.offers(comm, slot)), None)
    if sender is None or sender.started_at is not None:
        return []
    return [each for each in _running_launches() if sender.clock.get(each.stream, 0) >= each.number]


def _search_for_deadlock(now):
    for waiter in (*_running_launches(), *connecting.values()):
        if now - max(waiter.started_at, waiter.probed_at) > _PROBE_SECONDS:
            waiter.probed_at = now
            waiter.probe(())
    for comm in _busy:
        probes, comm.probes = comm.probes, []
        for peer, slot, path in probes:
            for waiter in _waiters_ahead_of(comm, slot._replace(peer=peer)):
                if waiter.identity == path[0]:
                    cycle = ", ".join(name for *_, name in path)
                    for stuck in {comm, *(each for each, _ in waiter.missing())}:
                        stuck.condemn("deadlock", f"these wait for each other: {cycle}")
                elif waiter.identity not in path:
                    waiter.probe(path)


def _tick():
    """Returns how long to sleep."""
    now = time.monotonic()
    oldest = _oldest_launches()
    overdue = [launch.clock for launch in oldest if now - launch.queued_at >= settings.delay]
    if overdue or connecting:
        wire.pump()
        scheduler.advance(scheduler.merged(*overdue))
        _search_for_deadlock(now)
    if not connecting:
        _busy.difference_update([comm for comm in _busy if not comm.launches])
    if not _busy:
        _has_work.clear()
    elif oldest != _oldest_launches():
        return 0
    elif overdue:
        wire.sleep(scheduler.lock, 0.01)
        return 0
    return 0.005


def _run():
    try:
        while _has_work.wait():
            with scheduler.lock:
                pause = _tick()
            time.sleep(pause)
    except Exception:
        ledger.report("bug in the double", traceback.format_exc())
