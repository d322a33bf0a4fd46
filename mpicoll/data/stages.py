"""The stages that pipelines are made of. They hold settings only, and no state of an epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import compress, cycle, islice
from random import Random
from typing import Any, Literal, Protocol

from mpicoll._settings import checked_count
from mpicoll.data.indexing import Indexing
from mpicoll.data.iterators import Iterators
from mpicoll.data.node import Context, Node, Role, derive_seed
from mpicoll.data.sources import refuse_unreadable
from mpicoll.data.topology import Topology, checked_stage

Across = Literal["all", "ranks", "workers"]


class DataSet(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Stage(Node):
    """A step of a pipeline. A subclass passes its inputs to `__init__`, and defines `run`."""

    def __init__(self, *inputs: Stage) -> None:
        self.inputs = [checked_stage(s, f"an input of {type(self).__name__}") for s in inputs]

    def map(self, function: Callable[[Any], Any], *, pure: bool = False) -> Stage:
        """`function(item)` for each item.

        `pure` promises that the function keeps no state and draws no random numbers. It is then
        called only for the items that are wanted, even before `shard` or in a replayed epoch.
        """
        return Map(self, function, pure)

    def filter(self, function: Callable[[Any], object]) -> Stage:
        """The items for which `function(item)` is true."""
        return Filter(self, function)

    def flat_map(self, function: Callable[[Any], Iterable[Any]]) -> Stage:
        """The items of `function(item)`, for each item."""
        return FlatMap(self, function)

    def shuffle(self, buffer: int = 10_000) -> Stage:
        """Mixes an indexable source whole. Of a stream, draws from the next `buffer` items."""
        return Shuffle(self, buffer)

    def batch(self, n: int, drop_last: bool = False) -> Stage:
        """Lists of `n` items. The last is shorter, or dropped."""
        return Batch(self, n, drop_last)

    def zip(self, *others: Stage) -> Stage:
        """Tuples with an item of this pipeline and of each other one, until the shortest ends."""
        return Zip(self, *others)

    def fork(self, n: int = 2) -> tuple[Stage, ...]:
        """`n` pipelines that each give all items, which are read once."""
        fork = Fork(self)
        return tuple(Branch(fork) for _ in range(checked_count(n, "fork's n")))

    def shard(self, across: Across = "all") -> Stage:
        """Gives each item to one worker of one rank. An indexable source is split by index;
        anything else is read by all, who have to see the same items in the same order.

        `across="workers"` is for data that already differs by rank.
        """
        return Shard(self, across)

    def dispatch(self, buffer: int = 256) -> Stage:
        """Runs what is upstream once, on rank 0, and deals its items to the ranks' workers."""
        return Dispatch(self, buffer)

    def fullsync(self) -> Stage:
        """Ends the epoch on all ranks as soon as one has no more items."""
        return Fullsync(self)

    def __iter__(self) -> Iterator[Any]:
        """Runs the pipeline here, as the only worker of the only rank, and with a fixed seed."""
        topology = Topology(self)
        topology.refuse_cycle()
        for stage in topology.stages:
            stage._begin_epoch()
        indexing = Indexing(topology, may_count=False)

        def start(number: int, inputs: list[Iterator[Any]]) -> Iterable[Any]:
            return indexing.run(number, Context(derive_seed(number)), inputs, derive_seed)

        with closing(Iterators(topology, [topology.root], start, {})) as iterators:
            yield from iterators.outputs[0]


class Pipe(Stage):
    """The start of a pipeline: an iterable, or a function that returns one for each epoch."""

    _role = Role.SOURCE

    def __init__(
        self, source: Iterable[Any] | DataSet | Callable[[], Iterable[Any] | DataSet]
    ) -> None:
        super().__init__(*([source] if isinstance(source, Stage) else []))
        refuse_unreadable(source)
        self._is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        if not self._is_iterable and not callable(source):
            raise TypeError(f"Pipe takes an iterable, or a function that returns one: {source!r}")
        self.source: Any = None if self.inputs else source
        self._is_spent = False

    def _begin_epoch(self) -> None:
        if self._is_spent:
            raise RuntimeError(
                f"the source of this Pipe is an iterator ({type(self.source).__name__}), which "
                "lasts one epoch. Pass a list, or a function that returns a new iterator"
            )
        self._is_spent = isinstance(self.source, Iterator)

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        if inputs:
            yield from inputs[0]
            return
        source = self.source if self._is_iterable else self.source()
        if not isinstance(source, (set, frozenset)):  # a function's is compared like any stream
            refuse_unreadable(source)
        if hasattr(source, "__len__") and not isinstance(source, Iterable):
            # Such data sets often raise no IndexError at their end.
            for index in range(len(source)):
                yield source[index]
        elif not self._is_iterable:
            yield from source
        else:
            # Not `yield from`, which would close a source that is the caller's.
            for item in source:  # noqa: UP028
                yield item


