"""What has to agree when the ranks make a loader, and when they start an epoch."""

from __future__ import annotations

import os
import secrets
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from mpicoll import MismatchError
from mpicoll._launch import variables
from mpicoll._launch.startup import is_under_launcher
from mpicoll.data.fingerprint import table_fingerprint, tables_of
from mpicoll.data.node import role_of
from mpicoll.data.peers import Peers
from mpicoll.data.plan import Plan
from mpicoll.data.state import (
    ELASTIC,
    VERSION,
    Identity,
    Place,
    digest,
    index_digest,
    lambdas_digest,
    sources_digest,
)
from mpicoll.data.trail import REMEDY
from mpicoll.errors import name_ranks

Facts = Mapping[str, Any]

_MOST_VARIANTS = 4
_BEFORE_SHARD = "what comes before shard()"


def require_same(everyone: Sequence[Facts], name: str, remedy: str) -> None:
    holders = defaultdict(list)
    for rank, facts in enumerate(everyone):
        holders[facts[name]].append(rank)
    if len(holders) > 1:
        found = sorted(holders.items(), key=lambda variant: -len(variant[1]))
        lines = [f"  {name_ranks(ranks)}: {value}\n" for value, ranks in found[:_MOST_VARIANTS]]
        raise MismatchError(
            f"Loader: ranks differ in {name}.\n{''.join(lines)}{remedy}.",
            [rank for _, ranks in found[1:] for rank in ranks],
        )


def require_group(plan: Plan) -> None:
    """For a loader that was given none."""
    if (plan.rank_shards or plan.dealt is not None) and (ranks := _ranks_in_job()) > 1:
        raise ValueError(
            f"this job has {ranks} ranks, and without a group each would get all items. Pass "
            "group=mpicoll.init() to split them, or group=mpicoll.Dummy() if this rank is alone"
        )


def _ranks_in_job() -> int:
    """Starts no MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        return int(mpi.COMM_WORLD.size)
    if variables.TORCHRUN in os.environ:
        return variables.number(os.environ, "WORLD_SIZE")
    return variables.place(os.environ).size if is_under_launcher(os.environ) else 1


class Agreement:
    """All ranks make it together. It has the seed, and the plan and identity that suit them all."""

    def __init__(self, plan: Plan, peers: Peers, seed: int | None) -> None:
        self.plan, self._peers = plan, peers
        stages, is_dealt = plan.topology.stages, plan.dealt is not None
        compared = sum(number in plan.rank_shards for number in plan.witnessed)
        everyone = peers.exchange(
            {
                "pipeline": f"{len(plan.fullsyncs)} fullsync, {int(is_dealt)} dispatch, "
                f"{compared} shard of a stream",
                "workers": plan.shares if plan.rank_shards or is_dealt else 1,
                "seed": seed,
                "drawn": secrets.randbits(53),  # exact in any reader of JSON
                "sources": sources_digest(plan.sources(range(len(stages)))),
                "index": index_digest(plan.counted_sources),
                "head": self._head_length(),
                "unsplit": _unsplit_digest(plan),
            }
        )
        require_same(everyone, "pipeline", "Build the same pipeline on every rank")
        require_same(everyone, "workers", "Pass the same number on every rank")
        require_same(everyone, "seed", "Pass the same seed: the loader varies it by rank itself")
        self.seed: int = everyone[0]["drawn"] if seed is None else seed
        self.heads = [facts["head"] for facts in everyone]
        unsplit = {facts["unsplit"] for facts in everyone}
        self._is_repeated = len(unsplit) == 1 and None not in unsplit
        index = (ELASTIC if plan.indexing.is_elastic else "") + self._of_all(everyone, "index")
        if None in self.heads:  # all ranks have to resume in the same way
            self.plan, index = plan.but(may_count=False), ""
        self._indexed = _Indexed(self.plan)
        self.identity = Identity(
            plan.ranks,
            None if plan.is_lockstep else plan.rank,
            plan.workers,
            [stage.describe() for stage in stages],
            digest([facts["sources"] for facts in everyone]),
            lambdas_digest(stages),
            index,
        )

    def _head_length(self) -> int | None:
        plan = self.plan
        if not plan.is_counted:
            return None
        return plan.indexing.head_length(plan.rank, plan.ranks) if plan.counted_sources else 0

    def _of_all(self, everyone: Sequence[Facts], name: str) -> str:
        """Where any ranks can go on with an epoch, rank 0's sources stand for all."""
        speakers = everyone[:1] if self.plan.indexing.is_elastic else everyone
        return digest([facts[name] for facts in speakers])

    def start(self, place: Place, is_loaded: bool) -> tuple[Place, list[Place]]:
        """This rank's place, and those of the ranks that have not finished the epoch to run."""
        comparison = self._peers.last_comparison
        everyone = self._peers.exchange(
            {
                "place": place,
                "loaded": is_loaded,
                "head": self._head_length(),
                "sources": sources_digest(self.plan.counted_sources),
                "put off": comparison is not None and comparison.is_put_off,
                _BEFORE_SHARD: self._indexed.describe(),
            }
        )
        self.heads = [facts["head"] for facts in everyone]
        if comparison is not None and any(facts["put off"] for facts in everyone):
            comparison.make_up()
        active = _active_places(everyone, self.plan)
        if active[0].order != VERSION:
            return place, active
        self._refuse_repeats()
        require_same(everyone, _BEFORE_SHARD, f"They differ in items or order, {REMEDY}")
        if self.plan.is_counted:
            # A source may have changed since the loader was made, and nothing is replayed.
            seen = {"sources": list(bytes.fromhex(self._of_all(everyone, "sources")))}
            if any(p.seen != seen and not p.is_start_of(p.epoch) for p in active):
                raise ValueError(
                    "a source differs in length or items from when the state was saved. The data "
                    "has changed; start a new epoch with set_epoch"
                )
            place = place._replace(seen=seen)
        return place, active

    def _refuse_repeats(self) -> None:
        plan = self.plan
        if self._is_repeated:
            raise ValueError(
                f"all {plan.ranks} ranks have the same source, and each would get all its items. "
                "Put shard() after it; or shard(across='workers'), if that is what you want"
            )
        if plan.joins_copies:
            raise ValueError(
                f"each of {plan.workers} workers would read a whole source, and join it with its "
                "own part of another. Put shard() or dispatch() after every source"
            )


