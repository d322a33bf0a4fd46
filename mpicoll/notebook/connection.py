"""The notebook's line to its engines. All use of ipyparallel's client is here."""

from __future__ import annotations

import pickle
import signal
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from copy import copy
from typing import Any

import ipyparallel

from mpicoll.errors import name_ranks
from mpicoll.notebook.failures import ClusterClosedError
from mpicoll.notebook.processes import Processes
from mpicoll.notebook.reports import REQUEST

Listener = Callable[[dict[str, Any]], None]

_EXIT_SECONDS = 5
_RESTART = "mpicoll.notebook.start() starts a new cluster"


class _Client(ipyparallel.Client):  # type: ignore[misc]
    def activate(self, *_: object) -> None:
        """It would register ipyparallel's own %px, which nothing watches over."""


class Connection:
    """An engine's id is its rank."""

    def __init__(self, processes: Processes, info: dict[str, Any]) -> None:
        self.processes = processes
        self.ranks = range(len(processes.places))
        self.closed: ClusterClosedError | None = None
        self.client = _Client(info, timeout=processes.start_timeout)
        self._closing = threading.Lock()
        try:
            processes.wait_for(lambda: len(self.client.ids) == len(self.ranks), "the engines")
        except BaseException:
            self.client.close(linger=0)
            raise
        self._addresses = self.client._build_targets(self.ranks)[0]

    def execute(self, rank: int, code: str, name: str, listener: Listener) -> Future[Any]:
        """The future's result is the reply, or an error that ipyparallel made of it."""
        send = self.client.send_execute_request
        return self._queue(send, rank, listener, code, silent=False, metadata={"label": name})

    def apply(
        self, rank: int, function: Callable[..., Any], *args: Any, listener: Listener | None = None
    ) -> Future[Any]:
        return self._queue(self.client.send_apply_request, rank, listener, function, args)

    def _queue(
        self, send: Any, rank: int, listener: Listener | None, *args: Any, **options: Any
    ) -> Future[Any]:
        def hook(future: Any) -> None:
            future.iopub_callbacks.extend([listener] if listener else [])

        reply: Future[Any] = send(
            self.client._mux_stream,
            *args,
            ident=self._addresses[rank],
            message_future_hook=hook,
            **options,
        )
        return reply

    def ask(self, rank: int, method: str, *args: object) -> Future[Any]:
        """Calls a method of the rank's Engine, also while a cell runs there. See `answer`."""
        return self._control(rank, REQUEST, buffers=[pickle.dumps((method, args))])

    @staticmethod
    def answer(asked: Future[Any]) -> Any:
        answer = pickle.loads(asked.result()["buffers"][0])
        if isinstance(answer, Exception):
            raise answer
        return answer

    def interrupt(self, ranks: Iterable[int]) -> None:
        # Not through the launcher, which takes SIGINT for the end of the job.
        for rank in ranks:
            self._control(rank, "signal_request", content={"sig": int(signal.SIGINT)})

    def _control(self, rank: int, kind: str, **parts: Any) -> Future[Any]:
        stream, address = self.client._control_stream, self._addresses[rank]
        reply: Future[Any] = self.client._send(stream, kind, ident=address, **parts)
        return reply

    @property
    def has_ended(self) -> bool:
        return bool(self.closed or self.processes.ending() or self._lost())

    def check(self) -> None:
        """Raises ClusterClosedError unless all engines are there."""
        with self._closing:
            if self.closed is None and self.has_ended:
                self._close(self._explain_death())
        if self.closed is not None:
            raise copy(self.closed)

    def close(self, reason: str, *, gently: bool = False) -> None:
        """`gently` lets idle engines exit by themselves, which flushes their files."""
        with self._closing:
            if self.closed is not None:
                return
            try:
                if gently and not self.processes.ending():
                    for rank in self.ranks:
                        self.ask(rank, "exit")
                    self.processes.wait_for_job(_EXIT_SECONDS)
            finally:
                self._close(ClusterClosedError(f"{reason}. {_RESTART}."))

    def _close(self, error: ClusterClosedError) -> None:
        self.closed = error
        self.client.close(linger=0)
        self.processes.end()

    def _lost(self) -> list[int]:
        return sorted(set(self.ranks).difference(self.client.ids))

    def _explain_death(self) -> ClusterClosedError:
        processes, ranks = self.processes, self._lost()
        processes.wait_for_job(1)  # for the last of its output
        if first := processes.first_exit():
            ranks, cause = [first[0]], f"rank {first[0]} {first[1]}"
        else:
            cause = processes.ending() or f"{name_ranks(ranks)} stopped answering"
        hint = " Look for a lack of memory." if "SIGKILL" in cause else ""
        return ClusterClosedError(
            f"{cause}, which ended the cluster.{hint} The engines' variables are lost. {_RESTART}."
            f"{processes.last_output()}",
            ranks,
        )
