"""probe, ANY_TAG, nonblocking objects, cancel and as_completed."""

import random
from concurrent.futures import CancelledError

import numpy as np
import pytest
import reference
from memories import fetch, place
from reference import assert_same

import mpicoll
from mpicoll import ANY_SOURCE, ANY_TAG, Status

pytestmark = pytest.mark.mpi


@pytest.fixture(params=["plain", "RoundRobin", "ErrorSwallowing", "Dummy"])
def group(request, world):
    makers = {
        "plain": world.dup,
        "RoundRobin": lambda: mpicoll.RoundRobin([world.dup(), world.dup()]),
        "ErrorSwallowing": lambda: mpicoll.ErrorSwallowing(world.dup()),
        "Dummy": mpicoll.Dummy,
    }
    with makers[request.param]() as made:
        yield made
        assert getattr(made, "error", None) is None


def neighbours(group):
    return (group.rank + 1) % group.size, (group.rank - 1) % group.size


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (400, 300)])
def test_a_probe_describes_the_message_and_leaves_it(group, shape):
    after, before = neighbours(group)
    mine, theirs = (reference.values(np.dtype("f4"), shape, r) for r in (group.rank, before))
    send = group.isend(place(mine), after, tag=7)
    expected = Status(before, 7, np.dtype("f4"), shape)
    assert group.probe(before, 7) == expected
    assert group.probe(tag=ANY_TAG) == group.probe(np.int64(before), 7, timeout=0) == expected
    assert group.probe(before, 8, timeout=0) is group.probe(timeout=np.float32(0.01)) is None
    assert_same(fetch(group.recv(expected.src, tag=ANY_TAG)), theirs)
    assert group.probe(tag=ANY_TAG, timeout=0) is group.probe(None) is None
    send.wait()


def test_objects_travel_without_blocking(group):
    after, before = neighbours(group)
    letter = {"from": group.rank, "text": "x" * 200_000}
    early = group.irecv_object(ANY_SOURCE, tag=1, return_source=True)
    sends = [group.isend_object(letter, after, tag=tag) for tag in (1, 2)]
    letter.clear()
    assert group.probe(tag=2) == Status(before, 2, None, None)
    assert group.irecv_object(before, tag=ANY_TAG).wait()["from"] == before
    assert early.wait() == ({"from": before, "text": "x" * 200_000}, before)
    assert mpicoll.wait_all([*sends, group.irecv_object(None)]) == [None] * 3


@pytest.mark.parametrize("seed", range(5))
def test_each_receive_takes_the_oldest_message_that_suits_it(world, seed):
    after, before = neighbours(world)
    draw = random.Random(seed)
    tags = [draw.randrange(3) for _ in range(40)]
    waiting, asks = list(enumerate(tags)), []
    while waiting:
        asked = draw.choice([ANY_TAG, draw.choice(waiting)[1]])
        taken = next(m for m in waiting if asked in (ANY_TAG, m[1]))
        waiting.remove(taken)
        asks.append((draw.choice([before, ANY_SOURCE]), asked, taken))
    # Some are posted before their messages, and some after.
    early = draw.randrange(len(asks))
    works = [world.irecv(src, tag=tag) for src, tag, _ in asks[:early]]
    world.barrier()
    sends = [world.isend(np.full(1 + n % 2 * 20_000, n), after, tag=t) for n, t in enumerate(tags)]
    got = [int(x[0]) for x in mpicoll.wait_all(works)]
    for src, tag, (number, its_tag) in asks[early:]:
        assert world.probe(src, tag) == (before, its_tag, np.int64, (1 + number % 2 * 20_000,))
        got.append(int(world.recv(src, tag=tag)[0]))
    assert got == [number for _, _, (number, _) in asks]
    mpicoll.wait_all(sends)
    world.barrier()


def test_any_tag_leaves_the_librarys_own_messages_alone(world):
    listener = world.irecv_object(ANY_SOURCE, tag=ANY_TAG)
    with world.subgroup(range(world.size)) as same:
        assert same.size == world.size
    assert listener.cancel()
    world.barrier()


