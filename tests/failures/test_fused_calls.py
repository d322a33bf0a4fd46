"""Fused calls that meet a rank which is gone, late, interrupted or without the native module."""

import pytest
from faults import ONE_NODE_AND_TWO, check


@pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)
def test_a_repeated_fused_call_names_the_rank_at_fault(ranks):
    check(
        """
        world = mpicoll.init()
        left, late, interrupted = groups = [world.dup() for _ in range(3)]
        xs = [np.ones(3), np.ones(2), np.ones(LARGE)]
        for group in groups:
            group.allreduce_many(xs, op="max", out=xs)

        if world.rank == 2:
            left.close()
            wait_for("timed out", ranks=[0, 1])
        else:
            with raises(PeerError, "allreduce_many", ranks=[2]):
                left.allreduce_many(xs, op="max", out=xs)
            late.timeout = 1
            with raises(CollectiveTimeout, "allreduce_many"):
                late.allreduce_many(xs, op="max", out=xs)
            announce("timed out", world.rank)

        if world.rank == 0:
            once_waiting(sys.exit)
            with raises(SystemExit):
                interrupted.allreduce_many(xs, op="max", out=xs)
            announce("interrupted")
        else:
            wait_for("interrupted")
            with raises(CollectiveError, "rank 0", ranks=[0]):
                interrupted.allreduce_many(xs, op="max", out=xs)
        """,
        ranks=ranks,
    )


def test_a_rank_whose_entries_python_adapts_packs_as_the_others_do():
    check(
        """
        from collections import OrderedDict

        world = mpicoll.init()
        for turn in range(3):
            xs = {str(i): np.full(i * i, turn + i, "if"[i % 2]) for i in range(0, 300, 7)}
            xs = OrderedDict(reversed(xs.items())) if world.rank else xs
            wanted = {key: 2 * x for key, x in xs.items()}
            world.allreduce_many(xs, out=xs)
            for result in (xs, world.broadcast_many(xs, root=1), world.broadcast_many(xs)):
                assert all(np.array_equal(result[key], x) for key, x in wanted.items())
        """,
        ranks=2,
        env={"MPICOLL_TRANSPORT": None},
    )
