"""Stream capture. A graph keeps what was queued, and queues it anew at each launch.

Each stream of the capture replays on a stream of its own, so only the edges that were captured
order the work. Nothing in a graph holds memory.
"""

import collections
import pathlib
import runpy
import threading

from . import devices, scheduler
from .devices import CUDARuntimeError, misuse

GLOBAL, THREAD_LOCAL, RELAXED = range(3)

_BUILDER = pathlib.Path(__file__).resolve().parents[2] / "standin" / "build.py"
_driver = runpy.run_path(str(_BUILDER))["load"]("libcuda.so.1")


class Graph:
    def __init__(self, origin, mode):
        self.origin, self.mode, self.thread = origin, mode, threading.get_ident()
        self.nodes = []  # each takes the streams and the clocks of a replay
        self.last = {}  # of each stream: how many nodes of each stream come before its end
        self.is_alive = True
        self.join(origin)

    def join(self, stream):
        scheduler.capturing_streams[stream] = self
        self.last.setdefault(stream, collections.Counter())

    def add(self, stream, node):
        self.nodes.append(node)
        self.last[stream][stream] += 1

    def record(self, stream):
        """Returns what an event needs to remember."""
        point = object()
        self.nodes.append(lambda twins, clocks: clocks.update({point: twins[stream].clock}))
        return self, point, self.last[stream].copy()

    def wait(self, stream, point, before):
        self.join(stream)
        self.last[stream] |= before
        self.nodes.append(
            lambda twins, clocks: scheduler.enqueue(twins[stream], "an edge", after=[clocks[point]])
        )

    def end(self):
        for stream in self.last:
            del scheduler.capturing_streams[stream]
        if any(self.last[self.origin][stream] < own[stream] for stream, own in self.last.items()):
            raise misuse(devices.CAPTURE_UNJOINED, "capture", "a stream was not joined back")

    def launch(self, stream):
        twins = {each: scheduler.Stream(each.device, blocking=False) for each in self.last}
        clocks = {}
        for twin in twins.values():
            scheduler.enqueue(twin, "a graph's start", after=[stream.next_clock()])
        for node in self.nodes:
            node(twins, clocks)
        scheduler.enqueue(stream, "a graph's end", after=[twin.clock for twin in twins.values()])


def begin(stream, mode):
    if stream.is_capturing():
        raise CUDARuntimeError(devices.ILLEGAL_STATE)
    Graph(stream, mode)


def end(stream):
    graph = scheduler.capturing_streams.get(stream)
    if graph is None or graph.origin is not stream:
        raise CUDARuntimeError(devices.ILLEGAL_STATE)
    graph.end()
    return graph


def check_is_safe(what):
    """For the calls that CUDA forbids during a capture, even on other streams and threads."""
    own_mode, thread = _driver.standinCaptureMode(), threading.get_ident()
    for graph in scheduler.capturing_streams.values() if own_mode != RELAXED else ():
        if graph.mode != RELAXED if graph.thread == thread else graph.mode == own_mode == GLOBAL:
            raise misuse(devices.CAPTURE_UNSUPPORTED, "capture", f"{what} ruins a capture")
