"""NCCL's entry points: groups, who may call when, the log, and injected faults."""

import atexit
import concurrent.futures
import contextlib
import itertools
import os
import threading
import time

from .. import devices, ledger, streams
from ..devices import CUDARuntimeError
from . import CUDA_ERROR, INVALID_USAGE, Failure, bootstrap, communicator, faults, launches
from .communicator import Communicator
from .transfers import Collective, PointToPoint, refuse

_IN_PROGRESS = 7
_group_numbers = itertools.count()
_open_groups = {}


class _Group:
    def __init__(self):
        self.number = next(_group_numbers)
        self.depth = 0
        self.transfers = []
        self.claims = contextlib.ExitStack()
        self.status = 0


def _group():
    return _open_groups.get(threading.current_thread())


def open_groups():
    """Groups that cannot be in mid-use: the caller's, and those of threads that have ended."""
    return [
        ledger.Violation("open group", f"{thread.name} called groupStart without groupEnd")
        for thread in list(_open_groups)
        if thread is threading.current_thread() or not thread.is_alive()
    ]


@atexit.register
def _report_open_groups():
    for violation in open_groups():
        ledger.report(*violation)


def _log(name, handle=None, **arguments):
    communicator.host_id()
    ledger.counters["cuda_calls"] += 1
    group = _group()
    nesting = (group.depth, group.number) if group else (0, None)
    ledger.calls.append(ledger.Call(name, handle, arguments, *nesting))


def look_up(handle):
    comm = communicator.live.get(handle)
    if comm is None:
        raise refuse("use after destroy", "a communicator was used after destroy or abort")
    return comm


@contextlib.contextmanager
def _claim(comm, name):
    """Mark the communicator as in use by this thread."""
    if not comm.in_use.acquire(blocking=False):
        ledger.report("threads", f"{name} on {comm} while another thread is inside NCCL with it")
        raise Failure(INVALID_USAGE)
    comm.last_thread = threading.get_ident()
    try:
        yield
    finally:
        comm.in_use.release()


def _check_outside_group(name):
    if _group():
        ledger.report("open group", f"{name} was called before groupEnd")


def get_unique_id():
    _log("get_unique_id")
    faults.strike("get_unique_id")
    return bootstrap.new_id()


def init(size, unique_id, rank, device=None):
    _log("init", size=size, rank=rank)
    _check_outside_group("init")
    try:
        device = devices.current() if device is None else devices.checked(device)
    except CUDARuntimeError as error:
        raise Failure(CUDA_ERROR) from error
    if not 0 <= rank < size:
        raise refuse("argument", f"init got rank {rank} of {size}")
    if os.environ.get("NCCL_COMM_BLOCKING") == "0":
        raise Failure(_IN_PROGRESS)
    late_status = faults.strike("init")
    comm = Communicator(unique_id, size, rank, device)
    comm.start()
    if late_status:
        comm.abort()
        raise Failure(late_status)
    return comm.handle


def init_all(device_list):
    unique_id, size = bootstrap.new_id(), len(device_list)
    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        return list(pool.map(init, [size] * size, [unique_id] * size, range(size), device_list))


def split(handle, color, key):
    _log("commSplit", handle, color=color, key=key)
    comm = look_up(handle)
    with _claim(comm, "commSplit"):
        if comm.launches:
            ledger.report("split", f"{comm} was split with work outstanding")
        part = comm.split_with(color, key)
    if part is None:
        return 0
    unique_id, size, rank = part
    return init(size, unique_id, rank, comm.device)


def end(name, handle):
    """Destroy or abort. Either returns only once the graphs that captured it are gone."""
    _log(name, handle)
    _check_outside_group(name)
    comm = look_up(handle)
    try:
        with _claim(comm, name):
            faults.strike(name)
            if name == "destroy":
                comm.destroy()
    finally:
        comm.abort()
    while any(graph.is_alive for graph in comm.graphs):
        time.sleep(0.01)


def group_start():
    _open_groups.setdefault(threading.current_thread(), _group() or _Group()).depth += 1
    _log("groupStart")


def group_end():
    _log("groupEnd")
    group = _group()
    if group is None:
        ledger.report("open group", "groupEnd without groupStart")
        raise Failure(INVALID_USAGE)
    group.depth -= 1
    if group.depth:
        return
    del _open_groups[threading.current_thread()]
    streams.this_thread.held_in_group.clear()
    with group.claims:
        faults.strike("groupEnd")
        if group.status:
            raise Failure(group.status)
        if group.transfers:
            launches.launch(group.transfers)


def _prepare(name, comm, stream_handle, arguments):
    asynchronous_error = faults.strike(name)
    if comm.error:
        raise Failure(comm.error)
    try:
        stream = streams.resolve(stream_handle, comm.device)
    except CUDARuntimeError as error:
        raise Failure(CUDA_ERROR) from error
    kind = PointToPoint if name in ("send", "recv") else Collective
    prepared = kind(name, comm, stream, **arguments)
    prepared.asynchronous_error = asynchronous_error
    return prepared


def transfer(name, handle, stream, **arguments):
    _log(name, handle, stream=stream, **arguments)
    group = _group()
    try:
        comm = look_up(handle)
        with _claim(comm, name):
            prepared = _prepare(name, comm, stream, arguments)
            is_collective = isinstance(prepared, Collective)
            if is_collective and not prepared.count:
                return
            if group is None or (is_collective and comm.size == 1):
                launches.launch([prepared])
            else:
                group.claims.enter_context(_claim(comm, name))
                group.transfers.append(prepared)
                streams.this_thread.held_in_group.add(prepared.stream)
    except Failure as failure:
        if group:
            group.status = failure.status
        raise
