"""What may be passed besides a plain array, and what comes back."""

import time
import tracemalloc

import numpy as np
import pytest
from reference import RECORD, assert_same

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize(
    ("value", "op", "kind"),
    [
        (3, "max", np.int64),
        (1.5, "max", np.float64),
        (True, "or", np.bool_),
        (2j, "max", np.complex128),
        (np.float32(2), "max", np.float32),
    ],
)
def test_a_scalar_gives_a_numpy_scalar(world, value, op, kind):
    only_on_root = value if world.rank == 0 else None
    for result in (world.allreduce(value, op=op), world.broadcast(only_on_root)):
        assert type(result) is kind
        assert result == value


def test_scalars_in_every_call_and_with_a_late_rank(world):
    rank, size = world.rank, world.size
    for delay in (0, 0.01):
        time.sleep(delay * (rank == 0))
        total = world.allreduce(rank + 0.5)
        assert (type(total), total) == (np.float64, size**2 / 2)
    assert world.allgather(rank).tolist() == list(range(size))
    assert world.exscan(np.int8(2)) == (2 * rank if rank else None)
    out = np.zeros((), np.int64)
    assert world.scan(1, out=out) is out
    assert out == rank + 1
    with pytest.raises(TypeError, match="Python objects"):
        world.allgather(2**70)
    with pytest.raises(OverflowError, match="does not fit in int64"):
        world.allreduce(2**70)


def test_a_0d_array_stays_an_array(world):
    result = world.allreduce(np.array(1))
    assert type(result) is np.ndarray
    assert_same(result, np.array(world.size))


def test_a_list_of_numbers_is_one_array(world):
    assert world.allreduce([1, world.rank]).tolist() == [world.size, sum(range(world.size))]
    assert world.scatterv(list(range(world.size))).tolist() == [world.rank]


def test_read_only_input_and_memory_maps(world, tmp_path):
    source, target = (tmp_path / f"{name}-{world.rank}" for name in ("source", "target"))
    np.arange(5000.0).tofile(source)
    x = np.memmap(source, np.float64, "r")
    out = np.memmap(target, np.float64, "w+", shape=5000)
    assert world.allreduce(x, out=out) is out
    out.flush()
    assert_same(np.fromfile(target), np.arange(5000.0) * world.size)
    assert type(world.allreduce(x)) is np.ndarray
    frozen = np.frombuffer(bytes([1, 2]), np.uint8)
    assert world.allreduce(frozen).tolist() == [world.size, 2 * world.size]


def test_the_result_is_never_the_input(world):
    x = np.arange(4)
    for call in (world.broadcast, world.allreduce, world.scan, world.allgatherv):
        assert not np.shares_memory(call(x), x)


def test_broadcast_fills_out_but_not_x(world):
    weights = np.full(3, world.rank)
    assert world.broadcast(weights).tolist() == [0, 0, 0]
    assert weights.tolist() == [world.rank] * 3
    world.broadcast(weights, out=weights)
    assert weights.tolist() == [0, 0, 0]


WIDE_RECORD = np.dtype([(f"field_number_{index}", "i2") for index in range(400)])


@pytest.mark.parametrize(
    "x",
    [
        np.arange(512).reshape((2,) * 9),
        np.arange(800, dtype="i2").view(WIDE_RECORD),
        np.array(["2026-01-01", "NaT"], "M8[D]"),
        np.zeros((2, 0, 3), "f4"),
    ],
    ids=["many axes", "wide record", "dates", "empty"],
)
def test_any_dtype_and_shape_reaches_ranks_that_pass_nothing(world, x):
    root = world.size - 1
    is_root = world.rank == root
    assert_same(world.broadcast(x if is_root else None, root=root), x)
    assert_same(world.scatter([x] * world.size if is_root else None, root=root), x)
    assert_same(world.scatterv([x] * world.size if is_root else None, root=root), x)
    assert_same(world.sendrecv(x, (world.rank + 1) % world.size, (world.rank - 1) % world.size), x)


def test_spellings_of_one_dtype_agree(world):
    assert world.allreduce(np.ones(1, "lq"[world.rank % 2])).tolist() == [world.size]
    assert world.allreduce(np.ones(1, "l"), out=np.zeros(1, "q")).tolist() == [world.size]
    records = np.zeros(2, RECORD)
    records["id"] = world.rank
    gathered = world.allgather(records.view(np.recarray) if world.rank % 2 else records)
    assert gathered["id"][:, 0].tolist() == list(range(world.size))


def test_counts_come_back_on_request(world):
    counts = list(range(world.size))
    x = np.full((world.rank, 2), world.rank)
    joined, returned = world.allgatherv(x, return_counts=True)
    assert returned == counts
    assert joined[:, 0].tolist() == np.repeat(counts, counts).tolist()
    gathered = world.gatherv(x, return_counts=True)
    assert gathered[1] == counts if world.rank == 0 else gathered is None


@pytest.mark.parametrize("rows", [0, 1, 11])
def test_scatterv_splits_as_array_split(world, rows):
    x = np.arange(rows * 2).reshape(rows, 2)
    piece = world.scatterv(x if world.rank == 0 else None)
    assert_same(piece, np.array_split(x, world.size)[world.rank])


def test_objects(world):
    rank, size, root = world.rank, world.size, world.size - 1

    def item(rank):
        return {"rank": rank, "blob": b"x" * (20_000 * rank), "nothing": None}

    everyones = [item(peer) for peer in range(size)]
    assert world.broadcast_object(item(rank), root=root) == item(root)
    assert world.broadcast_object(None) is None
    assert world.allgather_object(item(rank)) == everyones
    assert world.gather_object(item(rank), root=root) == (everyones if rank == root else None)
    assert world.scatter_object(everyones if rank == root else None, root=root) == item(rank)


@pytest.mark.parametrize("call", ["allreduce", "scan", "alltoall", "allgather", "reduce_scatter"])
def test_scratch_memory_is_bounded_in_place(world, call):
    whole = np.ones((world.size, (48 << 20) // world.size // 2), np.float16)
    x = whole[world.rank] if call == "allgather" else whole
    out = whole[world.rank] if call == "reduce_scatter" else whole
    tracemalloc.start()
    getattr(world, call)(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
