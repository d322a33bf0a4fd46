"""A lack of memory and a signal handler's exception each show as what they are."""

import textwrap

import pytest
from faults import check

SHORTAGE = """
import contextlib, resource
from pathlib import Path

world = mpicoll.init()
BYTES = 1 << 28  # mapped afresh each time, and never touched unless a call gets too far
big = np.zeros(BYTES, "u1")
halves = big.reshape(2, -1)

@contextlib.contextmanager
def short_on(rank, others=PeerError):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if world.rank == rank:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + BYTES // 4, limits[1]))
    try:
        with raises(MemoryError) if world.rank == rank else raises(others, "MemoryError"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    gc.collect()
"""


@pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)
def test_a_rank_with_too_little_memory_for_a_collective(ranks):
    source = """
        root = big if world.rank == 0 else None
        for rank, method, argument in [
            (1, "allreduce", big),
            (1, "allreduce", big[::2]),
            (1, "allreduce", [halves[0], halves[1]]),
            (0, "reduce", big),
            (1, "scan", big),
            (1, "reduce_scatter", halves),
            (1, "broadcast", root),
            (0, "gather", halves[0]),
            (1, "allgather", halves[0]),
            (1, "scatter", None if world.rank else halves),
            (1, "alltoall", halves),
            (0, "gatherv", halves[0]),
            (1, "allgatherv", halves[0]),
            (1, "scatterv", root),
            (1, "alltoallv", list(halves)),
            (1, "allreduce_many", {"a": big}),
            (1, "broadcast_many", None if world.rank else [big]),
        ]:
            with short_on(rank):
                getattr(world, method)(argument)
            with short_on(rank):
                getattr(world, "i" + method)(argument).wait()
        for rank, method, argument in [
            (0, "broadcast_object", big),
            (0, "scatter_object", [0, big]),
            (1, "gather_object", big if world.rank else 0),
            (1, "allgather_object", big if world.rank else 0),
            (1, "broadcast_object", halves[0]),
            (0, "gather_object", halves[0] if world.rank else 0),
        ]:
            with short_on(rank):
                getattr(world, method)(argument)
        assert world.allreduce(1) == 2
    """
    check(SHORTAGE + textwrap.dedent(source), ranks=ranks)


def test_objects_that_lack_memory_and_handlers_of_every_form():
    check(
        """
        import functools

        world = mpicoll.init()

        class Strike:
            def __init__(self, *, when_loaded=False):
                self.when_loaded = when_loaded
            def __reduce__(self):
                return (strike, ()) if self.when_loaded else strike()
            def __array__(self, *_, **__):
                strike()

        def places(group):
            for method in group.broadcast_object, group.gather_object, group.allgather_object:
                yield lambda: method(Strike())
            yield lambda: group.scatter_object([Strike()])
            yield lambda: group.send_object(Strike(), 0)
            yield lambda: group.split(Strike())
            yield lambda: group.allreduce(Strike())
            yield lambda: group.iallgatherv([Strike()]).wait()
            yield lambda: group.allreduce_many({"a": Strike()})
            yield lambda: group.isend(Strike(), 0).wait()
            yield lambda: group.allgather_object(Strike(when_loaded=True))
            yield lambda: (group.send_object(Strike(when_loaded=True), 0), group.recv_object(0))

        def each_place():
            for index in range(len(list(places(world)))):
                found = places(mpicoll.ErrorSwallowing(mpicoll.RoundRobin([mpicoll.Dummy()])))
                yield [next(found) for _ in range(index + 1)][-1]

        def strike():
            raise MemoryError
        for place in each_place():
            with raises(MemoryError):
                place()

        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:  # which has nothing to do with a call made meanwhile
            with raises(TypeError, "does not pickle"):
                world.broadcast_object(lambda: 0)

        def plain(number, frame):
            raise planned
        def once(*arguments):
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            raise planned
        def with_more(more, number, frame):
            raise planned
        class Handler:
            def __call__(self, number, frame):
                raise planned

        def strike():
            signal.raise_signal(signal.SIGUSR2)

        def in_callback():
            group = mpicoll.Dummy()
            group.irecv(0).add_done_callback(lambda _: strike())
            group.send(1, 0)
            group.barrier()

        def in_late_callback():
            (work := mpicoll.Dummy().ibarrier()).wait()
            work.add_done_callback(lambda _: strike())

        mpicoll._engine.progress.stop()  # so that callbacks run on this thread
        for handler in plain, once, functools.partial(with_more, 1), Handler():
            for kind in TimeoutError, IndexError, MemoryError:
                for place in *each_place(), in_callback, in_late_callback:
                    planned = kind("planned")
                    signal.signal(signal.SIGUSR2, handler)
                    try:
                        place()
                    except kind as error:
                        assert error is planned and error.args == ("planned",), error
                    else:
                        raise AssertionError(f"{handler}'s {kind} was lost in {place}")
        """,
        ranks=None,
    )


@pytest.mark.parametrize("ranks", [2, (1, 1)], ids=str)
def test_a_rank_with_too_little_memory_for_a_message(ranks):
    source = """
        for suffix in "", "_object":
            with world.dup() as group, short_on(1):
                if world.rank:
                    getattr(group, "recv" + suffix)(0)
                else:
                    getattr(group, "send" + suffix)(halves[0], 1)
    """
    check(SHORTAGE + textwrap.dedent(source), ranks=ranks)
