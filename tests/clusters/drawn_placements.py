"""Runs on every rank of nodes of 4, 4 and 1: random calls, each on a random placement."""

import os
import random

import drawing
import numpy as np
import pytest
import reference
import scenarios
from scenarios import Habits, Scenario

pytestmark = pytest.mark.mpi

SEED = int(os.environ.get("TEST_SEED", "2026"))
EXAMPLES = int(os.environ.get("TEST_EXAMPLES", "40"))
NAMED = {
    "4+4": range(8),
    "3+1": (0, 1, 2, 4),
    "1+2+3": (8, 0, 1, 4, 5, 6),
    "cyclic": (0, 4, 1, 5, 2, 6, 3, 7),
    "enough to relay": (0, 4, 8, 1, 5, 2, 6, 3, 7),
}
_chance = random.Random(SEED)
PLACEMENTS = NAMED | {f"drawn {n}": _chance.sample(range(9), _chance.randint(3, 7)) for n in (1, 2)}


@pytest.fixture(params=PLACEMENTS)
def group(world, request):
    made = world.subgroup(PLACEMENTS[request.param])
    yield made
    if made is not None:
        made.close()


def test_drawn_scenarios(group):
    if group is not None:
        drawn = drawing.draw_on_all_ranks(group, EXAMPLES, SEED + sum(group.world_ranks))
        for first in range(0, len(drawn), 3):
            for check in [scenarios.start(group, each) for each in drawn[first : first + 3]]:
                check()


def test_every_call_that_does_not_ride(group):
    habits = (Habits(out="plain"), Habits(out="in place", blocking=False), Habits(x="absent"))
    for seed, call in enumerate(reference.CALLS if group else ()):
        for dtype, length in (np.dtype("f2"), 60), (np.dtype("i4"), 9001):
            root = seed % group.size
            scenarios.run(group, Scenario(call, dtype, (length,), "sum", root, seed, habits))


def test_rounded_sums_have_the_same_bits_on_every_rank_and_in_every_run(group):
    for length in (3, 700_000) if group else ():
        x = np.random.default_rng(group.rank).standard_normal(length, "f4")
        first, again = (hash(tuple(group.allreduce(x).view("u4")[::97])) for _ in range(2))
        assert set(group.allgather([first, again]).flat) == {first}


def test_scans_keep_rank_order(group):
    """The minimum of two zeros is one or the other, by their order."""
    for length in (1, 40_000) if group else ():
        zeros = [np.full(length, -0.0 if rank % 3 else 0.0) for rank in range(group.size)]
        with group.split(group.rank // 2) as pair:
            of_pair = pair.scan(np.array(-0.0 if pair.rank else 0.0), op="min")
        later_wins = bool(np.signbit(group.broadcast(of_pair, root=1)))
        wanted = zeros[group.rank if later_wins else 0]
        assert group.scan(zeros[group.rank], op="min").tobytes() == wanted.tobytes()


def test_a_table_reaches_every_node(group):
    for root in (0, group.size - 1) if group else ():
        table = group.broadcast_shared(np.arange(1000) if group.rank == root else None, root=root)
        assert np.array_equal(table, np.arange(1000))
