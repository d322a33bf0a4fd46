"""Run on every rank of a job, which test_data_ranks.py starts."""

import gc
import itertools
import os
import signal
import sys
import time
import tracemalloc
from itertools import islice
from pathlib import Path

import pytest
from pipelines import RESUMABLE, InMain, check_resumes, children, wait_until

from mpicoll import (
    CollectiveTimeout,
    Dummy,
    GroupClosedError,
    MismatchError,
    PeerError,
)
from mpicoll._groups import departures
from mpicoll._trace import history
from mpicoll.data import Loader, Pipe, WorkerError, dealer, share

pytestmark = pytest.mark.mpi
any_workers = pytest.mark.parametrize("workers", [0, 2])
any_split = pytest.mark.parametrize("split", ["shard", "dispatch"])


@pytest.fixture
def folder(world, request):
    name = "".join(filter(str.isalnum, request.node.name))
    path = Path(os.environ["TEST_EVENTS"], name)
    path.mkdir(exist_ok=True)
    return path


@pytest.fixture(autouse=True)
def no_message_is_left_unread(caplog):
    yield
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelname == "ERROR"] == []


@pytest.fixture
def impatient(monkeypatch):
    for module in (dealer, share):
        monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.02)


def share_of(items, world):
    return list(items)[world.rank :: world.size]


@any_workers
@any_split
def test_each_item_goes_to_one_worker_of_one_rank(world, split, workers, caplog):
    pipe = getattr(Pipe(range(101)).shuffle(), split)()
    with Loader(pipe, group=world, workers=workers) as loader:
        alone = Loader(pipe, group=Dummy(), seed=loader.seed)
        for _ in range(2):
            assert list(loader) == share_of(alone, world)
    assert not caplog.records and not children()


def test_branches_line_up_across_ranks(world):
    def source():
        return Pipe(range(40))

    pipe = source().dispatch().zip(source().shard(), InMain(source()).shard())
    with Loader(pipe, group=world, workers=2) as loader:
        assert list(loader) == [(n, n, n) for n in share_of(range(40), world)]


