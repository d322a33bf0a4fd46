"""Decides where each stage runs, and refuses pipelines that would lose items."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

from mpicoll.data.indexing import Indexing
from mpicoll.data.node import Context, Node, Role, derive_seed, role_of
from mpicoll.data.sources import is_indexable, is_table
from mpicoll.data.stages import Batch, Dispatch, Fullsync, Map, Pipe, Shard, Shuffle
from mpicoll.data.topology import Topology


class Plan:
    """Stages go by their numbers in `topology`.

    `is_old` plans the order in which a state of version 1 counted its items: nothing goes by index,
    and a rank has an item for each of its workers in a row.
    """

    def __init__(
        self,
        topology: Topology,
        rank: int,
        ranks: int,
        workers: int,
        *,
        may_count: bool = True,
        is_old: bool = False,
    ) -> None:
        topology.refuse_cycle()
        self.topology, self.is_old = topology, is_old
        self.rank, self.ranks, self.workers = rank, ranks, workers
        self.indexing = Indexing(topology, may_count=may_count and not is_old, is_dealer=rank == 0)
        self.is_counted = self.indexing.head is not None
        if is_old:
            self.indexing.members.clear()
        self.fullsyncs = sorted(topology.where(lambda stage: isinstance(stage, Fullsync)))
        self.rank_shards = topology.where(lambda stage: _shards(stage, "ranks"))
        worker_shards = topology.where(lambda stage: _shards(stage, "workers"))

        self.dealt = topology.dispatch_ancestor()
        """The stage whose items rank 0 deals."""
        dealt = set() if self.dealt is None else {self.dealt}
        self.in_reader = topology.upstream(dealt)
        branches = topology.replicable_branches(leaves=dealt) if workers else set()
        self.in_workers = topology.upstream(branches, leaves=dealt)
        reached = topology.upstream([topology.root], leaves=self.in_workers | dealt)
        self.in_main = reached - self.in_workers

        head = set() if self.indexing.head is None else {self.indexing.head}
        worker_splits = (worker_shards | dealt | head) & self.in_workers
        self.shares = workers if worker_splits else 1
        self.span = self.shares if is_old else 1
        """A rank gets this many items in a row."""
        shards = self.rank_shards | worker_shards
        streamed = shards - self.indexing.members - self.in_reader
        self.witnessed = [] if is_old else sorted(streamed | (set() if self.is_counted else dealt))
        """The splits of streams, whose items are compared, and saved with a state."""
        # Copies of a branch would repeat the items that a later shard is meant to give out once.
        alone = topology.upstream(worker_shards & self.in_main) - topology.downstream(worker_splits)
        self._unsplit = (reached & self.in_workers) - topology.downstream(worker_splits) - alone
        alone |= set() if is_old else self._unsplit
        self.outlets = {n: 1 if n in alone else workers for n in sorted(reached & self.in_workers)}
        """The stages whose items go to the main process, and from how many workers."""

        self._copied = [outlet for outlet, copies in self.outlets.items() if copies > 1]
        self._in_all_workers = topology.upstream(self._copied, leaves=dealt)
        self._same_seed = self.in_reader | topology.upstream(shards)
        self._rank_splits = shards | dealt
        self._check_stages()
        self._check_splits(self.rank_shards)
        self._check_splits(worker_shards)
        self.joins_copies = any(self.sources(self._bare(self._copied, worker_splits)))
        """Whether each worker would join its own part of one source with the whole of another."""

    def but(self, **options: bool) -> Plan:
        return Plan(self.topology, self.rank, self.ranks, self.workers, **options)

    def _check_stages(self) -> None:
        for number, stage in enumerate(self.topology.stages):
            declared = set(map(id, stage.inputs))
            if not declared and any(isinstance(value, Node) for value in vars(stage).values()):
                raise TypeError(
                    f"{stage.describe()} holds a stage, but has no inputs. Pass that stage to "
                    "super().__init__, and read the iterator that run() is given"
                )
            if isinstance(stage, Fullsync) and number in self.in_reader:
                raise ValueError(
                    "fullsync needs every rank, but here it is among the stages that dispatch runs "
                    "on rank 0 alone. Put one fullsync at the end of the pipeline"
                )
            is_copied = number in self.in_workers and number != self.dealt
            if is_copied and isinstance(stage, Pipe) and isinstance(stage.source, io.IOBase):
                raise ValueError(
                    "workers would share the position of an open file. Pass Pipe a function that "
                    "opens it, or put dispatch() after it"
                )

    def _check_splits(self, shards: set[int]) -> None:
        topology = self.topology
        points = topology.where(lambda stage: stage._is_dispatch)
        after_shard, after_point = topology.downstream(shards), topology.downstream(points)
        for number in sorted(shards | points):
            sources = topology.inputs[number]
            if after_shard.intersection(sources) or (number in shards and number in after_point):
                raise ValueError(
                    f"{topology.stages[number].describe()} comes after a shard or dispatch, and "
                    "splitting twice would lose items. Keep one of them on each path"
                )

    @property
    def dispatch_buffer(self) -> int:
        return min(stage.buffer for stage in self.topology.stages if isinstance(stage, Dispatch))

    @property
    def is_lockstep(self) -> bool:
        """Whether every rank gets the same number of items."""
        stages, number = self.topology.stages, self.topology.root
        while isinstance(stages[number], (Map, Batch)):
            (number,) = self.topology.inputs[number]
        return self.ranks == 1 or isinstance(stages[number], Fullsync)

    @property
    def compared(self) -> list[int]:
        """The witnessed splits that the ranks compare. In lockstep that includes a dispatch, so
        that any rank's state has what rank 0 saw."""
        dealt = {self.dealt} if self.is_lockstep else set()
        return [n for n in self.witnessed if n in self.rank_shards or n in dealt]

    @property
    def unsplit_sources(self) -> list[Pipe]:
        """Those that every rank reads whole."""
        return list(self.sources(self._bare([self.topology.root], self._rank_splits)))

    @property
    def counted_sources(self) -> list[Pipe]:
        """Those of a counted pipeline that this rank reads."""
        is_read_here = self.is_counted and not (self.indexing.is_dealt and self.rank)
        return list(self.sources(self.indexing.members)) if is_read_here else []

    def streamed_length(self) -> int | None:
        """This rank's items, where a pipeline that is not counted lets their number be known."""
        rank = self.ranks - 1 if self.fullsyncs else self.rank  # the last has the fewest
        if rank and self.fullsyncs and not self.rank_shards:
            return None
        counts, shares = [0], [(rank, self.ranks), (0, 1)]
        for number, stage in enumerate(cast(list[Any], self.topology.stages)):
            role, copies = role_of(stage), self.outlets.get(number - 1)
            if self.topology.inputs[number] != [number - 1][:number]:
                return None
            if copies:
                counts = [sum(counts)]
            if role is Role.SOURCE and is_indexable(stage.source):
                counts = [len(stage.source)]
            elif role is Role.SHARD:
                first, step = shares[stage.across == "workers"]
                counts = [len(range(first, count, step)) for count in counts]
                if stage.across != "ranks" and number in self.in_workers:
                    counts = [len(range(w, counts[0], self.workers)) for w in range(self.workers)]
            elif role is Role.BATCH:
                counts = [stage._made_of(count) for count in counts]
            elif role not in (Role.MAP, Role.PASS, Role.SHUFFLE, Role.FULLSYNC):
                return None
        return sum(counts)

    def warnings(self) -> Iterator[str]:
        if self.ranks > 1 and self.unsplit_sources:
            yield (
                f"data is repeated: a source is read whole by each of {self.ranks} ranks. Put "
                "shard() or dispatch() after it; or shard(across='workers'), if it differs by rank"
            )
        if self.workers > 1 and self._unsplit:
            yield (
                f"a stream that is not split runs in one worker of {self.workers}. Put shard() or "
                "dispatch() after its source"
            )

    def _bare(self, ends: list[int], splits: Collection[int]) -> set[int]:
        bare = self.topology.upstream(ends, leaves=splits).difference(splits)
        return {number for number in bare if not self.topology.inputs[number]}

    def drawing(self, members: Collection[int]) -> list[Node]:
        """Those of the stages that run code of the program's, which may draw random numbers."""
        stages = (self.topology.stages[number] for number in sorted(members))
        return [] if self.is_old else [stage for stage in stages if _may_draw(stage)]

    def explain(self) -> str:
        rows = []
        for number, stage in enumerate(self.topology.stages):
            places = []
            if number in self.in_reader:
                places.append("once, on rank 0")
            if number in self.in_workers:
                is_in_all = number in self._in_all_workers
                places.append(f"{self.workers} workers" if is_in_all else "1 worker")
            elif number in self.in_main:
                places.append("main process")
            sources = self.topology.inputs[number]
            reads = f" <- {', '.join(map(str, sources))}" if sources else ""
            joint = ", dealt to " if number == self.dealt else "; "
            rows.append((f"{number}: {stage.describe()}{reads}", joint.join(places)))
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:{width}}  {place}\n" for name, place in rows]
        moves = self.topology.where(lambda stage: isinstance(stage, (Shuffle, Shard)))
        if by_index := sorted(moves & self.indexing.members):
            lines.append(f"by index, before any item is loaded: {', '.join(map(str, by_index))}\n")
        return "".join(lines)

    def unread(self, discarded: Mapping[int, int], members: Collection[int]) -> dict[int, int]:
        """How many leading items of each stage need no value, given that of the last stages."""
        counts = dict(discarded)
        for number in sorted(members, reverse=True):
            if number in counts and number != self.dealt:
                count = self.topology.stages[number]._unread_inputs(counts[number])
                for source in self.topology.inputs[number]:
                    counts[source] = min(count, counts.get(source, count))
        return counts

    def context(
        self, number: int, seed: int, epoch: int, worker: int | None, unread: int
    ) -> Context:
        place = () if number in self._same_seed else (self.rank, worker)
        copies = self.workers if number in self._in_all_workers else 1
        shares = self.shares if worker is None else copies
        seed = derive_seed(seed, epoch, number, *place)
        return Context(seed, epoch, self.rank, self.ranks, worker, shares, unread, self.span)

    def sources(self, members: Collection[int]) -> Iterator[Pipe]:
        stages = (self.topology.stages[number] for number in sorted(members))
        return (stage for stage in stages if isinstance(stage, Pipe))


def _may_draw(stage: Node) -> bool:
    role = role_of(stage)
    if role is Role.SOURCE:
        return not is_table(cast(Pipe, stage).source)
    return not cast(Map, stage).pure if role is Role.MAP else role is None


def _shards(stage: Node, level: str) -> bool:
    return isinstance(stage, Shard) and stage.across in ("all", level)