class _Applying(Stage):
    """Its loops are generators, in which a function's StopIteration cannot pass for the end."""

    _verb: str

    def __init__(self, source: Stage, function: Callable[[Any], Any]) -> None:
        super().__init__(source)
        if not callable(function):
            raise TypeError(f"{self._verb} takes a function; got {function!r}")
        self.function = function

    def describe(self) -> str:
        function = self.function
        while isinstance(function, partial):
            function = function.func
        return f"{self._verb}({getattr(function, '__name__', type(function).__name__)})"


class Map(_Applying):
    _verb, _role = "map", Role.MAP

    def __init__(self, source: Stage, function: Callable[[Any], Any], pure: bool = False) -> None:
        super().__init__(source, function)
        self.pure = pure

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        function = self.function
        for _ in islice(inputs[0], self._unread_inputs(context._unread)):
            yield None
        for item in inputs[0]:
            yield function(item)

    def _unread_inputs(self, unread: int) -> int:
        return unread if self.pure else 0


class Filter(_Applying):
    _verb = "filter"

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        return (item for item in inputs[0] if self.function(item))


class FlatMap(_Applying):
    _verb = "flat_map"

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        for item in inputs[0]:
            yield from self.function(item)


class Shuffle(Stage):
    _role = Role.SHUFFLE

    def __init__(self, source: Stage, buffer: int) -> None:
        super().__init__(source)
        self.buffer = checked_count(buffer, "shuffle's buffer")

    def describe(self) -> str:
        return f"shuffle(buffer={self.buffer})"

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        # Only `random()` is promised to give the same numbers in every version of Python.
        draw = Random(context.seed).random
        held = list(islice(inputs[0], self.buffer))
        for item in inputs[0]:
            index = int(draw() * len(held))
            chosen, held[index] = held[index], item
            yield chosen
        while held:
            index = int(draw() * len(held))
            held[index], held[-1] = held[-1], held[index]
            yield held.pop()


class Batch(Stage):
    _role = Role.BATCH

    def __init__(self, source: Stage, n: int, drop_last: bool = False) -> None:
        super().__init__(source)
        self.n = checked_count(n, "batch's n")
        self.drop_last = bool(drop_last)

    def describe(self) -> str:
        return f"batch({self.n}, drop_last=True)" if self.drop_last else f"batch({self.n})"

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        while len(batch := list(islice(inputs[0], self.n))) == self.n:
            yield batch
        if batch and not self.drop_last:
            yield batch

    def _made_of(self, inputs: int) -> int:
        return (inputs + (0 if self.drop_last else self.n - 1)) // self.n

    def _unread_inputs(self, unread: int) -> int:
        return unread * self.n


class _Passing(Stage):
    """Passes items on without looking at them."""

    def describe(self) -> str:
        return type(self).__name__.lower()

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        return inputs[0]

    def _unread_inputs(self, unread: int) -> int:
        return unread


class Zip(_Passing):
    _role = Role.PASS

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        yield from zip(*inputs, strict=False)


class Fork(_Passing):
    """Any stage with several consumers is read once, so a fork has nothing to do."""

    _role = Role.PASS


class Branch(_Passing):
    """One output of a fork."""

    _role = Role.PASS


class Shard(Stage):
    _role = Role.SHARD

    def __init__(self, source: Stage, across: Across = "all") -> None:
        super().__init__(source)
        if across not in ("all", "ranks", "workers"):
            raise ValueError(f"across must be 'all', 'ranks' or 'workers'; got {across!r}")
        self.across = across

    def describe(self) -> str:
        return "shard" if self.across == "all" else f"shard(across={self.across!r})"

    def run(self, context: Context, /, *inputs: Iterator[Any]) -> Iterator[Any]:
        rank, ranks = (0, 1) if self.across == "workers" else (context.rank, context.ranks)
        worker, workers = (0, 1) if self.across == "ranks" else (context.worker, context.workers)
        span = min(context._span, workers)
        shares = [n for n in range(ranks * workers) if n // span % ranks == rank]
        if worker is not None:
            return islice(inputs[0], shares[worker], None, ranks * workers)
        # What the rank's workers would keep together, so that a zip with their items lines up.
        return compress(inputs[0], cycle([n in shares for n in range(ranks * workers)]))


class Dispatch(_Passing):
    _is_dispatch, _role = True, Role.DISPATCH

    def __init__(self, source: Stage, buffer: int = 256) -> None:
        super().__init__(source)
        self.buffer = checked_count(buffer, "dispatch's buffer")


class Fullsync(_Passing):
    _role = Role.FULLSYNC

    def is_replicable(self) -> bool:
        return False
