"""Survivors of a shrink that had got to different calls."""

import pytest
from faults import check, run

# Rank 0 is told that its call came too late, as `vet` does when a goodbye overtakes it.
ONE_CALL_APART = """
from mpicoll import MismatchError
from mpicoll._faults.cause import Cause
from mpicoll._faults.watch import Watch

world = mpicoll.init()


def fail_on_rank_0(group, call):
    '''The call succeeds on the other ranks. Returns whether it did here.'''
    if world.rank:
        call()
        world.barrier()
        return True
    departure = Watch.departure
    for child in getattr(group, "_children", [group]):
        child._engine.become_wary()

    def too_late(watch, operation):
        if operation in operation.engine.pending():
            return departure(watch, operation)
        wait_for("succeeded", turn, ranks=range(1, world.size))
        return Cause.fault_of(1, "came too late")

    Watch.departure = too_late
    with raises(PeerError):
        call()
    Watch.departure = departure
    world.barrier()
    return False


def apart(group, call, next_call):
    global turn
    turn += 1
    if fail_on_rank_0(group, lambda: (call(group), announce("succeeded", turn, world.rank))):
        with raises(CollectiveError):
            next_call(group)
    return group.shrink()


turn = 0
"""


@pytest.mark.parametrize("ranks", [3, pytest.param((2, 1), marks=pytest.mark.wide)], ids=str)
def test_repeats_of_different_calls_raise_until_the_ranks_agree(ranks):
    check(
        ONE_CALL_APART
        + """
x, step = np.ones(3), int(world.rank > 0)
makers = [
    world.dup,
    lambda: mpicoll.RoundRobin([world.dup(), world.dup()]),
]
calls = [
    lambda group: group.allreduce(x),
    lambda group: group.iallreduce(step).wait(),
    lambda group: group.allreduce_many({"x": x}),
    lambda group: group.allgatherv(x),
]
for make, call in zip(makers * 3, calls + calls[:2][::-1] + calls[:2]):
    group = apart(make(), call, call)
    group.barrier()
    assert group.allreduce(np.ones(7))[0] == 3
    for _ in range(2):
        with raises(MismatchError, "had got to different calls", "Managed"):
            call(group)
        assert group.label == ""
    with raises(MismatchError, "shrink", "had got to different calls"):
        group.shrink()
    assert group.allgather_object(step) == [0, 1, 1]
    call(group)

# The lead outlasts a second shrink.
group = apart(world.dup(), calls[0], calls[0]).shrink()
with raises(MismatchError, "had got to different calls"):
    calls[0](group)

# So does it in a group that is made from the successor, until the ranks agree in either.
group = apart(world.dup(), calls[0], calls[0])
made = group.dup()
for each in made, group:
    with raises(MismatchError, "had got to different calls"):
        calls[0](each)
group.broadcast_object(step)
assert calls[0](made)[0] == 3

# A rank that failed in the barrier at the end of its step goes on with the next step's sum.
group = apart(world.dup(), calls[0], lambda group: group.barrier())
with raises(MismatchError, "had got to different calls"):
    calls[0](group)
""",
        ranks=ranks,
    )


@pytest.mark.wide
@pytest.mark.parametrize(("seed", "ranks"), [(1, 5), (2, (3, 2))], ids=str)
def test_no_sum_mixes_steps_whenever_ranks_break_the_group_or_die(seed, ranks):
    job = run(
        """
        import random

        group = mpicoll.init(timeout=60, transport="mpi" if sys.argv[1] == "1" else "auto")
        draw, me, step = random.Random(int(sys.argv[1])), group.rank, 0
        for turn in range(24):
            victim, delay = draw.randrange(group.size), draw.uniform(0.002, 0.02)
            if group.rank == victim:
                dies = turn % 12 == 5
                signal.signal(signal.SIGALRM, die if dies else lambda *_: group.abort())
                signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                try:
                    total = group.allreduce(np.full(1 + 999 * (int(sys.argv[1]) - 1), step))
                    assert (total == step * group.size).all(), (step, total[0] / group.size)
                    step += 1
                except mpicoll.MismatchError:
                    try:
                        step = max(group.allgather_object(step))
                    except CollectiveError:
                        break
                except CollectiveError:
                    break
            group = group.shrink()
        print(f"<finished> {group.size}")
        """,
        seed,
        ranks=ranks,
        resilient=True,
    )
    assert job.returncode == 0 and job.stdout.count("<finished> 3") == 3, job
