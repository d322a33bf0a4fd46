"""Streams and events by integer handle, as the CUDA runtime offers them."""

import itertools
import threading

from . import devices, graphs, ledger, scheduler
from .devices import CUDARuntimeError, misuse
from .scheduler import entry_point

LEGACY, PER_THREAD = 1, 2

_handles = itertools.count(0x5A00_0000_0000, 0x40)  # wide, so that a truncated one is noticed
_streams = {}
_events = {}
_legacy_streams = {}


class _ThreadState(threading.local):
    def __init__(self):
        self.default_streams = {}
        self.held_in_group = set()


this_thread = _ThreadState()


class _Event:
    def __init__(self):
        self.device = devices.in_use()
        self.clock = {}
        self.captured = None  # the graph and the point in it, if it was last recorded in one
        self.last_polled = None


def _look_up(table, handle, what):
    if handle not in table:
        raise misuse(devices.INVALID_HANDLE, "handle", f"{handle:#x} is not a live {what}")
    return table[handle]


def resolve(handle, device=None):
    """The stream behind a handle; the default ones belong to `device`, else the current one."""
    if handle not in (0, LEGACY, PER_THREAD):
        return _look_up(_streams, handle, "stream")
    device = devices.in_use() if device is None else device
    legacy = handle != PER_THREAD
    table = _legacy_streams if legacy else this_thread.default_streams
    if device not in table:
        table.setdefault(device, scheduler.Stream(device, blocking=True, legacy=legacy))
    return table[device]


def create_stream(*, blocking, device=None):
    device = devices.in_use() if device is None else devices.checked(device)
    handle = next(_handles)
    _streams[handle] = scheduler.Stream(device, blocking=blocking)
    return handle


def create_event():
    handle = next(_handles)
    _events[handle] = _Event()
    return handle


def destroy(handle):
    """Forget a stream or an event. Work already queued goes on."""
    _streams.pop(handle, None)
    _events.pop(handle, None)


def _check_not_held(stream, what):
    if stream in this_thread.held_in_group:
        ledger.report("open group", f"{what} misses NCCL calls that still wait for groupEnd")


@entry_point
def record(event_handle, stream_handle):
    event, stream = _look_up(_events, event_handle, "event"), resolve(stream_handle)
    if event.device != stream.device:
        message = f"an event of device {event.device} on a stream of device {stream.device}"
        raise misuse(devices.INVALID_HANDLE, "device", message)
    _check_not_held(stream, "an event")
    if stream.is_capturing():
        event.clock, event.captured = {}, scheduler.capturing_streams[stream].record(stream)
    else:
        event.clock, event.captured = scheduler.enqueue(stream, "an event"), None


@entry_point
def wait_event(stream_handle, event_handle):
    event, stream = _look_up(_events, event_handle, "event"), resolve(stream_handle)
    if event.captured:
        graph, *point = event.captured
        if scheduler.capturing_streams.get(graph.origin) is not graph:
            raise misuse(devices.CAPTURED_EVENT, "capture", "a wait for an ended capture's event")
        graph.wait(stream, *point)
    elif stream.is_capturing():
        raise misuse(devices.CAPTURE_ISOLATION, "capture", "a capture waits for uncaptured work")
    else:
        scheduler.enqueue(stream, "a wait", after=[event.clock])


def order_after(consumer_handle, producer_handle):
    event = create_event()
    record(event, producer_handle)
    wait_event(consumer_handle, event)
    destroy(event)


@entry_point
def event_done(handle):
    event = _look_up(_events, handle, "event")
    graphs.check_is_safe("a query of an event")
    if event.captured:
        raise misuse(devices.CAPTURED_EVENT, "capture", "a query of a captured event")
    return scheduler.poll(event, event.clock)


@entry_point
def synchronize_event(handle):
    scheduler.synchronize(_look_up(_events, handle, "event").clock, "an event's synchronize")


def completion_clock(stream):
    if stream.is_capturing():
        raise CUDARuntimeError(devices.CAPTURE_UNSUPPORTED)
    _check_not_held(stream, "a wait for the stream")
    return stream.next_clock() if stream.legacy else stream.clock


@entry_point
def stream_done(handle):
    stream = resolve(handle)
    graphs.check_is_safe("a query of a stream")
    return scheduler.poll(stream, completion_clock(stream))


@entry_point
def synchronize_stream(handle, device=None):
    scheduler.synchronize(completion_clock(resolve(handle, device)), "a stream's synchronize")


@entry_point
def synchronize_device(device):
    devices.checked(device)
    known = {*scheduler.active_streams, *scheduler.capturing_streams, *this_thread.held_in_group}
    clocks = [completion_clock(stream) for stream in known if stream.device == device]
    scheduler.synchronize(scheduler.merged(*clocks), "a device's synchronize")


@entry_point
def is_capturing(handle):
    return resolve(handle).is_capturing()


@entry_point
def begin_capture(handle, mode):
    graphs.begin(resolve(handle), mode)


@entry_point
def end_capture(handle):
    return graphs.end(resolve(handle))


@entry_point
def launch_graph(graph, handle):
    graph.launch(resolve(handle))
