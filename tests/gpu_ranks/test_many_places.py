"""Fused calls whose entries are on the host and on the GPU."""

import cupy
import numpy as np
import pytest
from gpu_fixtures import USES_NCCL, double, late, needs_double
from memories import fetch, kind_of

import mpicoll

pytestmark = pytest.mark.mpi

LENGTHS = [3, 5, 40_000, 7, 2, 600_000, 1, 9]


def filled(value, length, on_gpu):
    return late(value, length) if on_gpu else np.full(length, value, "f4")


@pytest.mark.parametrize(
    "on_gpu",
    [
        lambda rank, index: index % 2,
        lambda rank, index: rank % 2,
        lambda rank, index: (rank + index) % 3,
    ],
    ids=["by entry", "by rank", "by both"],
)
def test_many_entries_may_live_anywhere(world, on_gpu):
    rank, size = world.rank, world.size
    xs = [filled(rank + i, length, on_gpu(rank, i)) for i, length in enumerate(LENGTHS)]
    crossed = [filled(0, length, i % 4 < 2) for i, length in enumerate(LENGTHS)]
    totals, _, from_root, unasked = mpicoll.wait_all(
        [
            world.iallreduce_many(xs),
            world.iallreduce_many(xs, out=crossed),
            world.ibroadcast_many(xs),
            world.ibroadcast_many(None if rank else xs),
        ]
    )
    assert list(map(kind_of, totals)) == list(map(kind_of, xs))
    for i in range(len(xs)):
        assert kind_of(unasked[i]) == ("cupy" if on_gpu(0, i) else "numpy")
        for results in (totals, crossed):
            assert (fetch(results[i]) == sum(range(size)) + size * i).all()
        for results in (from_root, unasked):
            assert (fetch(results[i]) == i).all()


@needs_double
@pytest.mark.skipif(not USES_NCCL, reason="about NCCL")
def test_many_gpu_entries_stay_there_beside_host_ones(world):
    xs = [filled(1, 10, i % 2) for i in range(20)]
    world.connect()
    cupy.cuda.get_current_stream().synchronize()
    double.reset()
    world.allreduce_many(xs, out=xs)
    assert double.counters()["device_to_host_bytes"] == 0
    assert all((fetch(x) == world.size).all() for x in xs)
