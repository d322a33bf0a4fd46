"""Groups that span nodes: their results, and what they send between the nodes."""

import json
import math
import statistics

import pytest
from faults import check
from jobs import TESTS, run_suite

pytestmark = pytest.mark.wide


@pytest.mark.each_mpi
def test_drawn_calls_on_drawn_placements():
    placements = TESTS / "clusters/drawn_placements.py"
    run_suite(placements, ranks=(4, 4, 1), env={"MPICOLL_TRANSPORT": None})


def test_only_the_least_crosses():
    check(
        """
        from mpicoll._engine._native import traffic

        def crossing(call):
            '''Messages and bytes, of all ranks.'''
            before = np.array(traffic())
            call()
            return world.allreduce(np.array(traffic()) - before)[::2]

        world = mpicoll.init()
        x, out = np.ones(3 * LARGE), np.empty(3 * LARGE)
        piece, stack = x[: LARGE // 2], out.reshape(6, -1)
        # All are kept, since one that is dropped says goodbye.
        groups = [world.split(0, key=key) for key in (world.rank, world.local_rank)]
        for group in groups:
            assert crossing(lambda: group.allreduce(1.0))[0] == 2
            assert crossing(lambda: group.allgather_object(group.rank))[0] == 2
            for copies, call in [
                (2, lambda: group.allreduce(x, out=out)),
                (2, lambda: group.iallreduce(x, out=out).wait()),
                (1, lambda: group.broadcast(x, root=4, out=out)),
                (1, lambda: group.broadcast_shared(x, root=4)),
                (1, lambda: group.allgather(piece, out=stack)),
                (1, lambda: group.allgatherv(piece)),
                (1, lambda: group.reduce_scatter(x.reshape(6, -1))),
                (0.5, lambda: group.gather(piece, root=1)),
                (3, lambda: group.alltoall(x.reshape(6, -1))),
            ]:
                assert 1 <= crossing(call)[1] / x.nbytes / copies < 1.01, (group, copies)
        assert crossing(lambda: world.scan(x))[1] / x.nbytes < 1.01

        # Round each node's own ring.
        after, before = (world.rank // 3 * 3 + (world.rank + step) % 3 for step in (1, -1))
        for message in (piece[:1], x):
            assert crossing(lambda: world.sendrecv(message, after, before))[0] == 0
        """,
        ranks=(3, 3),
    )


LIFE = """
import json
from mpicoll._engine._native import traffic

def report():
    counts["exit"] = sum(traffic()[:2]) - sum(counts.values())
    os.write(1, f"<counts {json.dumps(counts)}>".encode())

def note(stage):
    counts[stage] = sum(traffic()[:2]) - sum(counts.values())

from mpi4py import MPI
counts = {}
world = mpicoll.init()
note("init")
pieces = np.arange(world.size * 3).reshape(-1, 3)
assert (world.alltoall(pieces) == pieces[world.rank]).all()
assert (world.reduce_scatter(np.tile(pieces, 10))[:3] == pieces[world.rank] * world.size).all()
gathered = world.gather(np.full(30, world.rank))
assert (world.scatter(gathered) == world.rank).all()
note("small pieces")
assert world.allreduce(np.ones(LARGE))[-1] == world.size
assert world.allgather(np.ones(1000)).all() and world.broadcast(np.ones(LARGE)).all()
note("large calls")
groups = [world.split(0, key=-world.rank), world.subgroup(range(world.size))]
note("split")
world.barrier()  # so that no goodbye is counted too early
for group in groups:
    group.close()
MPI.Finalize()
report()
"""


# Sends and receives, for each doubling of the ranks. At 32, a message for each peer and
# group would break any of these.
MOST_BY_STAGE = {"init": 13, "small pieces": 12, "large calls": 18, "split": 34, "exit": 30}


@pytest.mark.parametrize("size", [8, 16, 32])
def test_no_stage_of_a_job_costs_a_message_for_each_rank(size):
    job = check(LIFE, ranks=(size // 4,) * 4, timeout=400)
    reports = [json.loads(part.split(">")[0]) for part in job.stdout.split("<counts ")[1:]]
    assert len(reports) == size and job.stderr == "", job
    for stage, most in MOST_BY_STAGE.items():
        counts = [report[stage] / math.log2(size) for report in reports]
        # Who passes a goodbye on depends on who leaves first.
        assert (statistics.mean(counts) if stage == "exit" else max(counts)) <= most, reports
        assert max(counts) <= 1.5 * most, reports
