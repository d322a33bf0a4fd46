"""One pass over a pipeline on one rank: its workers, its share, and the stages that stay here."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from threading import get_ident
from typing import Any

from mpicoll._weak import WeakKeys
from mpicoll.data.channel import Channel
from mpicoll.data.dealer import Dealer
from mpicoll.data.iterators import Iterators
from mpicoll.data.peers import Peers, before_exit
from mpicoll.data.plan import Plan
from mpicoll.data.pool import Pool
from mpicoll.data.runner import Runner
from mpicoll.data.share import Share
from mpicoll.data.state import Place
from mpicoll.data.trail import Trail
from mpicoll.data.worker import FEED, serve

_epochs: WeakKeys[Epoch, None] = WeakKeys()


@atexit.register
def _leave_open_loops() -> None:
    for epoch in _epochs.alive():
        epoch.stop()
    before_exit()


class Epoch:
    """Of the items before the place, `skipped` are not made at all, and the rest are replayed."""

    def __init__(self, plan: Plan, peers: Peers, place: Place, skipped: int, prefetch: int) -> None:
        self.replayed = place.position - skipped
        self.is_stopped = False
        self._plan, self._peers, self._place, self._prefetch = plan, peers, place, prefetch
        self._process, self._thread = os.getpid(), get_ident()
        self._locksteps = peers.locksteps()
        self._share: Share | None = None
        self._runner = Runner(plan, place, skipped)
        self._trails = {n: Trail(plan.rank, place.seen.get(str(n))) for n in plan.witnessed}
        self._comparison = peers.comparison({n: self._trails[n] for n in plan.compared})
        self._agreed = place.seen
        self._pool = Pool(plan.rank, prefetch, self._trails)
        self._cleanup = ExitStack()
        self._unread = plan.unread({plan.topology.root: self.replayed}, plan.in_main)
        self._streams = {outlet: FEED + 1 + index for index, outlet in enumerate(plan.outlets)}
        _epochs.setdefault(self, None)

    def start(self, is_empty: bool) -> Iterator[Any]:
        """The epoch's items after the skipped ones; with `is_empty`, none for this rank."""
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
                self._share = self._peers.share(plan, partial(self._runner.in_reader, self._trails))
        if is_empty:
            if self._comparison is not None:
                self._comparison.leave()
            return iter(())
        supplied = {outlet: pool.collect(stream) for outlet, stream in self._streams.items()}
        if plan.dealt is not None and self._share is not None:
            if plan.dealt in plan.in_workers:
                pool.feed_from(self._share, plan.dispatch_buffer, self._runner.unit)
            else:
                supplied[plan.dealt] = self._share.items(pool.watch)
        iterators = self._runner.in_rank(self._start_here, supplied)
        self._cleanup.callback(iterators.close)
        return iterators.outputs[0]

    def _start_here(self, number: int, inputs: list[Iterator[Any]]) -> Iterable[Any]:
        plan, place = self._plan, self._place
        if number in self._locksteps:
            return self._locksteps[number].steps(
                inputs[0],
                self._raise_readers_error,
                self._pool.watch if plan.outlets else None,
                is_fresh=place.is_start_of(place.epoch),
                has_data=min((len(pipe.source) for pipe in plan.counted_sources), default=0) > 0,
            )
        return self._runner.start(None, self._unread, self._note, number, inputs)

    def _note(self, split: int, start: int, checksums: Sequence[int]) -> None:
        self._trails[split].add(start, checksums)

    def _raise_readers_error(self) -> None:
        if isinstance(self._share, Dealer) and self._share.reader.error is not None:
            raise self._share.reader.error

    def _fork_workers(self, pool: Pool) -> None:
        plan, build = self._plan, self._runner.for_workers()
        for worker in range(max(plan.outlets.values(), default=0)):
            # Workers take turns, so at least this many of the discarded items are this one's.
            unread = {
                outlet: len(range(worker, self._unread[outlet], workers))
                for outlet, workers in plan.outlets.items()
                if worker < workers
            }
            pool.add(
                partial(self._work, partial(build, worker, unread), unread),
                [self._streams[outlet] for outlet in unread],
            )

    def _work(
        self, build: Callable[[Iterator[Any]], Iterators], unread: dict[int, int], channel: Channel
    ) -> None:
        by_stream = {self._streams[outlet]: count for outlet, count in unread.items()}
        serve(channel, build, by_stream, self._prefetch, self._runner.take_reports)

    def _counts(self, position: int) -> dict[int, int]:
        """How far each trail has got. The reader runs ahead, which must not show in a state."""
        return {
            number: min(trail.count, position) if number == self._plan.dealt else trail.count
            for number, trail in self._trails.items()
        }

    def compare(self, position: int) -> None:
        """Now and then on all ranks in lockstep, since an epoch may never reach its end."""
        if self._comparison is not None and self._plan.is_lockstep:
            agreed = self._comparison.run(self._counts(position), is_last=False)
            self._agreed = {str(number): mark for number, mark in agreed.items()} or self._agreed

    def seen(self, position: int) -> dict[str, list[int]]:
        """For a state: a count of the items that reached each split, and their checksum."""
        is_shared = self._plan.ranks > 1 and self._plan.is_lockstep
        if position == self._place.position or is_shared or not self._trails:
            return self._agreed
        marks = (
            (n, count, self._trails[n].at(count)) for n, count in self._counts(position).items()
        )
        return {str(number): [count, crc] for number, count, crc in marks if crc is not None}

    def finish(self) -> None:
        """After the last item. Raises if the epoch failed on a rank that is in step with this."""
        self._cleanup.close()
        if self._share is not None:
            self._share.leave()
        for lockstep in self._locksteps.values():
            lockstep.end()
        for lockstep in self._locksteps.values():
            lockstep.check()
        if self._comparison is not None and self._locksteps:
            self._comparison.run({}, is_last=True)
        elif self._comparison is not None:
            self._comparison.end()

    def stop(self, error: BaseException | None = None) -> None:
        """Tells the other ranks, without waiting for them, and ends the workers. Idempotent."""
        self.is_stopped = True
        if os.getpid() != self._process:
            return
        with self._cleanup:
            for lockstep in self._locksteps.values():
                lockstep.leave(error)
            if self._comparison is not None:
                self._comparison.leave()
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
