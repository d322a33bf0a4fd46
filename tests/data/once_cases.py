"""Each item once, or an error. Run on every rank of a job, which test_data_ranks.py starts."""

import json
import os
import random
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import version_1
from pipelines import Files, InMain

from mpicoll import Dummy, MismatchError
from mpicoll.data import Loader, Pipe, comparison

pytestmark = pytest.mark.mpi
any_workers = pytest.mark.parametrize("workers", [0, 2])
NAMES = [f"class-{n}/image.jpg" for n in range(31)]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(comparison, "PATIENCE_SECONDS", 120)


@pytest.fixture(scope="module")
def groups():
    import mpicoll

    world = mpicoll.init()
    return {size: world.subgroup(range(size)) for size in range(1, world.size + 1)}


def flat(item):
    return [x for part in item for x in flat(part)] if isinstance(item, list) else [item]


def everyones(world, items):
    return [x for part in world.allgather_object(items) for x in flat(part)]


def first(pair):
    assert pair[0] == pair[1]
    return pair[0]


def draw_pipeline(draw, length):
    """A counted pipeline of range(length), how many go into an item, and its steps in lockstep."""
    pipe, unit = Pipe(Files(range(length))), 1
    if draw.random() < 0.3:
        pipe = pipe.zip(Pipe(range(length + 2))).map(first, pure=True)
    for _ in range(draw.randrange(3)):
        pipe = pipe.shuffle()
    if draw.random() < 0.2:
        pipe, unit = pipe.batch(3), 3
    pipe = draw.choice([pipe.shard(), pipe.shard(), pipe.shard("ranks"), pipe.dispatch(4)])
    steps = draw.sample(["batch", "batch", "map", "fullsync"], draw.randrange(5))
    for step in steps:
        if step == "batch":
            n = draw.randint(1, 3)
            pipe, unit = pipe.batch(n), unit * n
        else:
            pipe = pipe.map(lambda x: x) if step == "map" else pipe.fullsync()
    return pipe, unit, steps[steps.index("fullsync") :] if "fullsync" in steps else []


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_DRAWS", 24))))
def test_each_item_comes_once_whatever_the_ranks_and_workers(world, groups, seed):
    draw = random.Random(seed)
    length = draw.randrange(81, 200)
    pipe, unit, in_lockstep = draw_pipeline(draw, length)
    got, states, is_synced, surplus = [], None, bool(in_lockstep), 0
    for part in range(3, -1, -1):
        ranks, workers = draw.randint(1, world.size), draw.choice([0, 0, 1, 3])
        cuts = [draw.randrange(2 + length // unit // ranks // 2) for _ in range(ranks)]
        mine, state = [], None
        if (group := groups[ranks]) is not None:
            with Loader(pipe, group=group, workers=workers, seed=seed) as loader:
                if states:
                    loader.load_state_dict(states[-1] if is_synced else states)
                most = cuts[0 if is_synced else group.rank] if part else None
                mine = list(islice(loader, most))
                state = json.dumps(loader.state_dict())
        got += everyones(world, mine)
        # Only the ranks that end the epoch drop any, which they have after a last short batch.
        surplus = max(unit * (ranks - 1) * is_synced, surplus * ("batch" in in_lockstep))
        states = [json.loads(state) for state in world.allgather_object(state) if state]
        if all(state["epoch"] for state in states):
            break
    assert len(got) == len(set(got)) and set(got) <= set(range(length))
    assert length - len(got) <= surplus


@pytest.mark.parametrize("seed", range(8))
def test_each_item_of_a_stream_comes_once_across_a_resume(world, seed):
    draw = random.Random(seed)
    pipe = Pipe(draw.choice([range(40), lambda: range(40)]))
    steps = [
        lambda pipe: pipe.shuffle(7),
        lambda pipe: pipe.filter(lambda x: x % 5),
        lambda pipe: pipe.flat_map(lambda x: [2 * x, 2 * x + 1]),
        lambda pipe: pipe.map(lambda x: x + 1),
        InMain,
    ]
    steps = draw.sample(steps, 3)
    steps.insert(draw.randrange(4), draw.choice([lambda p: p.shard(), lambda p: p.dispatch(4)]))
    for step in steps:
        pipe = step(pipe)
    options = {"group": world, "workers": draw.randrange(3)}
    with Loader(pipe, **options, seed=seed) as loader:
        mine = list(islice(loader, [draw.randrange(16) for _ in range(world.size)][world.rank]))
    with Loader(pipe, **options) as resumed:
        resumed.load_state_dict(loader.state_dict())
        if world.allreduce(resumed.epoch, op="min") == 0:
            mine += resumed
    assert sorted(everyones(world, mine)) == sorted(pipe)


def test_states_of_version_1_finish_their_epochs(world):
    version_1.check(world)


@any_workers
@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_len_is_what_arrives(world, split, workers):
    def source():  # only rank 0 reads that of a dispatch
        return Pipe(list if split == "dispatch" and world.rank else range(49))

    items = getattr(source().shuffle(), split)()
    pipes = [items.batch(8), items.batch(8).fullsync(), items.fullsync().batch(5, drop_last=True)]
    pipes.append(Pipe(range(9 + world.rank)).shard("workers").batch(2).fullsync())
    streamed = Pipe(range(49)).map(str).shard().batch(4)
    for pipe in (*pipes, streamed, streamed.fullsync()):
        with Loader(pipe, group=world, workers=workers) as loader:
            assert len(loader) == sum(1 for _ in loader) > 0


def test_shares_go_to_ranks_first(world):
    for source in (range(world.size), lambda: range(world.size)):
        for pipe in (Pipe(source).shard(), Pipe(source).dispatch()):
            with Loader(pipe.flat_map(lambda n: [n] * 3).fullsync(), group=world, workers=3) as one:
                assert list(one) == [world.rank] * 3


KINDS = {
    "list": list,
    "paths": lambda names: list(map(Path, names)),
    "array": np.array,
    "rows": lambda names: np.array([[NAMES.index(name)] * 3 for name in names]),
    "records": lambda names: [{"name": name, "size": np.ones(2)} for name in names],
    "data set": lambda names: Files([(name, 0) for name in names]),
    "nested data set": lambda names: Files(Files(names)),
    "function": lambda names: lambda: names,
}


@pytest.mark.parametrize("is_synced", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_whose_sources_differ_in_order_all_raise(world, kind, is_synced):
    def epoch(names):
        pipe = Pipe(KINDS[kind](names)).shard()
        with Loader(pipe.fullsync() if is_synced else pipe, group=world, workers=1) as loader:
            return list(loader)

    assert len(epoch(NAMES)) >= len(NAMES) // world.size
    swapped = [*NAMES[:-2], NAMES[-1], NAMES[-2]]
    for odd in (swapped, NAMES[:-1]):
        with pytest.raises(MismatchError, match=r"before shard\(\)") as caught:
            epoch(odd if world.rank == 1 else NAMES)
        assert caught.value.ranks == (1,)


def test_a_list_that_changes_between_epochs_is_compared_again(world):
    names = list(NAMES)
    with Loader(Pipe(names).shard(), group=world) as loader:
        list(loader)
        random.Random(world.rank).shuffle(names)
        with pytest.raises(MismatchError, match="before shard"):
            list(loader)
        names.sort()
        assert sorted(everyones(world, list(loader))) == names


def test_a_data_sets_cache_may_differ(world):
    data = Files(NAMES)
    data.cache = [n if n % world.size == world.rank else None for n in range(len(NAMES))]
    data.hits = np.full(len(NAMES), world.rank)
    with Loader(Pipe(data).shard(), group=world) as loader:
        assert list(loader) == NAMES[world.rank :: world.size]


def test_endless_streams_that_differ_are_found_out(world):
    pipe = Pipe(count).map(lambda n: n + (n == 20) * world.rank).shard()
    with Loader(pipe.fullsync(), group=world) as loader, pytest.raises(MismatchError):
        list(islice(loader, 64))
    with Loader(pipe, group=world) as loader:
        list(islice(loader, 64))
        with pytest.raises(MismatchError):
            iter(loader)
    with pytest.raises(MismatchError), Loader(pipe, group=world) as loader:
        list(islice(loader, 64))
        if world.rank < world.size - 1:  # only the rank that has read furthest can tell
            raise MismatchError


def test_a_rank_at_its_end_does_not_wait_for_ranks_that_wait_for_it(world, monkeypatch):
    monkeypatch.setattr(comparison, "PATIENCE_SECONDS", 0.05)
    with Loader(Pipe(lambda: range(world.size + 1)).shard(), group=world) as loader:
        for _ in range(2):
            items, steps = iter(loader), 0
            while not world.allreduce(int(next(items, None) is None)):
                steps += 1
            assert steps == 1


@any_workers
def test_draws_before_shard_are_alike_and_those_after_it_differ(world, workers):
    own = np.random.default_rng(0)
    pipe = Pipe(lambda: np.random.permutation(30).tolist()).map(lambda n: (n, random.random()))
    pipe = pipe.shard().map(lambda item: (item[0], own.random(), np.random.rand()))
    with Loader(pipe, group=world, workers=workers) as loader:
        numbers, *noises = zip(*everyones(world, [*loader, *loader]), strict=True)
    assert sorted(numbers) == sorted([*range(30)] * 2)
    assert len({*noises[0], *noises[1]}) == 120


def test_a_pipeline_that_splits_needs_a_group(world):
    for pipe in (Pipe(NAMES).shard(), Pipe(NAMES).shard("ranks"), Pipe(NAMES).dispatch()):
        with pytest.raises(ValueError, match=r"group=mpicoll.init\(\).*Dummy"):
            Loader(pipe)
        assert list(Loader(pipe, group=Dummy())) == NAMES
    assert list(Loader(Pipe(NAMES).shard("workers"))) == NAMES
    with pytest.raises(ValueError, match="each would get all its items"):
        iter(Loader(Pipe(NAMES).shuffle().batch(2), group=world))


@any_workers
def test_an_epoch_that_would_deliver_nothing_raises_on_every_rank(world, workers):
    pipe = Pipe(range(world.size - 1)).shard().flat_map(lambda _: range(9)).fullsync()
    with Loader(pipe, group=world, workers=workers) as loader:
        for _ in range(2):
            with pytest.raises(MismatchError, match="delivered nothing") as caught:
                list(loader)
            assert caught.value.ranks == (world.size - 1,)
    pipe = Pipe(range(9)).shard().batch(8, drop_last=True).fullsync()
    with Loader(pipe, group=world) as loader, pytest.raises(MismatchError, match="nothing"):
        list(loader)
    with Loader(Pipe([]).shard().fullsync(), group=world, workers=workers) as loader:
        assert list(loader) == []


def test_what_cannot_go_on_with_other_ranks_is_refused(world):
    numbers = Pipe(range(30))
    for pipe, phrase in [
        (numbers.shard(), "a list of all their states"),
        (numbers.shard().shuffle().fullsync(), "as many ranks"),
        (numbers.shard().filter(bool).fullsync(), "as many ranks"),
        (numbers.shard("workers").fullsync(), "as many ranks"),
    ]:
        with Loader(pipe, group=world) as loader:
            list(islice(loader, 2))
        with pytest.raises(ValueError, match=phrase):
            Loader(pipe, group=Dummy()).load_state_dict(loader.state_dict())
    with Loader(numbers.shard(), group=world) as loader:
        loader.set_epoch(2 * world.rank)
        with pytest.raises(ValueError, match="not saved together"):
            loader.load_state_dict(world.allgather_object(loader.state_dict()))


@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_any_ranks_state_knows_a_stream_that_has_changed(world, split):
    names = list(NAMES)
    with Loader(getattr(Pipe(lambda: names), split)().fullsync(), group=world) as loader:
        list(islice(loader, 5))
        states = world.allgather_object(loader.state_dict())
        assert states == states[:1] * world.size
        names.reverse()
        loader.load_state_dict(states[-1])
        with pytest.raises((ValueError, RuntimeError), match="not those with which the state"):
            list(loader)
