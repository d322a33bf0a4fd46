"""Shuffles and splits indexable sources by index, so that only the wanted items are loaded.

Such stages form trees, whose leaves are sources. The positions that a process wants of a tree's
top are turned, stage by stage, into indices of each source. The shuffles and shards in between then
only pass items on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mpicoll.data.node import Context, Role, role_of
from mpicoll.data.permutation import Permutation, Positions
from mpicoll.data.remainder import Cut, Remainder
from mpicoll.data.sources import is_indexable
from mpicoll.data.topology import Topology

_CHUNK = 4096
_ONE_BY_ONE = (Role.MAP, Role.BATCH, Role.PASS, Role.FULLSYNC)


class _Upstream(NamedTuple):
    """What a stage that can be read by position has upstream, itself included."""

    rank_shard: bool = False
    worker_shard: bool = False
    batch: bool = False  # only the last may be short, so their order has to stay
    state: bool = False  # a map that may depend on seeing all items, in their order


class Indexing:
    """A pipeline is counted if its n-th item follows from n: it is one tree, and then a tail of
    stages that neither drop nor reorder. Its workers take whole items of the tree's top in turn."""

    def __init__(self, topology: Topology, *, may_count: bool, is_dealer: bool = True) -> None:
        self._topology = topology
        self._stages: list[Any] = topology.stages
        self._roles = [role_of(stage) for stage in topology.stages]
        self._found = self._find_positional()
        self._tail: list[int] = []
        self.head = self._find_head(is_dealer) if may_count else None
        """The top of a counted pipeline's tree, or its dispatch."""
        tops = [n for n in self._found if self._roles[n] in (Role.SHUFFLE, Role.SHARD)]
        self.members = topology.upstream(tops if self.head is None else [self.head])
        self._reader = {source: n for n in self.members for source in topology.inputs[n]}

    def _find_positional(self) -> dict[int, _Upstream]:
        inputs, found = self._topology.inputs, dict[int, _Upstream]()
        readers = Counter(source for sources in inputs for source in sources)
        for number, (stage, role) in enumerate(zip(self._stages, self._roles, strict=True)):
            if role is Role.SOURCE and is_indexable(stage.source):
                found[number] = _Upstream()
            if not inputs[number] or any(n not in found or readers[n] > 1 for n in inputs[number]):
                continue
            branches = [found[source] for source in inputs[number]]
            above = _Upstream(*map(any, zip(*branches, strict=True)))
            if role is Role.PASS and all(branch[:2] == above[:2] for branch in branches):
                found[number] = above
            elif role is Role.MAP:
                found[number] = above._replace(state=above.state or not stage.pure)
            elif role is Role.BATCH:
                found[number] = above._replace(batch=True)
            elif role is Role.SHUFFLE and not (above.state or above.batch):
                found[number] = above
            elif role is Role.SHARD and not (above.state or above.worker_shard):
                by_rank = above.rank_shard or stage.across != "workers"
                found[number] = _Upstream(by_rank, stage.across != "ranks", above.batch)
        return found

    def _find_head(self, is_dealer: bool) -> int | None:
        number, inputs = self._topology.root, self._topology.inputs
        while number not in self._found:
            if self._roles[number] is Role.DISPATCH:  # only the dealer's source counts
                return number if inputs[number][0] in self._found or not is_dealer else None
            if self._roles[number] not in _ONE_BY_ONE or len(inputs[number]) != 1:
                return None
            self._tail.insert(0, number)
            (number,) = inputs[number]
        return number

    @property
    def is_dealt(self) -> bool:
        return self.head is not None and self._roles[self.head] is Role.DISPATCH

    @property
    def is_elastic(self) -> bool:
        """Whether what the ranks have delivered is a known part of one order for all."""
        if self.head is None or self.is_dealt:
            return self.is_dealt
        mixed = (n for n in self.members if self._roles[n] is Role.SHUFFLE)
        is_mixed_by_rank = any(self._found[number].rank_shard for number in mixed)
        return self._found[self.head].rank_shard and not is_mixed_by_rank

    def unit(self, numbers: Iterable[int] | None = None) -> int:
        """How many inputs go into one item, through those stages; by default, the tail's."""
        numbers = self._tail if numbers is None else numbers
        return prod(self._stages[n].n for n in numbers if self._roles[n] is Role.BATCH)

    def _path(self, number: int) -> list[int]:
        """From the stage to the top of its tree."""
        path = [number]
        while path[-1] in self._reader:
            path.append(self._reader[path[-1]])
        return path

    def _share(self, number: int, rank: int, ranks: int) -> tuple[int, int] | None:
        """The first position and the step, if the stage is where the ranks part."""
        if self._roles[number] is Role.SHARD and self._stages[number].across != "workers":
            return rank, ranks
        return (0, 1) if self._roles[number] is Role.DISPATCH else None

    def _measure(
        self, top: int, rank: int, ranks: int, cuts: Sequence[Cut]
    ) -> tuple[dict[int, int], dict[int, list[Remainder]]]:
        """The length of each stage of a tree, and what the cuts leave where the ranks part."""
        lengths: dict[int, int] = {}
        remainders: dict[int, list[Remainder]] = {}
        for number in sorted(self._topology.upstream([top])):
            stage, sources = self._stages[number], self._topology.inputs[number]
            length = min(lengths[source] for source in sources) if sources else len(stage.source)
            if share := self._share(number, rank, ranks):
                remainders[number] = []
                for cut in cuts:
                    unit = self.unit(self._path(number)) * self.unit()
                    remainders[number].append(Remainder(length, cut, unit))
                    length = remainders[number][-1].length
                length = len(range(share[0], length, share[1]))
            lengths[number] = self._batched(number, length)
        return lengths, remainders

    def _batched(self, number: int, length: int) -> int:
        is_batch = self._roles[number] is Role.BATCH
        return int(self._stages[number]._made_of(length)) if is_batch else length

    def head_length(self, rank: int, ranks: int) -> int:
        """Of a dispatch, which only the dealer can tell, that of all ranks together."""
        assert self.head is not None
        return self._measure(self.head, rank, ranks, ())[0][self.head]

    def length(self, rank: int, heads: Sequence[int]) -> int:
        """A rank's items in an epoch. `heads` has each rank's `head_length`, as last told."""
        assert self.head is not None
        ranks = len(heads)
        if self.is_dealt:
            total = heads[0] if rank else self.head_length(0, 1)
            own, least = len(range(rank, total, ranks)), total // ranks
        else:
            own = self.head_length(rank, ranks)
            least = min([own, *heads[:rank], *heads[rank + 1 :]])
            if self._found[self.head].rank_shard:
                least = self.head_length(ranks - 1, ranks)
        for number in self._tail:
            own = least if self._roles[number] is Role.FULLSYNC else self._batched(number, own)
            least = self._batched(number, least)
        return own

    def run(
        self,
        number: int,
        context: Context,
        inputs: Sequence[Iterator[Any]],
        seed_of: Callable[[int], int],
        cuts: Sequence[Cut] = (),
        first: int = 0,
    ) -> Iterable[Any]:
        """Runs any stage. `first` is the position of the head at which the epoch goes on."""
        stage, role = self._stages[number], self._roles[number]
        if number in self.members and role in (Role.SHUFFLE, Role.SHARD):
            return inputs[0]
        if number in self.members and role is Role.SOURCE:
            source, chunks = stage.source, self._indices(number, context, seed_of, cuts, first)
            return (source[index] for chunk in chunks for index in chunk.tolist())
        return self._topology.stages[number].run(context, *inputs)

    def _indices(
        self,
        source: int,
        context: Context,
        seed_of: Callable[[int], int],
        cuts: Sequence[Cut],
        first: int,
    ) -> Iterator[Positions]:
        path = self._path(source)
        top, step = path[-1], 1
        lengths, remainders = self._measure(top, context.rank, context.ranks, cuts)
        if context.worker is not None and (top == self.head or self._found[top].worker_shard):
            first, step = first + context.worker, context.workers
        chunks = _in_chunks(range(first, lengths[top], step))
        for number, below in zip(path[:0:-1], path[-2::-1], strict=True):
            if self._roles[number] is Role.SHUFFLE:
                chunks = map(Permutation(lengths[number], seed_of(number)), chunks)
            elif self._roles[number] is Role.BATCH:
                chunks = _unbatched(chunks, self._stages[number].n, lengths[below])
            elif share := self._share(number, context.rank, context.ranks):
                chunks = _spread(chunks, *share)
                for remainder in reversed(remainders[number]):
                    chunks = map(remainder, chunks)
        return chunks


def _in_chunks(positions: range) -> Iterator[Positions]:
    for start in range(0, len(positions), _CHUNK):
        part = positions[start : start + _CHUNK]
        yield np.arange(len(part), dtype=np.int64) * part.step + part.start


def _spread(chunks: Iterator[Positions], first: int, step: int) -> Iterator[Positions]:
    return (chunk * step + first for chunk in chunks)


def _unbatched(chunks: Iterator[Positions], n: int, length: int) -> Iterator[Positions]:
    within, rows = np.arange(min(n, length)), max(_CHUNK // n, 1)
    for chunk in chunks:
        for start in range(0, len(chunk), rows):
            positions = (chunk[start : start + rows, None] * n + within).ravel()
            yield positions[positions < length]
