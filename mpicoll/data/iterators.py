"""Joins the stages that run in one process into iterators, for one epoch."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

from mpicoll.data.topology import Topology

Start = Callable[[int, list[Iterator[Any]]], Iterable[Any]]

# Each stage takes a frame or two while it pulls an item, and Python allows a thread about 1,000.
_DEEPEST = 200


class Iterators:
    """`outputs` has an iterator for each outlet. `supplied` stages are those that run elsewhere."""

    def __init__(
        self,
        topology: Topology,
        outlets: Sequence[int],
        start: Start,
        supplied: Mapping[int, Iterator[Any]],
    ) -> None:
        members = sorted(topology.upstream(outlets, leaves=supplied))
        inputs = {n: [] if n in supplied else topology.inputs[n] for n in members}
        readers = Counter([*outlets, *(source for n in members for source in inputs[n])])
        taps: dict[int, list[Iterator[Any]]] = {}
        depths: dict[int, int] = {}
        with ExitStack() as self._cleanup:
            for number in members:
                sources = [taps[source].pop() for source in inputs[number]]
                items = supplied[number] if number in supplied else iter(start(number, sources))
                self._own(items)
                depth = 1 + max((depths[source] for source in inputs[number]), default=0)
                if depth > _DEEPEST:
                    items, depth = self._own(_on_fresh_stack(items)), 1
                if readers[number] > 1:
                    tee = _Tee(items, readers[number])
                    taps[number] = [self._own(tee.read(queue)) for queue in tee.queues]
                    depth += 1
                else:
                    taps[number] = [items]
                depths[number] = depth
            self.outputs = [taps[outlet].pop() for outlet in outlets]
            self._cleanup = self._cleanup.pop_all()

    def _own(self, items: Iterator[Any]) -> Iterator[Any]:
        if isinstance(items, Generator):
            self._cleanup.callback(_close, items)
        return items

    def wrap(self, wrapper: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self.outputs = [wrapper(items) for items in self.outputs]

    def close(self) -> None:
        """Runs the stages' `finally` blocks, from the last stage to the sources."""
        self._cleanup.close()


def _close(items: Generator[Any, None, None]) -> None:
    if not getattr(items, "gi_running", False):  # on another thread, whose caller was interrupted
        items.close()


class _Tee:
    """Unlike itertools.tee, it frees each item at once, and shows an error to every reader."""

    def __init__(self, items: Iterator[Any], readers: int) -> None:
        self.queues: list[deque[Any]] = [deque() for _ in range(readers)]
        self._items = items
        self._error: BaseException | None = None

    def read(self, mine: deque[Any]) -> Iterator[Any]:
        while mine or self._advance():
            yield mine.popleft()

    def _advance(self) -> bool:
        if self._error is not None:
            raise self._error
        try:
            item = next(self._items)
        except StopIteration:
            return False
        except BaseException as error:
            self._error = error
            raise
        for queue in self.queues:
            queue.append(item)
        return True


def _on_fresh_stack(items: Iterator[Any]) -> Iterator[Any]:
    """Pulls each item on a thread of its own, so that no depth meets the recursion limit."""
    requests: SimpleQueue[bool] = SimpleQueue()
    replies: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def pull() -> None:
        while requests.get():
            try:
                replies.put((next(items), None))
            except BaseException as error:
                replies.put((None, error))

    threading.Thread(target=pull, name="mpicoll-stages", daemon=True).start()
    try:
        while True:
            requests.put(True)
            item, error = replies.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            yield item
    finally:
        requests.put(False)
