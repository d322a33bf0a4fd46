"""The rows of docs/failures.md on two nodes of two, with a leader at fault or a follower."""

import pytest
from faults import check, run

pytestmark = pytest.mark.wide

as_leader_and_follower = pytest.mark.parametrize("culprit", [2, 3], ids=["leader", "follower"])

START = """
culprit = int(sys.argv[1])
world = mpicoll.init()
is_culprit, others = world.rank == culprit, [rank for rank in range(4) if rank != culprit]
"""


@as_leader_and_follower
@pytest.mark.each_mpi
def test_every_fault_that_a_job_outlives(culprit):
    check(
        START
        + """
from mpicoll import MismatchError

name = f"rank {culprit}"
for length in (3, LARGE):
    x, out = np.ones(length), np.zeros(length)
    with raises(MismatchError, "dtype", name, ranks=[culprit]):
        world.allreduce(x.astype("f4") if is_culprit else x, out=None if is_culprit else out)
    with raises(MismatchError, "call", name, ranks=[culprit]):
        world.allgather(x) if is_culprit else world.broadcast(x, out=out)
    with raises(ValueError, "op") if is_culprit else raises(PeerError, name, ranks=[culprit]):
        world.allreduce(x, op="median" if is_culprit else "sum", out=out)
    assert not out.any() and (world.allreduce(x) == 4).all()

    def interrupt():
        raise KeyboardInterrupt

    def raise_inside():
        with raises(KeyError), world:
            raise KeyError("no such column")

    for deed, text in (lambda: world.close(), "closed"), (raise_inside, "no such column"):
        if is_culprit:
            wait_for(length, text, ranks=others)
            deed()
        else:
            once_waiting(announce, length, text, world.rank)
            with raises(PeerError, name, text, ranks=[culprit]):
                world.allreduce(x)
        world = mpicoll.init()

    if is_culprit:
        once_waiting(interrupt)
        with raises(KeyboardInterrupt):
            world.allreduce(x)
        announce(length, "interrupted")
    else:
        wait_for(length, "interrupted")
        with raises(CollectiveError, name, "KeyboardInterrupt", ranks=[culprit]):
            assert (world.allreduce(x) == 4).all()  # if all of its part had left
            world.barrier()
    world = mpicoll.init()

    if is_culprit:
        wait_for(length, "gave up", ranks=others)
    else:
        world.timeout = 0.3
        with raises(CollectiveTimeout, name, ranks=[culprit]):
            world.allreduce(x)
        announce(length, "gave up", world.rank)
    with raises(CollectiveError, name):
        world.barrier()
        world.barrier()
    world = mpicoll.init()

if not is_culprit:
    with raises(PeerError, name, "exited", ranks=[culprit]):
        world.barrier()
""",
        culprit,
        ranks=(2, 2),
    )


@as_leader_and_follower
def test_an_uncaught_exception_ends_the_job(culprit):
    job = run(START + "assert not is_culprit, 'bad shard'\nworld.barrier()", culprit, ranks=(2, 2))
    assert job.returncode != 0 and f"[rank {culprit}] AssertionError: bad shard" in job.stderr, job


@as_leader_and_follower
@pytest.mark.parametrize("number", ["SIGKILL", "SIGSTOP"])
def test_the_others_go_on_after_a_death_in_mid_transfer(culprit, number):
    check(
        START
        + """
from mpicoll._engine._native import traffic

x = np.full(4 * LARGE, world.rank)
if is_culprit:
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), getattr(signal, sys.argv[2])))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
world.timeout = 3
with raises(CollectiveError, f"rank {culprit}", ranks=[culprit]):
    while True:
        assert (world.allreduce(x) == 6).all()
world.timeout = 20
group = world.shrink()
assert group.allgather_object(world.rank) == others  # first, since some may be a call ahead
assert list(group.world_ranks) == others and (group.allreduce(x) == sum(others)).all()
sends = traffic()[0]
group.barrier()
assert traffic()[0] - sends == (group.local_rank == 0)
""",
        culprit,
        number,
        ranks=(2, 2),
        lost=1,
    )
