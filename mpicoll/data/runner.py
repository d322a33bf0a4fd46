"""Runs the stages of one epoch in one place: the rank, a worker, or the reader of a dispatch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from mpicoll.data.generators import Generators, seed_held
from mpicoll.data.held import held_generators
from mpicoll.data.iterators import Iterators, Start
from mpicoll.data.node import Context, derive_seed
from mpicoll.data.plan import Plan
from mpicoll.data.state import Place
from mpicoll.data.trail import Trail, Witness

_MOST_DEALT_WITNESSED = 1024  # nothing is compared with these but a later run


class Runner:
    """The epoch goes on after `skipped` of the rank's items, which are not made at all."""

    def __init__(self, plan: Plan, place: Place, skipped: int) -> None:
        self._plan, self._place, self._skipped = plan, place, skipped
        self._first = skipped * plan.indexing.unit()
        self.unit = plan.indexing.unit(plan.in_workers) if plan.indexing.is_dealt else 1
        """How many dealt items go into one that leaves a worker."""
        self._witnesses: list[Witness] = []
        self._reports: list[tuple[int, int, Sequence[int]]] = []

    def _seed(self, *parts: object) -> int:
        return derive_seed(self._place.seed, self._place.epoch, *parts)

    def _held(self, members: Collection[int]) -> list[Any]:
        return held_generators(self._plan.drawing(members))

    def _run(
        self, number: int, context: Context, inputs: list[Iterator[Any]], first: int
    ) -> Iterable[Any]:
        plan, place = self._plan, self._place

        def seed_of(shuffle: int) -> int:
            return plan.context(shuffle, place.seed, place.epoch, None, 0).seed

        return plan.indexing.run(number, context, inputs, seed_of, place.cuts, first)

    def start(
        self,
        worker: int | None,
        unread: Mapping[int, int],
        report: Callable[[int, int, Sequence[int]], None],
        number: int,
        inputs: list[Iterator[Any]],
    ) -> Iterable[Any]:
        plan, place = self._plan, self._place
        if number in plan.witnessed:
            items, upstream = inputs[0], plan.topology.upstream([number])
            if plan.drawing(upstream):
                seed = self._seed("alike", number, number in plan.rank_shards or [plan.rank])
                items = Generators(self._held(upstream)).alike(items, seed)
            self._witnesses.append(Witness(partial(report, number)))
            inputs = [self._witnesses[-1].watch(items)]
        context = plan.context(number, place.seed, place.epoch, worker, unread.get(number, 0))
        return self._run(number, context, inputs, self._first)

    def in_rank(self, start: Start, supplied: Mapping[int, Iterator[Any]]) -> Iterators:
        plan = self._plan
        build = partial(Iterators, plan.topology, [plan.topology.root], start, supplied)
        if plan.drawing(members := plan.in_main - supplied.keys()):
            generators = Generators(self._held(members))
            seed = self._seed("rank" if plan.outlets else "items", plan.rank, *self._place.cuts)
            iterators: Iterators = generators.apart(build, seed)
            by_item = seed + self._skipped if plan.is_counted else None
            iterators.wrap(lambda items: generators.each_apart(items, by_item))
        else:
            iterators = build()
        if self._witnesses:
            iterators.wrap(self._reporting)
        return iterators

    def _reporting(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self.take_reports()
            yield item
        self.take_reports()

    def take_reports(self) -> list[tuple[int, int, Sequence[int]]]:
        """What a worker's witnesses have seen since. Those of the rank tell its trails."""
        for witness in self._witnesses:
            witness.flush()
        reports, self._reports = self._reports, []
        return reports

    def for_workers(self) -> Callable[[int, dict[int, int], Iterator[Any]], Iterators]:
        """Called before the forks, so that each worker need not search the stages again."""
        members = self._plan.in_workers - {self._plan.dealt}
        return partial(self._in_worker, self._held(members), bool(self._plan.drawing(members)))

    def _in_worker(
        self,
        held: list[Any],
        may_draw: bool,
        worker: int,
        discarded: dict[int, int],
        dealt: Iterator[Any],
    ) -> Iterators:
        plan, generators = self._plan, Generators(held)
        generators.seed(self._seed("libraries", plan.rank, worker))
        unread = plan.unread(discarded, plan.in_workers)
        start = partial(self.start, worker, unread, lambda *report: self._reports.append(report))
        supplied = {} if plan.dealt is None else {plan.dealt: dealt}
        iterators = Iterators(plan.topology, list(discarded), start, supplied)
        if may_draw and plan.is_counted:
            seed = self._seed("items", plan.rank, *self._place.cuts) + self._first // self.unit
            iterators.wrap(lambda items: generators.reseeding(items, seed + worker, plan.workers))
        elif may_draw and len(discarded) > 1:  # the order in which they are read depends on timing
            seeds = (self._seed("outlet", outlet, plan.rank, worker) for outlet in discarded)
            iterators.wrap(lambda items: Generators(held).started_apart(items, next(seeds)))
        return iterators

    def in_reader(self, trails: Mapping[int, Trail]) -> Iterators:
        """The global generators stay the program's, which runs beside this thread."""
        plan, epoch = self._plan, self._place.epoch
        assert plan.dealt is not None
        seed_held(self._held(plan.in_reader), self._seed("reader"))

        def start(number: int, inputs: list[Iterator[Any]]) -> Iterable[Any]:
            context = Context(self._seed(number), epoch)
            return self._run(number, context, inputs, self._first * plan.ranks)

        iterators = Iterators(plan.topology, [plan.dealt], start, {})
        if plan.dealt in trails:
            iterators.wrap(partial(_witness_start, Witness(trails[plan.dealt].add)))
        return iterators


def _witness_start(witness: Witness, items: Iterator[Any]) -> Iterator[Any]:
    for item in witness.watch(islice(items, _MOST_DEALT_WITNESSED)):
        witness.flush()
        yield item
    witness.flush()
    yield from items
