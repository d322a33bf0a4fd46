import os

import drawing
import numpy as np
import pytest
import scenarios
from memories import fetch, place
from reference import CALLS, RAGGED
from scenarios import INPUTS, OUTS, Habits, Scenario

pytestmark = pytest.mark.mpi

SEED = int(os.environ.get("TEST_SEED", "2026"))
EXAMPLES = int(os.environ.get("TEST_EXAMPLES", "400"))
INT32 = np.dtype("i4")


def test_drawn_scenarios(world):
    drawn = drawing.draw_on_all_ranks(world, EXAMPLES, SEED + world.size)
    assert {scenario.call for scenario in drawn} == set(CALLS)
    # Three at a time, so that blocking calls also queue behind nonblocking ones.
    for first in range(0, len(drawn), 3):
        for check in [scenarios.start(world, scenario) for scenario in drawn[first : first + 3]]:
            check()


@pytest.mark.parametrize("call", CALLS)
def test_every_layout_beside_a_plain_rank(world, call):
    habits = [*(Habits(x=layout) for layout in INPUTS), *(Habits(out=layout) for layout in OUTS)]
    for seed, odd in enumerate(habits):
        for shape in ((3, 2), (700, 7)):
            mix = (odd, Habits(out="plain"))[:: -1 if seed % 2 else 1]
            scenarios.run(world, Scenario(call, INT32, shape, "sum", seed % world.size, seed, mix))


@pytest.mark.parametrize("call", [call for call in CALLS if call not in RAGGED])
def test_either_side_of_each_small_threshold(world, call):
    habits = (Habits(out="plain"), Habits(out="in place"), Habits(x="absent"))
    for seed, limit in enumerate(drawing.small_thresholds(world.size)):
        for length in (limit - 1, limit, limit + 1):
            scenario = Scenario(
                call, np.dtype("u1"), (length,), "sum", seed % world.size, seed, habits
            )
            scenarios.run(world, scenario)


@pytest.mark.parametrize("call", CALLS)
def test_either_side_of_each_large_threshold(world, call):
    """Cheaper than a Scenario at these sizes: rank r's element i is i + r, or i + r + 7 * piece."""
    rank, size, root = world.rank, world.size, world.size - 1
    stacked = call in ("scatter", "scatterv", "reduce_scatter", "alltoall", "alltoallv")
    options = {"root": root} if call in scenarios.ROOTED else {}
    ranks = np.arange(size, dtype=INT32)[:, None]
    mine = 7 * rank if stacked else 0
    folded = {"scan": rank + 1, "exscan": rank}.get(call, size)
    for limit in drawing.large_thresholds(size):
        for length in (limit // 4 - 1, limit // 4 + 1):
            ramp = np.arange(length, dtype=INT32)
            x = place(ramp + (rank + 7 * ranks if stacked else rank))
            same_shape = call in ("allreduce", "scan", "alltoall")
            in_place = {"out": x} if same_shape and rank % 2 else {}
            if call == "alltoallv":
                x = [x[peer] for peer in range(size)]
            result = getattr(world, call)(x, **options, **in_place)
            if folded == 0 or (call in ("reduce", "gather", "gatherv") and rank != root):
                assert result is None
                continue
            result = np.stack(list(map(fetch, result))) if call == "alltoallv" else fetch(result)
            if call in scenarios.REDUCTIONS:
                wanted = (ramp + mine) * folded + sum(range(folded))
            elif call in ("broadcast", "scatter", "scatterv"):
                wanted = ramp + (mine + root)
            else:
                wanted = ramp + (mine + ranks)
            assert np.array_equal(result.reshape(wanted.shape), wanted), (call, length)


@pytest.mark.parametrize("length", [3, 3000])
def test_gather_and_scatter_rotate_the_root_1000_times(world, length):
    ranks, ramp = np.arange(world.size)[:, None], np.arange(length)
    for turn in range(1000):
        root, table = turn % world.size, ramp + 10_000 * ranks + turn
        gathered = world.gather(place(table[world.rank]), root=root)
        assert np.array_equal(fetch(gathered), table) if world.rank == root else gathered is None
        assert np.array_equal(fetch(world.scatter(gathered, root=root)), table[world.rank])
