import gc
import os

import numpy as np
import pytest
import reference
from layouts import LAYOUTS, Placed
from memories import place

import mpicoll
from mpicoll import MismatchError, PeerError

pytestmark = pytest.mark.mpi


def mappings():
    gc.collect()
    with open("/proc/self/maps") as maps:
        return maps.read().count("/mpicoll-")


def node_mates(world):
    with world.split_by_node() as node:
        return node.allgather(world.rank)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_reads_the_roots_values(world, layout):
    for root, shape in enumerate([(), (0, 3), (5,), (40, 3, 7)]):
        root %= world.size
        values = reference.values(np.dtype("f4"), shape, [root], None)
        x = Placed(values, layout).array if world.rank == root else None
        table = world.broadcast_shared(x, root=root)
        assert type(table) is np.ndarray and table.flags.c_contiguous
        reference.assert_same(table, values)


@pytest.mark.parametrize("dtype", reference.REDUCIBLE + reference.ONLY_MOVED, ids=str)
def test_every_dtype(world, dtype):
    values = reference.values(dtype, (9,), [1], None)
    reference.assert_same(world.ibroadcast_shared(place(values)).wait(), values)
    reference.assert_same(world.zeros_shared((2, 3), dtype), np.zeros((2, 3), dtype))


def test_a_strided_table_of_several_chunks(world):
    values = np.arange(5_000_000).reshape(1, 5, -1)[:, :, ::2]
    root = world.size - 1
    table = world.broadcast_shared(values if world.rank == root else None, root=root)
    assert np.array_equal(table, values)


def test_a_table_is_a_snapshot_that_nobody_can_write(world):
    x = np.arange(4)
    table = world.broadcast_shared(x)
    x[:] = 0
    assert table.tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        table[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        table.flags.writeable = True


def test_the_ranks_of_a_node_see_each_others_writes_after_a_barrier(world):
    mates = node_mates(world)
    board = world.zeros_shared(world.size, int)
    for turn in range(1, 30):
        board[world.rank] = turn
        world.barrier()
        assert board.tolist() == [turn * (rank in mates) for rank in range(world.size)]
        world.barrier()


def test_memory_lives_as_long_as_any_view_and_outlives_its_group(world):
    before = mappings()
    with world.dup() as group:
        views = [group.broadcast_shared(np.arange(6))[2:], group.zeros_shared((3, 2))[1]]
    assert mappings() == before + 2 * (world.local_size > 1)
    assert [view.tolist() for view in views] == [[2, 3, 4, 5], [0, 0]]
    del views
    assert mappings() == before


def test_they_hold_no_descriptors(world):
    before = len(os.listdir("/proc/self/fd"))
    tables = [world.zeros_shared(1) for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) < before + len(tables) / 2  # MPI may connect meanwhile


def test_every_wrapper_has_them(world):
    for wrap in (mpicoll.ErrorSwallowing, mpicoll.Managed, lambda g: mpicoll.RoundRobin([g])):
        with wrap(world.dup()) as group:
            assert group.broadcast_shared([1, 2]).tolist() == [1, 2]
            assert group.ibroadcast_shared([3]).wait().tolist() == [3]
            assert group.zeros_shared(2).tolist() == [0, 0]
    assert mpicoll.Dummy().broadcast_shared([1.5]).tolist() == [1.5]
    assert mpicoll.Dummy().zeros_shared(2, "(3,)i2").shape == (2, 3)


@pytest.mark.mpi(min_size=2)
def test_ranks_that_differ_are_named(world):
    odd = world.rank == world.size - 1
    for call, subject in [
        (lambda: world.zeros_shared(4 + odd), "shape"),
        (lambda: world.zeros_shared(4, "i8" if odd else "f8"), "dtype"),
        (lambda: world.broadcast_shared(np.ones(4 + odd)), "shape"),
        (lambda: world.broadcast_shared(np.ones(4), root=int(odd)), "root"),
        (lambda: (world.broadcast if odd else world.broadcast_shared)(np.ones(4)), "call"),
    ]:
        with pytest.raises(MismatchError, match=f"differ in {subject}") as caught:
            call()
        assert caught.value.ranks == (world.size - 1,)


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [
        (-1, float, ValueError),
        (2.5, float, TypeError),
        (2, object, TypeError),
        (2, "!", TypeError),
    ],
)
def test_a_bad_argument_raises_on_its_rank(world, shape, dtype, error):
    with pytest.raises(PeerError if world.rank else error, match="zeros_shared"):
        world.zeros_shared(*((2, float) if world.rank else (shape, dtype)))


def test_one_that_does_not_fit_is_a_memory_error_on_every_rank(world):
    before, huge = mappings(), np.broadcast_to(0.0, 1 << 45)
    with pytest.raises(MemoryError, match=r"262,144.0 GiB do not fit .* --mem"):
        world.zeros_shared(huge.shape)
    with pytest.raises(MemoryError, match="still works"):
        world.broadcast_shared(None if world.rank else huge)
    assert mappings() == before
