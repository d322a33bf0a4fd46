"""Finds the ranks that a group's set-up waits for. Nothing is sent before the deadline.

The group has no communicator yet, so this goes over the one that it is to be copied from.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from mpi4py import MPI

from mpicoll._clock import awake
from mpicoll._engine.inner import Program
from mpicoll.errors import CollectiveTimeout, name_ranks

_LOOK_SECONDS = 0.02
_ANSWER_SECONDS = 0.75
# They are no pickles, so a `recv` of the program's that takes one raises.
_QUESTION, _ANSWER = b"?mpicoll set-up", b"!mpicoll set-up"
_BELOW_LAST_TAG = 11  # programs use the last one


@dataclass
class _Ledger:
    """A communicator's messages by peer, over all attempts."""

    sent: Counter[int] = field(default_factory=Counter)
    received: Counter[int] = field(default_factory=Counter)


@cache
def _ledger_key() -> int:
    return MPI.Comm.Create_keyval()


class RollCall:
    def __init__(self, comm: MPI.Intracomm, timeout: float | None) -> None:
        self._comm, self._timeout = comm, timeout
        self._tag = int(MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) - _BELOW_LAST_TAG
        kept = comm.Get_attr(_ledger_key())
        self._ledger = kept if isinstance(kept, _Ledger) else _Ledger()
        self._look_at, self._deadline = awake() + _LOOK_SECONDS, awake() + (timeout or math.inf)
        self._ends_at, self._is_clearing = math.inf, False
        self._askers: set[int] = set()
        self._answerers: set[int] = set()

    def is_over(self) -> bool:
        """To be polled while the set-up waits."""
        if (now := awake()) < self._look_at:
            return False
        self._look_at = now + _LOOK_SECONDS
        if now > self._deadline:
            self._deadline, self._ends_at = math.inf, now + _ANSWER_SECONDS
            self._answerers.clear()
            for peer in self._peers():
                self._send(_QUESTION, peer)
        while letter := self._receive():
            peer, text = letter
            (self._askers if text == _QUESTION else self._answerers).add(peer)
            if text == _QUESTION and not self._is_clearing:
                self._send(_ANSWER, peer)
        return now > self._ends_at

    def error(self, context: str) -> CollectiveTimeout:
        limit, silent = f"within {self._timeout:g} s", self._peers() - self._answerers
        remedy = "All ranks have to call init or from_mpi, in the same order"
        # One that asked and gives no answer was here, and has met its own deadline.
        if absent := silent - self._askers:
            text = f"{name_ranks(absent)} did not arrive {limit}. {remedy}"
        elif silent:
            text = (
                f"{name_ranks(silent)} had given up waiting, and did not return {limit}. {remedy}"
            )
        else:
            text = f"all ranks arrived, but did not finish {limit}. Raise the timeout"
        return CollectiveTimeout(f"{context}: {text}.", absent or silent)

    def sent(self) -> dict[int, int]:
        """For `clear`. Until that is done, no answer adds to it."""
        self._is_clearing = True
        return dict(self._ledger.sent)

    def clear(self, sent: Sequence[Mapping[int, int]]) -> Program[None]:
        """Takes what earlier roll calls left, so that the program's own receives never meet it."""
        rank = self._comm.rank
        for peer, counts in enumerate(sent):
            while counts and self._ledger.received[peer] < counts.get(rank, 0):
                yield self._receive() is not None
        self._is_clearing = False

    def _peers(self) -> set[int]:
        return set(range(self._comm.size)) - {self._comm.rank}

    def _send(self, text: bytes, peer: int) -> None:
        with suppress(MPI.Exception):  # it is dead
            self._comm.Isend(text, peer, self._tag).Free()
            self._count(self._ledger.sent, peer)

    def _receive(self) -> tuple[int, bytes] | None:
        status, text = MPI.Status(), bytearray(len(_QUESTION))
        if not (message := self._comm.Improbe(MPI.ANY_SOURCE, self._tag, status)):
            return None
        message.Recv(text)
        self._count(self._ledger.received, status.source)
        return status.source, bytes(text)

    def _count(self, counts: Counter[int], peer: int) -> None:
        counts[peer] += 1
        self._comm.Set_attr(_ledger_key(), self._ledger)