def test_a_shuffle_after_shard_differs_by_rank(world):
    pipe = Pipe(range(30 * world.size)).shard().shuffle().map(lambda n: n // world.size)
    with Loader(pipe, group=world, seed=1) as loader:
        assert len(set(world.allgather_object(tuple(loader)))) == world.size


def test_warnings(world, caplog):
    own = Pipe(range(world.rank + 1))
    for pipe, phrase in [
        (own.shard("workers"), None),
        (own.fullsync(), f"data is repeated: a source is read whole by each of {world.size} ranks"),
    ]:
        caplog.clear()
        Loader(pipe, group=world).close()
        assert phrase in caplog.text if phrase and world.rank == 0 else not caplog.text


def test_ranks_that_differ_are_named(world):
    is_odd, pipe = world.rank == 1, Pipe(range(9)).shard()
    for name, last, options in [
        ("seed", pipe, {"seed": int(is_odd)}),
        ("workers", pipe, {"workers": 2 + is_odd}),
        ("pipeline", pipe.fullsync() if is_odd else pipe, {}),
    ]:
        with pytest.raises(MismatchError, match=f"differ in {name}") as caught:
            Loader(last, group=world, **options)
        assert caught.value.ranks == (1,)
    with Loader(pipe, group=world) as loader:
        loader.set_epoch(int(is_odd))
        with pytest.raises(MismatchError, match="differ in epoch"):
            iter(loader)
        loader.set_epoch(0)
        assert list(loader) == share_of(range(9), world)


@any_workers
def test_fullsync_stops_all_at_the_same_step(world, workers):
    pipe = Pipe(range(20 - 3 * world.rank)).shard("workers").fullsync()
    with Loader(pipe, group=world, workers=workers) as loader:
        for _ in range(2):
            world.label = ""
            steps = [world.allreduce(n, op="max") for n in loader]
            assert steps == list(range(23 - 3 * world.size))
        # Its group is its own, so these need not come in one order with the loader's calls.
        early = world.ibarrier() if world.rank == 0 else None
        assert list(loader) == steps
        (early or world.ibarrier()).wait()


def test_fullsync_with_an_empty_rank_and_twice_in_a_pipeline(world):
    with Loader(Pipe(range(world.rank)).fullsync(), group=world) as loader:  # noqa: SIM117
        with pytest.raises(MismatchError, match="rank 0 had no item"):
            list(loader)
    with Loader(Pipe(range(3 + world.rank)).fullsync().batch(2).fullsync(), group=world) as loader:
        assert list(loader) == [[0, 1], [2]]


@any_workers
@pytest.mark.parametrize("where", ["before", "at the others' end", "after", "in the last batch"])
def test_an_exception_is_a_peer_error_and_the_next_epoch_works(world, where, workers, folder):
    def check(item):
        if world.rank == 1 and item in (4, [4]) and not (folder / "mended").exists():
            raise OSError("bad block")
        return item

    is_short = where == "at the others' end" and world.rank != 1
    source = Pipe(range(4 if is_short else 5)).shard("workers")
    pipe = {
        "after": source.fullsync().map(check),
        "in the last batch": source.fullsync().batch(2).map(check),
    }.get(where, source.map(check).fullsync())
    with Loader(pipe, group=world, workers=workers) as loader:
        with pytest.raises(OSError if world.rank == 1 else PeerError, match="bad block") as caught:
            list(loader)
        assert world.rank == 1 or caught.value.ranks == (1,)
        world.barrier()
        (folder / "mended").touch()
        assert len(list(loader)) >= 3


def test_leaving_fullsync_early(world):
    with Loader(Pipe(itertools.count).shard().fullsync(), group=world, workers=1) as loader:
        assert len(list(islice(loader, 3))) == 3
        if world.rank == 1:
            assert len(list(islice(loader, 2))) == 2
        else:
            with pytest.raises(PeerError, match="rank 1 left the loop early"):
                list(loader)
        world.barrier()
        assert len(list(islice(loader, 4))) == 4


def test_an_exception_in_the_loop_is_a_peer_error(world):
    with pytest.raises(KeyError if world.rank == 0 else PeerError):  # noqa: SIM117
        with Loader(Pipe(range(99)).dispatch(2).fullsync(), group=world) as loader:
            for step, _ in enumerate(loader):
                if world.rank == 0 and step == 2:
                    raise KeyError


@any_workers
def test_dispatch_reads_once(world, workers, folder):
    def read():
        with open(folder / "reads", "a") as log:
            for n in range(200):
                log.write(f"{n}\n")
                yield bytes(n * 500)

    with Loader(Pipe(read).dispatch(8).map(len), group=world, workers=workers) as loader:
        assert list(loader) == share_of(range(0, 100_000, 500), world)
    world.barrier()
    assert (folder / "reads").read_text().split() == list(map(str, range(200)))


def test_dispatch_waits_for_a_slow_rank(world, folder, monkeypatch):
    for module in (dealer, share):
        monkeypatch.setattr(module, "PATIENCE_SECONDS", 600)
    pipe = Pipe(range(60 * world.size)).map(lambda n: (folder / str(n)).touch() or n).dispatch(4)
    with Loader(pipe, group=world) as loader:
        for step, _ in enumerate(loader):
            if world.rank == 1:
                time.sleep(0.002)
                # In use here, on its way here, and waiting on rank 0.
                assert len(list(folder.iterdir())) <= (step + 3 * 4 + 2) * world.size
    assert step == 59


@any_workers
@pytest.mark.parametrize("picky", [0, 1])
def test_dispatch_between_collectives_to_a_rank_that_needs_more(world, picky, workers, impatient):
    def keep(n):
        return world.rank != picky or n % 7 == 0

    pipe = Pipe(itertools.count()).dispatch(2).filter(keep)
    with Loader(pipe, group=world, workers=workers) as loader:
        got = [n for n in islice(loader, 20) if world.allreduce(1) == world.size]
    assert sorted(got) == list(filter(keep, share_of(range(2000), world)))[:20]


@any_workers
def test_dispatch_with_fullsync_between_raw_mpi_collectives(world, workers):
    pipe = Pipe(range(120)).map(lambda n: bytes(9000 + n)).dispatch(2).map(len).fullsync()
    with Loader(pipe, group=world, workers=workers) as loader:
        got = [n for length in loader for n in world.mpi_comm.allgather(length)]
    assert sorted(got) == list(range(9000, 9120))


@any_workers
def test_dispatch_to_ranks_that_take_their_whole_share_in_turn(world, workers, impatient):
    with Loader(Pipe(range(150)).dispatch(2), group=world, workers=workers) as loader:
        items = iter(loader)
        for turn in (1, 0, *range(2, world.size)):
            if turn == world.rank:
                assert list(items) == share_of(range(150), world)
            world.barrier()


@any_workers
@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("then", ["barrier", "next epoch", "close"])
def test_dispatch_goes_on_when_a_rank_leaves(world, leaver, then, workers):
    most = 2 if world.rank == leaver else None
    with Loader(Pipe(range(120)).dispatch(4), group=world, workers=workers) as loader:
        assert list(islice(loader, most)) == share_of(range(120), world)[:most]
        if then == "barrier":
            world.barrier()
        elif then == "next epoch":
            assert list(loader) == share_of(range(120), world)


@any_workers
@pytest.mark.parametrize("is_synced", [False, True])
def test_an_error_before_dispatch_reaches_every_rank(world, is_synced, workers):
    pipe = Pipe(range(30)).map(lambda n: 1 / (n - 17)).dispatch()
    with Loader(pipe.fullsync() if is_synced else pipe, group=world, workers=workers) as loader:
        expected = ZeroDivisionError if world.rank == 0 else PeerError
        with pytest.raises(expected, match="division by zero") as caught:
            list(loader)
        assert world.rank == 0 or caught.value.ranks == (0,)


def test_a_source_that_hangs_meets_the_deadline(world, folder):
    def read():
        yield from range(world.size)
        wait_until((folder / "over").exists)

    with Loader(Pipe(read).dispatch(), group=world) as loader:
        items = iter(loader)
        assert next(items) == world.rank
        if world.rank != 0:
            items.gi_frame.f_locals["epoch"]._share._timeout = 0.2  # no collective is hurried
            with pytest.raises(CollectiveTimeout, match="rank 0 dealt no item") as caught:
                next(items)
            assert caught.value.ranks == (0,)
        world.barrier()
        (folder / "over").touch()


@pytest.mark.parametrize(
    "name, workers", [("shuffles", 0), ("dispatch", 2), ("fullsync", 2), ("all", 0), ("pure", 1)]
)
def test_resuming_is_exact(world, name, workers):
    def cuts(length):
        return [length // 2 if name in ("fullsync", "all", "pure") else 3 + world.rank]

    check_resumes(lambda: RESUMABLE[name](90), cuts, group=world, workers=workers)


@any_split
def test_resuming_where_one_rank_had_finished(world, split):
    pipe = getattr(Pipe(range(30)).shuffle(), split)()
    with Loader(pipe, group=world) as loader:
        got = list(islice(loader, None if world.rank == 0 else 2))
    with Loader(pipe, group=world) as resumed:
        resumed.load_state_dict(loader.state_dict())
        alone = Loader(pipe, group=Dummy(), seed=loader.seed)
        assert got + list(resumed) == share_of(alone, world)
        assert list(resumed) == share_of(alone, world)


@any_split
def test_resuming_the_last_epoch_where_one_rank_had_finished(world, split):
    pipe = getattr(Pipe(range(30)), split)()
    with Loader(pipe, group=world) as loader:
        got = list(islice(loader, None if world.rank == 0 else 2))
    with Loader(pipe, group=world) as resumed:
        resumed.load_state_dict(loader.state_dict())
        first = world.allreduce(resumed.epoch, op="min")
        resumed.set_epoch(first)  # rank 0 would get its share a second time
        with pytest.raises(MismatchError, match="differ in loaded"):
            iter(resumed)
        resumed.load_state_dict(loader.state_dict())
        for _ in range(first, 1):
            got += resumed
        assert (got, resumed.epoch) == (share_of(range(30), world), 1)


def test_whose_state_a_rank_may_load(world):
    pipe = Pipe(range(40 + world.rank)).shard("workers")
    with Loader(pipe.fullsync(), group=world) as loader:
        assert list(islice(loader, 5)) == list(range(5))
        loader.load_state_dict(world.broadcast_object(loader.state_dict()))
        assert list(loader) == list(range(5, 40))
    with Loader(pipe, group=world) as loader:
        states = world.allgather_object(loader.state_dict())
        with pytest.raises(ValueError, match=f"and this is rank {world.rank}"):
            loader.load_state_dict(states[world.rank - 1])
        with pytest.raises(ValueError, match=f"ranks=1, and this loader has ranks={world.size}"):
            loader.load_state_dict(Loader(pipe).state_dict())


def test_memory_is_flat_over_100_epochs(world):
    with Loader(Pipe(range(12)).shuffle().dispatch(2).fullsync(), group=world) as loader:

        def in_use_after(epochs):
            for number in range(epochs):
                assert list(islice(loader, 2 if number % 2 else None))
            assert list(loader)
            gc.collect()
            sys._clear_type_cache()  # which slowly fills with unpickled names
            return tracemalloc.get_traced_memory()[0]

        tracemalloc.start()
        try:
            settled = in_use_after(history.LENGTH)  # each group keeps that many calls
            assert in_use_after(100) - settled < 30_000
        finally:
            tracemalloc.stop()


def test_loaders_give_their_groups_back(world):
    def only_the_world_is_open():
        gc.collect()
        Loader(Pipe([])).close()
        count = sum(member.state.ended is None for member in departures._process.members)
        return world.allreduce(count, op="max") == 1

    for _ in range(4):
        assert next(iter(Loader(Pipe(range(9)).dispatch().fullsync(), group=world))) == world.rank
    wait_until(only_the_world_is_open)


def test_a_worker_cannot_make_a_call(world):
    with Loader(Pipe([1]).shard("workers").map(world.allreduce), group=world, workers=1) as loader:
        with pytest.raises(GroupClosedError, match="forked child"):
            list(loader)
        assert world.allreduce(1) == world.size


def test_a_killed_worker_is_a_peer_error_on_the_other_ranks(world):
    def load(n):
        if world.rank == 1 and n > 20:
            os.kill(os.getpid(), signal.SIGKILL)

    with Loader(Pipe(range(999)).dispatch().map(load).fullsync(), group=world, workers=2) as loader:
        with pytest.raises(WorkerError if world.rank == 1 else PeerError, match="SIGKILL"):
            list(loader)
        assert not children()
