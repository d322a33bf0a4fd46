"""Decides where each stage runs, and refuses pipelines that would lose items."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator, Mapping

from mpicoll.data.node import Context, Node, derive_seed
from mpicoll.data.stages import Batch, Dispatch, Fullsync, Map, Pipe, Shard, Stage
from mpicoll.data.topology import Topology


class Plan:
    """Stages go by their numbers in `topology`."""

    def __init__(self, pipe: Stage, rank: int, ranks: int, workers: int) -> None:
        topology = self.topology = Topology(pipe)
        topology.refuse_cycle()
        self.rank, self.ranks, self.workers = rank, ranks, workers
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

        worker_splits = (worker_shards | dealt) & self.in_workers
        self.span = workers if worker_splits else 1
        """A rank gets this many items in a row."""
        # Copies of a branch would repeat the items that a later shard is meant to give out once.
        alone = topology.upstream(worker_shards & self.in_main) - topology.downstream(worker_splits)
        self.outlets = {n: 1 if n in alone else workers for n in sorted(reached & self.in_workers)}
        """The stages whose items go to the main process, and from how many workers."""

        self._copied = [outlet for outlet, copies in self.outlets.items() if copies > 1]
        self._in_all_workers = topology.upstream(self._copied, leaves=dealt)
        self._same_seed = self.in_reader | topology.upstream(self.rank_shards | worker_shards)
        self._rank_splits = self.rank_shards | worker_shards | dealt
        self._worker_splits = worker_splits
        self._check_stages()
        self._check_splits(self.rank_shards)
        self._check_splits(worker_shards)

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

    def repetition(self) -> str | None:
        """A warning, if some source's items reach several ranks or workers."""
        topology, copies = self.topology, []
        if self.ranks > 1 and self._has_bare_source([topology.root], self._rank_splits):
            copies.append(f"{self.ranks} ranks")
        if self._has_bare_source(self._copied, self._worker_splits):
            copies.append(f"{self.workers} workers")
        if not copies:
            return None
        return (
            f"data is repeated: a source is read whole by each of {' and '.join(copies)}. Put "
            "shard() or dispatch() after it; or shard(across='workers'), if it differs by rank"
        )

    def _has_bare_source(self, ends: list[int], splits: set[int]) -> bool:
        bare = self.topology.upstream(ends, leaves=splits) - splits
        return any(not self.topology.inputs[number] for number in bare)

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
        return "".join(f"{name:{width}}  {place}\n" for name, place in rows)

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
        shares = self.span if worker is None else copies
        seed = derive_seed(seed, epoch, number, *place)
        return Context(seed, epoch, self.rank, self.ranks, worker, shares, unread)

    def sources(self, members: Collection[int]) -> Iterator[Pipe]:
        stages = (self.topology.stages[number] for number in sorted(members))
        return (stage for stage in stages if isinstance(stage, Pipe))


def _shards(stage: Node, level: str) -> bool:
    return isinstance(stage, Shard) and stage.across in ("all", level)
