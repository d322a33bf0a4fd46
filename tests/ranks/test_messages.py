import numpy as np
import pytest
import reference
from layouts import LAYOUTS, Placed
from limits import EAGER_BYTES, SHARED_EAGER_BYTES, WAVE_BYTES
from memories import fetch, place
from reference import assert_same

import mpicoll
from mpicoll import ANY_SOURCE, MismatchError

pytestmark = pytest.mark.mpi


def neighbours(world):
    return (world.rank + 1) % world.size, (world.rank - 1) % world.size


def test_a_ring_does_not_deadlock_at_any_size(world):
    after, before = neighbours(world)
    limits = [
        limit + beyond for limit in (EAGER_BYTES, SHARED_EAGER_BYTES) for beyond in (-1, 0, 1)
    ]
    for length in (0, 1, *range(72, 90), *limits, 300_000, WAVE_BYTES + 1):
        mine, theirs = (
            reference.values(np.dtype("u1"), (length,), r) for r in (world.rank, before)
        )
        x = place(mine)
        assert_same(fetch(world.sendrecv(x, after, before)), theirs)
        assert world.sendrecv(x, after, before, out=x) is x
        assert_same(fetch(x), theirs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 4), (300, 40)])
def test_layouts(world, layout, shape):
    after, before = neighbours(world)
    mine, theirs = (reference.values(np.dtype("f4"), shape, r) for r in (world.rank, before))
    out = Placed(np.zeros_like(mine), layout)
    world.sendrecv(Placed(mine, layout).array, after, before, out=out.array)
    assert_same(fetch(out.array), theirs)
    assert out.neighbours_are_untouched()


def test_none_skips_a_half(world):
    dst = world.rank + 1 if world.rank + 1 < world.size else None
    src = world.rank - 1 if world.rank else None
    assert world.sendrecv(None if dst is None else world.rank, dst, src) == src


def test_order_holds_by_tag_across_sizes_and_collectives(world):
    after, before = neighbours(world)
    lengths = [1, 50_000, 2, 60_000, 3]
    sends = [
        world.isend(place(np.full(length, tag)), after, tag=tag)
        for tag in (0, 32767)
        for length in lengths
    ]
    assert world.allreduce(1) == world.size
    for tag in (32767, 0):
        received = mpicoll.wait_all([world.irecv(before, tag=tag) for _ in lengths])
        assert [(len(x), fetch(x)[-1]) for x in received] == [(n, tag) for n in lengths]
    assert mpicoll.wait_all(sends) == [None] * len(sends)


def test_any_source(world):
    sending = world.isend(place(np.full(5000 * world.rank + 1, world.rank)), 0)
    if world.rank == 0:
        received = [world.recv(ANY_SOURCE, return_source=True) for _ in range(world.size)]
        assert sorted(source for _, source in received) == list(range(world.size))
        assert all(fetch(x).tolist() == [source] * (5000 * source + 1) for x, source in received)
    sending.wait()


def test_no_message_is_lost_to_any_source(world):
    for turn in range(300):
        world.barrier()
        world.isend(turn, 0).wait()
        if world.rank == 0:
            received = [world.recv(ANY_SOURCE, return_source=True) for _ in range(world.size)]
            assert sorted(received) == [(turn, source) for source in range(world.size)]


def test_receives_match_in_the_order_they_were_posted(world):
    after, before = neighbours(world)
    works = [world.irecv(source) for source in (ANY_SOURCE, before, ANY_SOURCE)]
    sends = [world.isend(index, after) for index in range(3)]
    assert mpicoll.wait_all([*works, *sends])[:3] == [0, 1, 2]


@pytest.mark.mpi(min_size=2)
def test_objects_and_scalars(world):
    if world.rank == 0:
        world.send_object({"blob": "x" * 50_000}, 1, tag=3)
        world.send(2.5, 1)
    elif world.rank == 1:
        assert world.recv_object(0, tag=3, return_source=True) == ({"blob": "x" * 50_000}, 0)
        assert repr(world.recv(0)) == repr(np.float64(2.5))


@pytest.mark.parametrize("length", [4, 40_000])
@pytest.mark.parametrize("wrong", [{"dtype": "i8"}, {"shape": 3}])
def test_a_wrong_out_consumes_the_message(world, length, wrong):
    after, before = neighbours(world)
    out = place(np.zeros(**{"shape": length, "dtype": "f8", **wrong}))
    with pytest.raises(MismatchError, match="consumed") as caught:
        world.sendrecv(place(np.ones(length)), after, before, out=out)
    assert caught.value.ranks == (before,)
    assert not fetch(out).any()
    assert world.sendrecv(7, after, before) == 7


def test_objects_and_arrays_are_not_taken_for_each_other(world):
    receiving = world.irecv(world.rank)
    world.send_object("text", world.rank)
    with pytest.raises(MismatchError, match="recv_object"):
        receiving.wait()
    sending = world.isend(1, world.rank)
    with pytest.raises(MismatchError, match="an array"):
        world.recv_object(world.rank)
    sending.wait()


def test_bad_arguments_are_local_and_lose_no_message(world):
    sending = world.isend(5, world.rank)
    frozen = np.broadcast_to(0, ())
    for call, error in [
        (lambda: world.send(1, world.size), ValueError),
        (lambda: world.send(1, 0, tag=32768), ValueError),
        (lambda: world.send(1, 0.0), TypeError),
        (lambda: world.send({}, 0), TypeError),
        (lambda: world.recv(-1), ValueError),
        (lambda: world.recv(world.rank, out=frozen), ValueError),
        (lambda: world.sendrecv(1, world.size, world.rank), ValueError),
        (world.isend(1, -1).wait, ValueError),
    ]:
        with pytest.raises(error, match="on group 'world'"):
            call()
    assert world.recv(world.rank) == 5
    sending.wait()
