"""One pass over a pipeline on one rank: its workers, its share, and the stages that stay here."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from threading import get_ident
from typing import Any

from mpicoll._weak import WeakKeys
from mpicoll.data.channel import Channel
from mpicoll.data.dealer import Dealer
from mpicoll.data.iterators import Iterators
from mpicoll.data.node import Context, derive_seed
from mpicoll.data.peers import Peers, before_exit
from mpicoll.data.plan import Plan
from mpicoll.data.pool import Pool
from mpicoll.data.share import Share
from mpicoll.data.state import Place
from mpicoll.data.worker import FEED, serve

_epochs: WeakKeys[Epoch, None] = WeakKeys()


@atexit.register
def _leave_open_loops() -> None:
    for epoch in _epochs.alive():
        epoch.stop()
    before_exit()


class Epoch:
    def __init__(self, plan: Plan, peers: Peers, place: Place, prefetch: int) -> None:
        self.is_stopped = False
        self._plan, self._peers, self._place, self._prefetch = plan, peers, place, prefetch
        self._process, self._thread = os.getpid(), get_ident()
        self._locksteps = peers.locksteps()
        self._share: Share | None = None
        self._pool = Pool(plan.rank, prefetch)
        self._cleanup = ExitStack()
        self._unread = plan.unread({plan.topology.root: place.position}, plan.in_main)
        self._streams = {outlet: FEED + 1 + index for index, outlet in enumerate(plan.outlets)}
        _epochs.setdefault(self, None)

    def start(self, is_empty: bool) -> Iterator[Any]:
        """The epoch's items from its beginning; with `is_empty`, none for this rank."""
        plan, pool = self._plan, self._pool
        self._cleanup.callback(pool.close)
        try:
            self._peers.await_last_reader()
            for stage in plan.topology.stages:
                stage._begin_epoch()
            if not is_empty:
                self._fork_workers(pool)
        finally:
            # After the forks, since it starts a thread; and come what may, for the other ranks.
            if plan.dealt is not None:
                self._share = self._peers.share(plan, self._reader_iterators)
        if is_empty:
            return iter(())
        supplied = {outlet: pool.collect(stream) for outlet, stream in self._streams.items()}
        if plan.dealt is not None and self._share is not None:
            if plan.dealt in plan.in_workers:
                pool.feed_from(self._share, plan.dispatch_buffer)
            else:
                supplied[plan.dealt] = self._share.items(pool.watch)
        iterators = Iterators(plan.topology, [plan.topology.root], self._start_here, supplied)
        self._cleanup.callback(iterators.close)
        return iterators.outputs[0]

    def _run_stage(
        self, worker: int | None, unread: dict[int, int], number: int, inputs: list[Iterator[Any]]
    ) -> Iterable[Any]:
        seed, epoch, _ = self._place
        context = self._plan.context(number, seed, epoch, worker, unread.get(number, 0))
        return self._plan.topology.stages[number].run(context, *inputs)

    def _start_here(self, number: int, inputs: list[Iterator[Any]]) -> Iterable[Any]:
        if number in self._locksteps:
            watch = self._pool.watch if self._plan.outlets else None
            return self._locksteps[number].steps(inputs[0], self._raise_readers_error, watch)
        return self._run_stage(None, self._unread, number, inputs)

    def _raise_readers_error(self) -> None:
        if isinstance(self._share, Dealer) and self._share.reader.error is not None:
            raise self._share.reader.error

    def _reader_iterators(self) -> Iterators:
        topology, (seed, epoch, _) = self._plan.topology, self._place

        def start(number: int, inputs: list[Iterator[Any]]) -> Iterable[Any]:
            context = Context(derive_seed(seed, epoch, number), epoch)
            return topology.stages[number].run(context, *inputs)

        assert self._plan.dealt is not None
        return Iterators(topology, [self._plan.dealt], start, {})

    def _fork_workers(self, pool: Pool) -> None:
        plan, (seed, epoch, _) = self._plan, self._place
        for worker in range(max(plan.outlets.values(), default=0)):
            # Workers take turns, so at least this many of the discarded items are this one's.
            unread = {
                outlet: len(range(worker, self._unread[outlet], workers))
                for outlet, workers in plan.outlets.items()
                if worker < workers
            }
            pool.add(
                partial(self._work, worker, unread),
                [self._streams[outlet] for outlet in unread],
                derive_seed(seed, epoch, "libraries", plan.rank, worker),
            )

    def _work(self, worker: int, unread: dict[int, int], channel: Channel) -> None:
        plan = self._plan
        start = partial(self._run_stage, worker, plan.unread(unread, plan.in_workers))

        def build(dealt: Iterator[Any]) -> Iterators:
            supplied = {} if plan.dealt is None else {plan.dealt: dealt}
            return Iterators(plan.topology, list(unread), start, supplied)

        by_stream = {self._streams[outlet]: count for outlet, count in unread.items()}
        serve(channel, build, by_stream, self._prefetch)

    def finish(self) -> None:
        """After the last item. Raises if the epoch failed on a rank that is in step with this."""
        self._cleanup.close()
        if self._share is not None:
            self._share.leave()
        for lockstep in self._locksteps.values():
            lockstep.end()
        for lockstep in self._locksteps.values():
            lockstep.check()

    def stop(self, error: BaseException | None = None) -> None:
        """Tells the other ranks, without waiting for them, and ends the workers. Idempotent."""
        self.is_stopped = True
        if os.getpid() != self._process:
            return
        with self._cleanup:
            for lockstep in self._locksteps.values():
                lockstep.leave(error)
            if self._share is not None:
                self._share.leave()

    def abandon(self) -> None:
        """Its iterator was dropped. The garbage collector may say so on any thread, or in a wait,
        where no call can be made: the loader's next `stop` then tells the other ranks."""
        if os.getpid() != self._process:
            return
        if get_ident() != self._thread:
            self._cleanup.close()
            return
        with suppress(RuntimeError):
            self.stop()
