import os

import pytest
from faults import check, run
from jobs import TESTS

NODES = [4, (2, 2)]

LOSE_AND_SHRINK = """
world = mpicoll.init()
victims = eval(sys.argv[1])
world.sendrecv(np.ones(LARGE), (world.rank + 1) % world.size, (world.rank - 1) % world.size)
announce("ready", world.rank)
if world.rank in victims:
    wait_for("ready", ranks=range(world.size))
    die()
with raises(CollectiveError, "died"):
    world.allreduce(np.ones(LARGE))
group = world.shrink()
"""

SURVIVORS_WORK = """
left = [rank for rank in range(world.size) if rank not in victims]
assert (list(group.world_ranks), group.rank) == (left, left.index(world.rank))
assert group.allgather(world.rank).tolist() == left
assert (group.allreduce(np.full(LARGE, world.rank)) == sum(left)).all()
assert mpicoll.get_group("world") is group is mpicoll.init()
"""


@pytest.mark.parametrize(
    ("ranks", "victims"),
    [(2, [0]), (4, [0]), (4, [0, 1]), (4, [0, 2, 3]), ((2, 2), [0]), ((2, 2), [0, 3])],
    ids=str,
)
def test_the_survivors_go_on_in_their_old_order(ranks, victims):
    check(LOSE_AND_SHRINK + SURVIVORS_WORK, victims, ranks=ranks, lost=len(victims))


def test_a_segment_is_built_once_the_survivors_share_a_node():
    check(
        """
        world = mpicoll.init()
        announce("ready", world.rank)
        wait_for("ready", ranks=range(4))
        if world.rank == 3:
            die()
        world.timeout = 2
        with raises(CollectiveError):
            world.barrier()
        world.timeout = 5
        group = world.shrink()
        assert (world.transport, group.transport, group.local_size) == ("mpi", "shm", 3)
        assert group.allreduce(1) == 3
        """,
        ranks=(3, 1),
        lost=1,
    )


@pytest.mark.parametrize(("ranks", "transport"), [(4, "shm"), (6, "mpi")])
@pytest.mark.wide
def test_a_shrunken_group_does_everything(ranks, transport):
    source = """
from mpicoll.testing import check_group
check_group(group)
assert group.mpi_comm.allgather(world.rank) == list(group.world_ranks)
with group.split(group.rank % 2, key=-group.rank) as half:
    assert tuple(half.allgather(world.rank)) == group.world_ranks[group.rank % 2 :: 2][::-1]
for root in range(group.size):
    assert (group.broadcast(np.full(LARGE, group.rank), root=root) == root).all()
"""
    env = {"MPICOLL_TRANSPORT": transport}
    check(LOSE_AND_SHRINK + source, [1], ranks=ranks, lost=1, env=env, timeout=300)


@pytest.mark.parametrize("ranks", NODES, ids=str)
@pytest.mark.parametrize(
    "moment",
    [
        "shrink.Post.send = after(1, shrink.Post.send)",  # its first view has left
        "shrink.Lane = die",  # it has decided
        "bootstrap._choose_link = die",
        "shrink._Round.decide = after(2, shrink._Round.decide, at_start=True)",
    ],
    ids=["voting", "decided", "building", "built"],
)
@pytest.mark.wide
def test_a_death_during_the_shrink(ranks, moment):
    source = f"""
from mpicoll._groups import bootstrap
from mpicoll._groups import shrink

def after(count, action, at_start=False):
    calls = []
    def counted(*arguments):
        calls.append(1)
        if len(calls) == count and at_start:
            die()
        result = action(*arguments)
        return die() if len(calls) == count else result
    return counted

if world.rank == 0:
    {moment}
group = world.shrink()
victims.append(0)
"""
    script = LOSE_AND_SHRINK.replace("group = world.shrink()", source) + SURVIVORS_WORK
    check(script, [3], ranks=ranks, lost=2)


@pytest.mark.parametrize("ranks", NODES, ids=str)
@pytest.mark.each_mpi
def test_one_loss_after_another_down_to_one_rank(ranks):
    check(
        """
        group = mpicoll.init()
        while group.size > 1:
            announce("ready", group.size, group.rank)
            if group.rank == 0:
                wait_for("ready", group.size, ranks=range(group.size))
                # Only a neighbour sees a death, so the last rank of a node says goodbye.
                sys.exit() if group.local_size == 1 else die()
            with raises(CollectiveError):
                group.barrier()
            size, group = group.size, group.shrink()
            assert group.allreduce(1) == size - 1
        assert group.world_ranks == (3,)
        """,
        ranks=ranks,
        lost=3,
    )


