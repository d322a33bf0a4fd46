"""Compares signatures over MPI by recursive doubling, with a small payload riding along.

In each round two ranks swap their messages and merge them, so after log N rounds every rank holds
the verdict on all.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from mpi4py import MPI

from mpicoll.step import (
    AGREED,
    DEVICE,
    DIFFERENT,
    DONE,
    FAULTY,
    NOTED,
    UNSIZED,
    Program,
    Step,
    Verdict,
    read_note,
)
from mpicoll.transports.interface import Meeting
from mpicoll.transports.mpi import riding
from mpicoll.transports.mpi.cube import Cube
from mpicoll.transports.mpi.link import MEETING_TAG, Link, abandon, is_over, keep_for_ever
from mpicoll.transports.mpi.riding import CALL_BYTES, DATA, HEADER_BYTES, LONGEST_MESSAGE, Ride

# What a rank does with the message that it gets in a round.
_NONE, _FROM_LOWER, _FROM_HIGHER, _FINAL = range(4)

_MOST_SENDS = 256


class MpiMeeting(Meeting):
    name = "mpi"

    def __init__(self, link: Link) -> None:
        self._link = link
        self._outbox, self._inbox = bytearray(LONGEST_MESSAGE), bytearray(LONGEST_MESSAGE)
        # Persistent requests, which cost half as much as new ones. By peer, and a send's length.
        self._sends: dict[tuple[int, int], MPI.Prequest] = {}
        self._receives: dict[int, MPI.Prequest] = {}
        cube = Cube(link.rank, link.size)
        # Each round's peer, whether this rank sends to it, and what it gets.
        self._rounds = [
            (peer, True, _FROM_LOWER if cube.corner & bit else _FROM_HIGHER)
            for bit, peer in cube.edges
        ]
        if cube.host is not None:
            self._rounds = [(cube.host, True, _FINAL)]
        elif cube.guest is not None:
            first, last = (cube.guest, False, _FROM_HIGHER), (cube.guest, True, _NONE)
            self._rounds = [first, *self._rounds, last]

    def meet(self, step: Step) -> Program[Verdict]:
        link, outbox, inbox = self._link, self._outbox, self._inbox
        ride: Ride | None = step.memo
        if ride is None or ride.label is not step.label:
            ride = step.memo = Ride(step, link.rank, link.size, outbox, inbox)
        header, length, fold = ride.header, ride.length, ride.fold
        outbox[: ride.body_start] = ride.opening
        if ride.is_plain:
            ride.totals[...] = step.source
        elif ride.loads:
            ride.load(step, outbox)

        for peer, sends, gets in self._rounds:
            if sends:
                sending = self._sends.get((peer, length)) or self._new_send(peer, length)
                sending.Start()
            if gets:
                receiving = self._receives.get(peer) or self._new_receive(peer)
                receiving.Start()
            while sends and not sending.Test():
                yield False
            if not gets:
                break
            while not receiving.Test():
                yield False
            if gets != _FINAL and inbox.startswith(header):
                if length == HEADER_BYTES:
                    continue
                if fold is not None:
                    if gets == _FROM_LOWER:
                        ride.fold_lower()
                        outbox[HEADER_BYTES:length] = inbox[HEADER_BYTES:length]
                    else:
                        ride.fold_higher()
                    continue
            mine, theirs, merged = ride.last_join
            if header != mine or not inbox.startswith(theirs):
                theirs = bytes(inbox[: DATA.unpack_from(inbox, CALL_BYTES)[-1]])
                pair = (inbox, outbox) if gets == _FROM_LOWER else (outbox, inbox)
                merged = theirs if gets == _FINAL else bytes(riding.join(*pair))
                if not ride.rides and length == ride.body_start:
                    ride.last_join = header, theirs, merged
            header, length = merged[:HEADER_BYTES], len(merged)
            outbox[:length] = merged

        if ride.is_plain and header == ride.header:
            if step.target is not None:
                step.target[...] = ride.totals
            return DONE
        _, flags, note_bytes, _ = DATA.unpack_from(header, CALL_BYTES)
        if flags & FAULTY or flags & (UNSIZED | NOTED) == UNSIZED:
            return DIFFERENT
        body_start, rides = HEADER_BYTES + note_bytes, ride.rides
        if step.flags & UNSIZED:
            step.learn(*read_note(bytes(outbox[HEADER_BYTES:body_start])))
            rides = riding.rides(step, link.size)
        step.met = flags
        if not rides or flags & DEVICE:
            return AGREED
        if step.target is not None and step.block:
            ride.unload(step, memoryview(outbox)[body_start:length], link.rank, link.size)
        return DONE

    def _new_send(self, peer: int, length: int) -> MPI.Prequest:
        if len(self._sends) >= _MOST_SENDS:
            self._sends.pop(next(iter(self._sends))).Free()
        message = self._outbox, length, MPI.BYTE
        request = self._link.persistent(message, peer, MEETING_TAG, sends=True)
        return self._sends.setdefault((peer, length), request)

    def _new_receive(self, peer: int) -> MPI.Prequest:
        request = self._link.persistent(self._inbox, peer, MEETING_TAG, sends=False)
        return self._receives.setdefault(peer, request)

    def abandon(self) -> None:
        keep_for_ever(self._outbox, self._inbox)
        abandon(_take_active(self._receives), _take_active(self._sends))

    def release(self) -> None:
        for requests in (self._sends, self._receives):
            while requests:
                with suppress(MPI.Exception):
                    requests.popitem()[1].free()


def _take_active(requests: dict[Any, MPI.Prequest]) -> list[MPI.Prequest]:
    return [requests.pop(key) for key in list(requests) if not is_over(requests[key])]
