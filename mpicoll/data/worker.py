"""What a worker process does: runs its stages, and sends their items to the rank."""

from __future__ import annotations

import pickle
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, NoReturn

from mpicoll._launch.output import flush_output
from mpicoll.data.channel import END, ERROR, ITEM, SEEN, Channel
from mpicoll.data.iterators import Iterators
from mpicoll.data.packing import Parts, RemoteTraceback, pack, trace_of, unpack
from mpicoll.errors import quote

FEED = 0  # the stream of dealt items, from the rank; those of the outlets follow


class WorkerError(RuntimeError):
    """A worker died, or raised an exception that cannot be raised again in the rank."""


class _Dismissed(BaseException):
    """The rank has left the epoch."""


def serve(
    channel: Channel,
    build: Callable[[Iterator[Any]], Iterators],
    unread: dict[int, int],
    window: int,
    seen: Callable[[], list[Any]],
) -> None:
    """`unread` has, for each stream that this worker sends, how many items the rank discards.
    `seen` gives what its witnesses have to report, which goes ahead of each item."""
    try:
        iterators = build(_dealt_items(channel))
    except BaseException as error:
        for number in unread:
            channel.put(ERROR, number, _pack_error(error))
        channel.flush()
        return
    with suppress(_Dismissed), closing(iterators):
        outputs = dict(zip(unread, iterators.outputs, strict=True))
        while outputs:
            ready = [number for number in outputs if channel.streams[number].has_room(window)]
            if len(ready) < len(outputs):
                _listen(channel, socket.MSG_DONTWAIT if ready else 0)
            for number in ready:
                if not _send_next(channel, number, outputs[number], unread[number] > 0, seen):
                    del outputs[number]
                unread[number] -= 1
                channel.flush()
                if channel.is_cut:
                    return


def _send_next(
    channel: Channel,
    number: int,
    items: Iterator[Any],
    is_unread: bool,
    seen: Callable[[], list[Any]],
) -> bool:
    try:
        try:
            item = next(items)
        finally:
            if reports := seen():
                channel.put(SEEN, number, [pickle.dumps(reports)], 0)
        channel.put(ITEM, number, pack(None if is_unread else item))
    except StopIteration:
        flush_output()
        channel.put(END, number, [b""])
    except _Dismissed:
        raise
    except BaseException as error:
        channel.put(ERROR, number, _pack_error(error))
    else:
        return True
    return False


def _listen(channel: Channel, flags: int = 0) -> None:
    channel.receive(flags)
    if channel.is_cut:
        raise _Dismissed


def _dealt_items(channel: Channel) -> Iterator[Any]:
    inbox = channel.streams[FEED].inbox
    while True:
        while not inbox:
            _listen(channel)
        kind, parts = channel.take(FEED)
        if kind == END:
            return
        if kind == ERROR:
            raise FeedFailed
        for pickled in unpack(parts):
            yield pickle.loads(pickled)


class FeedFailed(Exception):
    """Marks the place among a worker's items at which the rank raises the dealer's error."""


def _pack_error(error: BaseException) -> Parts:
    pickled = None
    if isinstance(error, Exception):
        with suppress(Exception):
            pickled = pickle.dumps(error)
    return pack((pickled, quote(error), trace_of(error)))


def raise_again(parts: Parts, worker: str) -> NoReturn:
    pickled, summary, trace = unpack(parts)
    error: Exception = WorkerError(f"{worker} raised {summary}")
    with suppress(Exception):
        # Many classes of exception pickle, and then fail to be rebuilt.
        error = pickle.loads(pickled)
    raise error from RemoteTraceback(f"in {worker}:\n{trace}")
