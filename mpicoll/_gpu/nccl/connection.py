"""Starts an NCCL communicator on all of a party's ranks, or on none."""

from __future__ import annotations

import ctypes
import importlib
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from mpicoll._engine import _native
from mpicoll._engine.inner import Program
from mpicoll._gpu.device import DeviceChoice, Gpu, NoGpu
from mpicoll._gpu.nccl import watchdog
from mpicoll._launch.resilience import is_resilient
from mpicoll.errors import TransportFailure, Unavailable, name_ranks, quote, raise_first_problem

Allgather = Callable[[Any], Program[list[Any]]]

_SHARED_GPUS_FROM = 23003  # the version that brought NCCL_MULTI_RANK_GPU_ENABLE
_ASK_AGAIN_SECONDS = 0.02
_ABORT_SECONDS = 0.25
_LOCAL_CALL_SECONDS = 30  # for what waits for no peer
_STARTING = "starting"
_DEBUG = "NCCL_DEBUG=INFO shows why"
_ECHO = "NCCL_ERROR_REMOTE_ERROR"  # what a rank sees of another's failure
_ROUNDS_FOR_THE_CAUSE = 25
# CuPy's table of statuses ends before these, and it raises KeyError for them.
_LATER_STATUSES = {7: "NCCL_IN_PROGRESS", 8: "NCCL_ERROR_TIMEOUT"}

_aborting: set[threading.Thread] = set()


class Party(NamedTuple):
    """A group, or two of its ranks."""

    members: list[int]  # ranks of the group, in the communicator's order
    rank: int  # in the communicator
    allgather: Allgather


class Offer(NamedTuple):
    problem: str | None
    version: int = 0
    gpu: tuple[str, str] = ("", "")  # the host as NCCL sees it, and the bus id
    may_share: bool = False


class Connection:
    """A communicator. It is used only under the lock of its group's state."""

    def __init__(self, nccl: Any, comm: Any, gpu: Gpu, members: list[int]) -> None:
        self.nccl, self.comm, self.gpu = nccl, comm, gpu
        self.size = len(members)
        self.index_of = {rank: index for index, rank in enumerate(members)}
        self.call_names: list[str] = []  # by kind, for the engine
        self.is_in_graph = False

    def check(self) -> None:
        try:
            if self.comm is not None:
                self.comm.check_async_error()
        except (self.nccl.NcclError, KeyError) as error:
            raise self.explain(error) from error

    def explain(self, error: BaseException) -> BaseException:
        """What to raise for an exception that has come out of the binding."""
        if (status := _status_in(error, self.nccl)) is None:
            return error
        return TransportFailure(f"{status} ({_DEBUG})")

    def abort(self) -> None:
        """Releases its kernels and frees it. `destroy` would wait for the node's other ranks."""
        comm, self.comm = self.comm, None
        if comm is None:
            return

        def run() -> None:
            with suppress(Exception), self.gpu.current():
                comm.abort()
            _aborting.discard(thread)

        # NCCL then waits for the device, where another communicator's kernel may be stuck until
        # this very thread goes on to abort that one too.
        thread = threading.Thread(target=run, name="mpicoll-abort", daemon=True)
        # It also waits until every graph that has captured it is gone, which may be never.
        if not self.is_in_graph:
            _aborting.add(thread)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting
            if self.is_in_graph:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(comm))  # its end would wait too
            else:
                _watched(run)
        else:
            thread.join(_ABORT_SECONDS)


def _watched(function: Callable[[], Any], deed: str = "aborting a communicator") -> Any:
    return _native.watched(deed, _LOCAL_CALL_SECONDS, function)


def finish_aborts() -> None:
    """At exit, so that CUDA is not unloaded under a thread that is inside NCCL."""
    for thread in filter(threading.Thread.is_alive, _aborting.copy()):
        _watched(thread.join)


def _status_in(error: BaseException, nccl: Any) -> str | None:
    if isinstance(error, nccl.NcclError):
        return str(error)
    if type(error) is KeyError and len(error.args) == 1 and type(code := error.args[0]) is int:
        return _LATER_STATUSES.get(code, f"NCCL's status {code}")
    return None


def _binding() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its own, when there is no library; ours says the same
        return importlib.import_module("cupy.cuda.nccl")


def _host_identity() -> str:
    boot = ""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        boot = file.read()
    return os.environ.get("NCCL_HOSTID") or os.uname().nodename + boot


def _offer(choice: DeviceChoice) -> Offer:
    # The device comes first: NCCL is left unusable by a start that finds none.
    try:
        gpu = choice.gpu()
        nccl = _binding()
        if not nccl.available:
            return Offer("NCCL is not installed. Install nvidia-nccl-cu12 or nvidia-nccl-cu13")
        if os.environ.get("NCCL_COMM_BLOCKING") == "0":
            return Offer("NCCL_COMM_BLOCKING=0 is set, which CuPy cannot work with. Unset it")
        version = nccl.get_version()
        bus = gpu.runtime.deviceGetPCIBusId(gpu.index)
    except NoGpu as reason:
        return Offer(str(reason))
    except Exception as error:
        return Offer(f"CuPy or NCCL does not load ({quote(error)}). Reinstall them")
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1" and version >= _SHARED_GPUS_FROM
    return Offer(None, version, (_host_identity(), bus), may_share)


