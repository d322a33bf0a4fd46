"""What has to agree when the ranks make a loader, and when they start an epoch."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpicoll import MismatchError
from mpicoll._launch.startup import is_under_launcher
from mpicoll.data.fingerprint import table_fingerprint, tables_of
from mpicoll.data.node import role_of
from mpicoll.data.plan import Plan
from mpicoll.data.sources import is_indexable
from mpicoll.data.stages import Pipe
from mpicoll.data.state import Place, digest
from mpicoll.data.trail import REMEDY
from mpicoll.errors import name_ranks

Facts = Mapping[str, Any]

_MOST_VARIANTS = 4
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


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
    names = _SIZE_VARIABLES if is_under_launcher(os.environ) else ()
    sizes = (os.environ.get(name, "") for name in names)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


class Indexed:
    """Describes the sources that the ranks split by index, without loading an item."""

    NAME = "what comes before shard()"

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

    @classmethod
    def require_same(cls, everyone: Sequence[Facts]) -> None:
        require_same(everyone, cls.NAME, f"They differ in items or order, {REMEDY}")


def repeated(pipes: Iterable[Pipe]) -> str | None:
    """The same on ranks that are sure to read the same items from these sources."""
    tables = [tables_of(pipe.source) if is_indexable(pipe.source) else {} for pipe in pipes]
    if not tables or not all(tables):
        return None
    return digest([[table_fingerprint(table) for table in found.values()] for found in tables])


def refuse_repeats(plan: Plan, is_repeated: bool) -> None:
    if is_repeated:
        raise ValueError(
            f"all {plan.ranks} ranks have the same source, and each would get all its items. Put "
            "shard() after it; or shard(across='workers'), if that is what you want"
        )
    if plan.joins_copies:
        raise ValueError(
            f"each of {plan.workers} workers would read a whole source, and join it with its own "
            "part of another. Put shard() or dispatch() after every source"
        )


def common_start(everyone: Sequence[Facts], plan: Plan) -> list[Place]:
    """The places of the ranks that have not finished the epoch in which the loop starts."""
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
