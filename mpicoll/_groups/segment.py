"""Sets up a group's shared segments, one on each node."""

from __future__ import annotations

import os
from array import array
from functools import reduce
from operator import or_
from typing import NamedTuple

from mpicoll import _settings as settings
from mpicoll._calls.node_file import NodeFile
from mpicoll._engine import _native
from mpicoll._engine.call import ALLREDUCE, Call
from mpicoll._engine.inner import Inner, Program
from mpicoll._faults.members import Roster


class Sharing(NamedTuple):
    """What all ranks of a group have found."""

    nodes: int  # sets of ranks that share memory. A rank that shares none is one
    copies_once: bool = False  # ranks may read each other's own memory
    problems: tuple[str | None, ...] = ()  # by rank, of the nodes that go without a segment


def share_memory(engine: _native.Engine, roster: Roster) -> Program[Sharing]:
    """The ranks of a node that cannot have a segment each count as a node, and so use MPI."""
    inner, rank, size = Inner(engine), roster.local_rank, len(roster.on_node)
    if engine.size > 1 and len(set(roster.nodes)) == engine.size:
        return Sharing(engine.size)
    with NodeFile(inner, roster, _native.segment_offset(size, size)) as file:
        yield from file.open()
        # Each rank reserves its own part, which puts those pages on its NUMA node.
        start = _native.segment_offset(rank, size) if rank else 0
        yield from file.reserve(start, _native.segment_offset(rank + 1, size))
        with file.noting("the segment cannot be mapped"):
            if not file.problem:
                engine.attach(file.descriptor, rank, size)
    own_cores = sum(1 << core for core in os.sched_getaffinity(0))
    reports = yield from inner.allgather_objects((file.problem, own_cores))
    problems, cores = zip(*reports, strict=True)

    failed = {node for node, problem in zip(roster.nodes, problems, strict=True) if problem}
    places = [~peer if node in failed else node for peer, node in enumerate(roster.nodes)]
    numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
    if len(numbers) == engine.size and failed:
        engine.unshare_memory()
        return Sharing(engine.size, False, problems)
    if roster.nodes[engine.rank] in failed:
        engine.attach(-1, 0, 1)
    can_read = settings.single_copy() and engine.tries_reading()
    copies_once = bool((yield from inner.run(Call(ALLREDUCE, can_read, op="and"))))
    engine.share_memory(array("i", map(numbers.__getitem__, places)), copies_once)
    if reduce(or_, (cores[peer] for peer in roster.on_node)).bit_count() < size:
        engine.spins = 0
    return Sharing(len(numbers), copies_once and engine.size > 1, problems)
