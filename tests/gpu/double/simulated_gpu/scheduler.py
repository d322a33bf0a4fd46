"""Runs queued work as late as CUDA allows, and reports work that nothing puts in order.

A clock maps each stream to the number of its last piece of work that comes before some point.
Work is *finished* once it has run, and *observed* once the host has been told so. Races are judged
by what was observed, so their reports do not depend on timing.
"""

import collections
import functools
import itertools
import threading
import time

from . import ledger, memory, wire
from .devices import CAPTURE_IMPLICIT, ILLEGAL_ADDRESS, CUDARuntimeError, misuse
from .settings import settings

lock = threading.RLock()
active_streams = set()
capturing_streams = {}  # each with its graph
_serials = itertools.count()

Work = collections.namedtuple("Work", "number serial after step")
Use = collections.namedtuple("Use", "number name region writes")


def entry_point(function):
    """Run under the lock, after the frees made since the last entry. Do not nest ones that wait."""

    @functools.wraps(function)
    def locked(*arguments, **options):
        with lock:
            _settle_frees()
            return function(*arguments, **options)

    return locked


class Stream:
    def __init__(self, device, *, blocking, legacy=False):
        self.device = device
        self.blocking = blocking
        self.legacy = legacy
        self.queue = collections.deque()
        self.issued = self.finished = self.observed = 0
        self.clock = {}
        self.last_polled = None

    def joins(self, other):
        """Whether the legacy default stream's rule orders the two."""
        both_blocking = self.blocking and other.blocking
        return both_blocking and self.device == other.device and self.legacy != other.legacy

    def next_clock(self):
        """What work queued now would come after."""
        return merged(self.clock, *(other.clock for other in active_streams if self.joins(other)))

    def is_capturing(self):
        if self.legacy and any(self.joins(other) for other in capturing_streams):
            raise CUDARuntimeError(CAPTURE_IMPLICIT)
        return self in capturing_streams


def merged(*clocks):
    result = {}
    for clock in clocks:
        for stream, number in clock.items():
            if number > result.get(stream, stream.observed):
                result[stream] = number
    return result


def enqueue(stream, name, step=None, reads=(), writes=(), after=()):
    """Queue `step`, which returns False to be tried again. Gives the clock just after it."""
    if stream.is_capturing():
        capturing_streams[stream].add(
            stream, lambda twins, _: enqueue(twins[stream], name, step, reads, writes)
        )
        return {}
    clock = merged(stream.next_clock(), *after)
    number = stream.issued + 1
    uses = [Use(number, name, region, False) for region in reads if region.allocation]
    uses += [Use(number, name, region, True) for region in writes if region.allocation]
    for use in uses:
        _check_use(use, clock)
    for use in uses:
        _remember_use(use, stream)
    stream.issued = number
    stream.queue.append(Work(number, next(_serials), clock, step))
    stream.clock = {**clock, stream: number}
    active_streams.add(stream)
    return stream.clock


def _unordered_uses(allocation, clock):
    for stream, uses in allocation.uses.items():
        horizon = max(clock.get(stream, 0), stream.observed)
        for use in reversed(uses.values()):
            if use.number <= horizon:
                break
            yield use


def _check_use(use, clock):
    allocation = use.region.allocation
    if allocation.freed:
        raise misuse(ILLEGAL_ADDRESS, "liveness", f"{use.name} uses {allocation}, now freed")
    for other in _unordered_uses(allocation, clock):
        if (use.writes or other.writes) and use.region.overlaps(other.region):
            message = f"{use.name} does not wait for {other.name} on another stream: {allocation}"
            ledger.report("race", message)
            return


def _remember_use(use, stream):
    """Keep the latest use of each view, oldest first."""
    uses = use.region.allocation.uses.setdefault(stream, collections.OrderedDict())
    while uses and next(iter(uses.values())).number <= stream.observed:
        uses.popitem(last=False)
    view = use.region.view
    key = memory.address_of(view), view.shape, view.strides, view.itemsize, use.writes
    uses[key] = use
    uses.move_to_end(key)


def _settle_frees():
    while memory.dropped:
        allocation = memory.dropped.popleft()
        # The pool hands the block to its stream's next request, which is safe only after all uses.
        clock = allocation.stream.next_clock() if allocation.stream else {}
        if use := next(_unordered_uses(allocation, clock), None):
            ledger.report("freed in use", f"{allocation} were freed while {use.name} was queued")
            allocation.storage[...] = memory.POISON
        allocation.uses.clear()
        allocation.free()


def reached(clock):
    return all(stream.finished >= number for stream, number in clock.items())


def advance(clock):
    """Run what `clock` depends on and nothing else, as far as peers allow."""
    _settle_frees()
    stalled = set()
    while runnable := [
        stream
        for stream, number in clock.items()
        if stream.finished < number and stream not in stalled and reached(stream.queue[0].after)
    ]:
        # Newest first: of two unordered pieces, the consumer is usually the later one.
        stream = max(runnable, key=lambda stream: stream.queue[0].serial)
        work = stream.queue[0]
        if work.step is not None and work.step() is False:
            stalled.add(stream)
        else:
            stream.finished = stream.queue.popleft().number
            wire.wake_sleepers()
    return reached(clock)


def _observe(clock):
    for stream, number in clock.items():
        stream.observed = max(stream.observed, number)
        if stream.observed == stream.issued:
            active_streams.discard(stream)


def block_until(ready, what, interval=0.05):
    deadline = time.monotonic() + settings.hang_seconds
    while True:
        wire.pump()
        if ready():
            return
        if time.monotonic() > deadline:
            message = f"{what} was still blocked after {settings.hang_seconds:g} s"
            ledger.report("hang", message)
            raise ledger.Hang(message)
        wire.sleep(lock, interval)


def synchronize(clock, what):
    if not advance(clock):
        block_until(lambda: advance(clock), what)
    _observe(clock)


def poll(subject, clock):
    """Whether `clock` is reached. The first poll of new work says no, and runs nothing."""
    if not merged(clock):
        return True
    if subject.last_polled != subject.clock:
        subject.last_polled = subject.clock
        return False
    wire.pump()
    if advance(clock):
        _observe(clock)
        return True
    wire.sleep(lock, 0.001)  # ranks outnumber cores, so a polling loop must not spin
    return False