STOP = """
world = mpicoll.init()
pids, sleepers = world.allgather(os.getpid()), eval(sys.argv[1])
announce("ready", world.rank)
wait_for("ready", ranks=range(world.size))
if world.rank in sleepers:
    os.kill(os.getpid(), signal.SIGSTOP)
    with raises(CollectiveError):
        world.barrier()
        world.barrier()
else:
    world.timeout = 3
    with raises(CollectiveTimeout):
        world.barrier()
"""


@pytest.mark.parametrize("resilient", [False, True], ids=["plain", "resilient"])
@pytest.mark.parametrize(("ranks", "sleepers"), [(4, [0]), ((2, 2), [2, 3])], ids=str)
@pytest.mark.each_mpi
@pytest.mark.wide
def test_a_stopped_rank_wakes_to_find_itself_out(ranks, sleepers, resilient):
    source = """
if world.rank in sleepers:
    with raises(GroupClosedError, f"rank {world.rank} is out", ranks=[world.rank]):
        world.shrink()
    announce("told", world.rank)
else:
    group = world.shrink()
    group.timeout = 600
    assert group.allreduce(1) == 4 - len(sleepers)
    for rank in sleepers:
        os.kill(pids[rank], signal.SIGCONT)
    wait_for("told", ranks=sleepers)
    assert not set(group.allgather(world.rank)) & set(sleepers)
"""
    job = run(STOP + source + "print('<finished>')", sleepers, ranks=ranks, resilient=resilient)
    assert (job.returncode, job.stdout.count("<finished>")) == (0, 4), job


@pytest.mark.wide
def test_the_half_without_the_lowest_rank_does_not_go_on():
    source = """
if world.rank in sleepers:
    assert world.shrink().world_ranks == (0, 1)
else:
    with raises(CollectiveTimeout, "no word from ranks 0-1", ranks=sleepers):
        world.shrink()
    announce("gave up", world.rank)
    wait_for("gave up", ranks=[2, 3])
    os.kill(pids[world.rank - 2], signal.SIGCONT)
"""
    check(STOP + source, [0, 1], ranks=4, lost=0)


@pytest.mark.parametrize("resilient", [False, True], ids=["plain", "resilient"])
@pytest.mark.wide
def test_a_rank_that_never_wakes_does_not_hold_the_job(resilient):
    source = STOP + "print('left:', world.shrink().allreduce(1))"
    # A resilient job has no reason to wait for that limit.
    env = {"MPICOLL_EXIT_TIMEOUT": "600" if resilient else "1"}
    job = run(source, [1], ranks=3, resilient=resilient, env=env)
    assert (job.returncode == 0, job.stdout.count("left:")) == (resilient, 2), job
    assert resilient or "no word from rank 1" in job.stderr, job


@pytest.mark.parametrize(
    "leaving",
    [
        "sys.exit()",
        "raise KeyError('planted')",
        "world.abort(); world.close(); wait_for('done'); die()",
    ],
    ids=["exit", "exception", "close"],
)
def test_a_rank_that_leaves_is_not_waited_for(leaving):
    check(
        f"""
        world = mpicoll.init()
        if world.rank == 0:
            wait_for("ready")
            {leaving}
        announce("ready")
        with raises(PeerError):
            world.barrier()
        assert world.shrink().world_ranks == (1,)
        announce("done")
        """,
        ranks=(1, 1),
        lost=1,
    )


def test_with_nobody_lost_it_mends_the_group_again_and_again():
    check(
        """
        group = mpicoll.init()
        for turn in range(20):
            if turn % 2:
                group.abort()
            old, group = group, group.shrink()
            old.close()
            assert group.sendrecv(turn, (group.rank + 1) % 3, (group.rank - 1) % 3) == turn
            group.send(-1, (group.rank + 1) % 3)  # which nobody reads
            group.barrier()
        with raises(GroupClosedError, "has a successor"):
            old.shrink()
        group.close()
        with raises(GroupClosedError, "closed"):
            group.shrink()
        """,
        ranks=3,
    )


@pytest.mark.wide
def test_nccl_is_connected_again_on_the_double():
    source = """
import cupy
world = mpicoll.init()
cupy.cuda.Device(world.device).use()
assert world.allreduce(cupy.asarray(np.ones(4))).get()[0] == 3
announce("ready", world.rank)
if world.rank == 1:
    wait_for("ready", ranks=range(3))
    die()
with raises(CollectiveError):
    world.allreduce(cupy.asarray(np.ones(4)))
group = world.shrink()
assert group.allreduce(cupy.asarray(np.ones(4))).get()[0] == 2
assert (group.gpu_transport, group.device) == ("nccl", world.device)
"""
    path = os.pathsep.join([str(TESTS / "gpu/double"), os.getenv("PYTHONPATH", "")])
    check(source, ranks=3, lost=1, env={"PYTHONPATH": path})