def test_a_cancelled_receive_leaves_its_message_to_the_next(group):
    after, before = neighbours(group)
    out = place(np.zeros(3))
    for work in group.irecv(before, out=out), group.irecv(before), group.irecv_object(before):
        assert work.cancel() and work.cancel() and work.done()
        with pytest.raises(CancelledError):
            work.wait()
    matched, barrier = group.irecv(before, tag=1), group.ibarrier()
    assert not barrier.cancel()
    barrier.wait()
    sends = [group.isend(np.ones(3), after, tag=tag) for tag in (1, 0)]
    assert not any(send.cancel() for send in sends)
    assert group.recv(before).tolist() == [1, 1, 1]
    assert not matched.cancel() and matched.wait().tolist() == [1, 1, 1]
    assert not fetch(out).any()
    mpicoll.wait_all(sends)


def test_works_come_as_they_end(group):
    after, before = neighbours(group)
    order = [3, 0, 4, 1, 2]
    works = [group.irecv_object(before, tag=tag) for tag in range(5)]
    total = group.iallreduce(1)
    assert list(mpicoll.as_completed([total, total])) == [total]
    ending = mpicoll.as_completed([*works, total])
    assert next(ending) is total
    for tag in order:
        group.barrier()
        group.send_object(tag, after, tag=tag)
        work = next(ending)
        assert work is works[tag] and work.done() and work.wait(0) == tag
    assert list(ending) == list(mpicoll.as_completed([])) == []


def test_receives_that_as_completed_gave_up_on_lose_no_message(group):
    after, before = neighbours(group)
    works = [group.irecv(before, tag=ANY_TAG), group.irecv(before, tag=2)]
    with pytest.raises(TimeoutError, match="2 of 2 works are still pending"):
        next(mpicoll.as_completed(works, timeout=0.01))
    group.barrier()
    for number, tag in enumerate([1, 3, 2, 4]):
        group.send(number, after, tag=tag)
    assert group.recv(before, tag=4) == 3
    successor = group.irecv(before, tag=1)  # made before they are dropped
    del works
    assert successor.wait() == 0
    assert [group.recv(before, tag=ANY_TAG) for _ in range(2)] == [1, 2]


def test_taking_only_the_first_to_end_leaves_nothing_behind(world):
    listener = world.irecv(ANY_SOURCE, tag=9)
    for _ in range(3):
        barrier = world.ibarrier()
        assert next(mpicoll.as_completed([listener, barrier])) is barrier
    assert listener._operation.callbacks == []
    assert listener.cancel()


def test_polls_stay_out_of_the_history(world):
    world.send(1, world.rank, tag=3)
    world.probe(world.rank, ANY_TAG)
    assert world.probe(world.rank, 3, timeout=0) and not world.probe(world.rank, timeout=0)
    last = world.history()[-1]
    assert (last.call, last.src, last.tag) == ("probe", world.rank, "mpicoll.ANY_TAG")
    world.recv(world.rank, tag=3)


def test_bad_arguments_are_refused_and_break_nothing(world):
    for error, phrase, call in [
        (TypeError, "ANY_TAG is for recv", lambda: world.send(1, 0, tag=ANY_TAG)),
        (TypeError, "ANY_TAG is for recv", lambda: world.sendrecv(1, 0, 0, tag=ANY_TAG)),
        (ValueError, "tag must be", lambda: world.probe(0, -1)),
        (ValueError, "src must be", lambda: world.probe(world.size)),
        (ValueError, "at least 0 seconds", lambda: world.probe(timeout=-1)),
        (ValueError, "at least 0 seconds", lambda: world.probe(timeout=float("nan"))),
        (TypeError, "at least 0 seconds", lambda: world.probe(timeout="1")),
        (ValueError, "at least 0 seconds", lambda: mpicoll.as_completed([], -1)),
        (TypeError, "calls such as irecv", lambda: mpicoll.as_completed([3])),
        (TypeError, "pickle", lambda: world.isend_object(lambda: 1, 0).wait()),
    ]:
        with pytest.raises(error, match=phrase):
            call()
    assert world.allreduce(1) == world.size