class _Indexed:
    """Describes the sources that the ranks split by index, without loading an item."""

    def __init__(self, plan: Plan) -> None:
        shards = (plan.rank_shards & plan.indexing.members) - plan.in_reader
        numbers = sorted(plan.topology.upstream(shards if plan.ranks > 1 else ()))
        stages = plan.topology.stages
        self._steps = [(n, str(role_of(stages[n])), getattr(stages[n], "n", 1)) for n in numbers]
        # A list that grows as items are loaded may look like a table later.
        self._sources = {pipe: set(tables_of(pipe.source)) for pipe in plan.sources(numbers)}

    def describe(self) -> str:
        lengths = ", ".join(str(len(pipe.source)) for pipe in self._sources)
        checksums = [
            [table_fingerprint(t) for name, t in tables_of(pipe.source).items() if name in names]
            for pipe, names in self._sources.items()
        ]
        return f"{lengths or 'no'} items by index, with checksum {digest([self._steps, checksums])}"


def _unsplit_digest(plan: Plan) -> str | None:
    """The same on ranks that are sure to read the same items, and do not split them."""
    pipes = plan.unsplit_sources if plan.ranks > 1 and plan.is_counted else []
    tables = [tables_of(pipe.source) for pipe in pipes]
    if not tables or not all(tables):
        return None
    return digest([[table_fingerprint(table) for table in found.values()] for found in tables])


def _active_places(everyone: Sequence[Facts], plan: Plan) -> list[Place]:
    places: list[Place] = [facts["place"] for facts in everyone]
    everyone = [{**facts, **facts["place"]._asdict()} for facts in everyone]
    remedy = "Start each epoch on every rank, and load states that were saved together"
    require_same(everyone, "seed", remedy)
    first = min(place.epoch for place in places)
    is_uneven_end = not plan.fullsyncs and all(
        facts["loaded"] and (place.epoch == first or place.is_start_of(first + 1))
        for facts, place in zip(everyone, places, strict=True)
    )
    if not is_uneven_end:
        require_same(everyone, "epoch", remedy)
    if not all(place.is_start_of(place.epoch) for place in places):
        # A rank that starts afresh repeats items.
        remedy += ". On a rank that had finished the epoch, set_epoch discards the state"
        require_same(everyone, "loaded", remedy)
    if plan.is_lockstep:
        require_same(everyone, "position", remedy)
    active = [place for place in places if place.epoch == first]
    orders = [(p if p.epoch == first else active[0]) for p in places]
    require_same([{"states": (p.order, p.cuts)} for p in orders], "states", remedy)
    return active