def _check_offers(offers: list[Offer], members: list[int]) -> None:
    raise_first_problem([offer.problem for offer in offers], members)
    if odd := [
        rank for rank, o in zip(members, offers, strict=True) if o.version != offers[0].version
    ]:
        raise Unavailable(
            f"the NCCL version of {name_ranks(odd)} is not that of rank {members[0]}. Load the "
            "same one everywhere",
            odd,
        )
    users = defaultdict(list)
    for rank, offer in zip(members, offers, strict=True):
        users[offer.gpu].append(rank)
    all_may_share = all(offer.may_share for offer in offers)
    for (_, bus), ranks in users.items():
        if len(ranks) > 1 and not all_may_share:
            raise Unavailable(
                f"{name_ranks(ranks)} share the GPU at {bus}, which NCCL refuses. Start one rank "
                "for each GPU",
                ranks,
            )


def _connect_pairs(nccl: Any, comm: Any, party: Party, words: int, stream: int) -> None:
    """NCCL connects a pair inside its first transfer, and waits there even for a dead peer."""
    nccl.groupStart()
    try:
        for peer in range(len(party.members)):
            if peer != party.rank:
                comm.recv(words + 4 * peer, 1, nccl.NCCL_INT32, peer, stream)
                comm.send(words + 4 * party.rank, 1, nccl.NCCL_INT32, peer, stream)
    finally:
        nccl.groupEnd()


class _Start:
    """Starts the communicator on a thread, since NCCL waits for ever for a rank that has failed."""

    def __init__(self, gpu: Gpu, party: Party, unique_id: object) -> None:
        self.connection: Connection | None = None
        self._gpu = gpu
        self._problem: str | None = None
        self._warmed_up: Any = None
        self._lock = threading.Lock()
        self._is_running, self._is_wanted = True, True
        self._thread = threading.Thread(
            target=self._run, args=(party, unique_id), name="mpicoll-connect", daemon=True
        )
        self._thread.start()

    def _run(self, party: Party, unique_id: object) -> None:
        gpu, nccl = self._gpu, _binding()
        stream = gpu.nccl_handle
        try:
            gpu.runtime.setDevice(gpu.index)
            comm = nccl.NcclCommunicator(len(party.members), unique_id, party.rank)
            self.connection = Connection(nccl, comm, gpu, party.members)
            # Faults of peer access show only at the first collective, while falling back is easy.
            if self._is_wanted:
                with gpu.on(stream):
                    words = gpu.cupy.zeros(len(party.members), "int32")
                comm.allReduce(
                    words.data.ptr, words.data.ptr, 1, nccl.NCCL_INT32, nccl.NCCL_SUM, stream
                )
                if is_resilient():
                    _connect_pairs(nccl, comm, party, words.data.ptr, stream)
                self._warmed_up = gpu.mark(stream)
        except Exception as error:
            reason = _status_in(error, nccl) or quote(error)
            self._problem = f"NCCL does not start ({reason}). {_DEBUG}"
        with self._lock:
            self._is_running = False
        if not self._is_wanted:
            self.give_up()

    def state(self) -> str | None:
        """None once it works; else _STARTING, or the problem."""
        if self._is_running:
            return _STARTING
        if self._problem is None and self.connection is not None:
            try:
                self.connection.check()
            except TransportFailure as error:
                self._problem = f"NCCL fails its first collective: {error}"
        return self._problem or (None if self._gpu.is_done(self._warmed_up) else _STARTING)

    def give_up(self) -> None:
        """If the thread is still inside NCCL, it aborts the communicator when it comes out."""
        with self._lock:
            self._is_wanted = False
            connection = None if self._is_running else self.connection
            if connection is not None:
                self.connection = None
        if connection is not None:
            connection.abort()


def connect(choice: DeviceChoice, party: Party) -> Program[Connection]:
    """Raises Unavailable on every member alike."""
    _check_offers((yield from party.allgather(_offer(choice))), party.members)
    watchdog.start()
    if is_resilient():  # else NCCL also connects each algorithm inside its first use
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    problem = unique_id = None
    if party.rank == 0:
        try:
            unique_id = _watched(_binding().get_unique_id, "making NCCL's id")
        except Exception as error:
            problem = f"NCCL cannot make its id ({quote(error)}). {_DEBUG}"
    # The id's type depends on the version of CuPy, so it travels as it is.
    problem, unique_id = (yield from party.allgather((problem, unique_id)))[0]
    raise_first_problem([problem], party.members)

    start = _Start(choice.gpu(), party, unique_id)
    rounds_of_echoes = 0
    try:
        while True:
            ask_at = time.monotonic() + _ASK_AGAIN_SECONDS
            while start.state() == _STARTING and time.monotonic() < ask_at:
                yield False
            states = yield from party.allgather(start.state())
            problems = [None if s == _STARTING else s for s in states]
            raise_first_problem(
                [p if _ECHO not in str(p) else None for p in problems], party.members
            )
            rounds_of_echoes += any(problems)
            if _STARTING not in states or rounds_of_echoes > _ROUNDS_FOR_THE_CAUSE:
                raise_first_problem(problems, party.members)
            if not any(states):
                assert start.connection is not None
                return start.connection
    except BaseException:
        start.give_up()
        raise
