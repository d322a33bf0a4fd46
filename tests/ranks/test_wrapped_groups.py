"""The conformance check over the plain group and every wrapper, and what each wrapper adds."""

import memories
import numpy as np
import pytest

import mpicoll
from mpicoll import ErrorSwallowing, RoundRobin
from mpicoll.testing import FaultInjector, InjectedFault, check_group

NESTINGS = {
    "plain": lambda g: g.dup(),
    "round robin": lambda g: RoundRobin([g.dup(), g.dup(), g.dup()]),
    "error swallowing": lambda g: ErrorSwallowing(g.dup()),
    "swallowing a round robin": lambda g: ErrorSwallowing(RoundRobin([g.dup(), g.dup()])),
    "managed": lambda g: mpicoll.Managed(RoundRobin([g.dup(), g.dup()])),
    "round robin of wrappers": lambda g: RoundRobin(
        [ErrorSwallowing(FaultInjector(g.dup())), RoundRobin([g.dup(), g.dup()])]
    ),
}


@pytest.fixture
def peers(world):
    if world.size == 1:
        pytest.skip("needs a peer")
    return world


@pytest.fixture
def spied(world):
    """A round robin, and its children, which count their calls."""
    children = [FaultInjector(world.dup()) for _ in range(3)]
    with RoundRobin(children) as group:
        yield group, children


def mismatched(group):
    return np.ones(1 + (group.rank == 1))


@pytest.mark.skipif(memories.USES_GPU, reason="test_wrapper_jobs.py checks GPU arrays")
@pytest.mark.parametrize("nesting", NESTINGS)
def test_conformance(world, nesting):
    with NESTINGS[nesting](world) as group:
        if nesting == "managed":
            group.begin_step()
        sizes = [0, 1, 6, 9001] if nesting == "plain" else [6]
        report = check_group(group, dtypes=["f4"], sizes=sizes)
        assert nesting != "managed" or group.should_commit()
    assert all(outcome.cases for outcome in report.outcomes.values())


@pytest.mark.parametrize("nesting", ["swallowing a round robin", "round robin of wrappers"])
def test_new_groups_are_wrapped_alike(world, nesting):
    with NESTINGS[nesting](world) as group:
        with group.split(world.rank % 2, name="half") as half:
            assert type(half) is type(group) and mpicoll.get_group("half") is half
            members = list(range(world.rank % 2, world.size, 2))
            assert [half.allgather(world.rank).tolist() for _ in range(3)] == [members] * 3
        assert not mpicoll.has_group("half")
        assert group.split(None) is None
        last = group.subgroup([world.size - 1])
        assert (last is None) == (world.rank != world.size - 1)
        if last is not None:
            assert last.world_ranks == (world.size - 1,)
            last.close()


def test_collectives_take_turns_and_messages_do_not(spied):
    group, children = spied
    group.barrier()
    group.iallreduce(1).wait()
    assert group.sendrecv(7, group.rank, group.rank) == 7
    group.allgather_object(None)
    group.allreduce(1)
    assert [child.calls for child in children] == [3, 1, 1]


def test_settings_and_connect_reach_every_child(spied):
    group, children = spied
    group.timeout, group.label, group._milestone = 77, "step 3", 5
    assert {(c.timeout, c.label, c._milestone) for c in children} == {(77, "step 3", 5)}
    group.connect()
    assert all(child.gpu_transport for child in children)


def test_a_refused_call_keeps_the_turns_together(peers, spied):
    group, _ = spied
    with pytest.raises(mpicoll.MismatchError):
        group.allreduce(mismatched(group))
    with pytest.raises(mpicoll.PeerError if group.rank else ValueError):
        group.ibroadcast(1, root=0 if group.rank else -1).wait()
    assert [group.allreduce(n) for n in range(3)] == [n * group.size for n in range(3)]


def test_a_label_exposes_a_skipped_call(peers, spied):
    group, _ = spied
    group.barrier()
    group.label = "step 2" if group.rank == 1 else "step 1"
    with pytest.raises(mpicoll.MismatchError, match="differ in label"):
        group.allreduce(1)


def test_calls_overlap_but_complete_in_order(peers):
    """Rank 1 goes behind the wrapper's back, to hold up the first call alone."""
    first, second = peers.dup(), peers.dup()
    with RoundRobin([first, second]) as group:
        if peers.rank == 1:
            assert second.allreduce(2) == 2 * peers.size
            peers.barrier()
            first.allreduce(1)
            return
        ended, out = [], np.zeros((), int)
        works = [group.iallreduce(1), group.iallreduce(2, out=out)]
        for work in works:
            work.add_done_callback(ended.append)
        works[1]._inner.wait()
        assert out == 2 * peers.size
        assert not works[1].done() and "pending" in repr(works[1]) and not ended
        with pytest.raises(TimeoutError, match="allreduce is still pending"):
            works[1].wait(0.001)
        peers.barrier()
        assert works[1].wait_stream() is out and works[0].done()
        while len(ended) < 2:  # the background thread may be running the callbacks
            works[1].done()
        assert set(ended) == set(works)


def test_round_robin_refuses_unlike_groups(peers):
    backwards = peers.split(0, key=-peers.rank)
    with backwards, pytest.raises(ValueError, match="same members in the same order"):
        RoundRobin([peers, backwards])


@pytest.mark.parametrize("nonblocking", [False, True])
def test_one_broken_child_breaks_all_and_shrink_mends_all(peers, nonblocking):
    children = [peers.dup() for _ in range(3)]
    group = RoundRobin(children)
    peers.barrier()
    if peers.rank == 1:
        children[0].abort()
    else:
        with pytest.raises(mpicoll.CollectiveError, match="rank 1 aborted"):
            mpicoll.wait_all(
                [group.ibarrier(), group.ibarrier()]
            ) if nonblocking else group.barrier()
    for _ in range(3):
        with pytest.raises(mpicoll.GroupClosedError, match="rank 1 aborted") as caught:
            group.barrier()
        assert caught.value.ranks == (1,)
    group._milestone = peers.rank
    with group.shrink() as mended:
        assert isinstance(mended, RoundRobin) and mended._milestone == peers.size - 1
        assert [mended.allreduce(1) for _ in range(3)] == [peers.size] * 3


def test_shrink_frees_peers_that_wait_in_any_child(peers):
    group = RoundRobin([peers.dup(), peers.dup()])
    group.barrier()
    if peers.rank:
        with pytest.raises(mpicoll.CollectiveError, match="rank 0 called shrink"):
            group.barrier()
    with group.shrink() as successor:
        assert successor.size == peers.size


def test_a_rank_that_makes_a_group_while_the_others_reduce_is_told(peers, spied):
    group, _ = spied
    group.barrier()
    with pytest.raises(mpicoll.MismatchError, match="differ in call"):
        group.dup() if group.rank == 1 else group.allreduce(1)
    assert group.allreduce(1) == group.size


def from_a_callback(work):
    results = []
    work.add_done_callback(lambda ended: results.append(ended.wait()))
    while not results:
        work.done()
    return results[0]


@pytest.mark.parametrize(
    "finish",
    [
        lambda work: work.wait(),
        lambda work: work.exception() or work.wait(),
        lambda work: mpicoll.wait_all([work])[0],
        lambda work: work.wait_stream(),
        from_a_callback,
    ],
)
def test_a_nonblocking_failure_is_swallowed(peers, finish):
    group, x = ErrorSwallowing(peers), mismatched(peers)
    assert finish(group.iallreduce(x, out=x)) is x
    assert isinstance(group.error, mpicoll.MismatchError) and (x == 1).all()


def test_after_a_failure_no_call_communicates_until_configure(peers):
    spy = FaultInjector(peers)
    group, out = ErrorSwallowing(spy), np.zeros(3)
    assert group.error is None
    assert group.allgather(mismatched(peers)) is None
    first = group.error
    assert first.ranks == (1,)
    assert group.allreduce(np.ones(3), out=out) is out and not out.any()
    assert group.ireduce(np.ones(3), out=out).wait() is out
    assert group.recv(0) is group.allgather_object(1) is group.barrier() is None
    assert group.allgatherv(out, return_counts=True) == (None, None)
    group.report_error(OSError())
    assert spy.calls == 1 and group.error is first
    group.configure(peers)
    assert group.error is None and group.allreduce(1) == peers.size


def test_ranks_skip_the_same_calls_whenever_the_failure_reaches_them(peers, caplog):
    spy = FaultInjector(peers)
    group = ErrorSwallowing(spy)
    group.iallreduce(mismatched(peers))  # dropped
    peers.barrier()  # by which it has failed
    assert group.iallreduce(1).wait() == peers.size and spy.calls == 2
    assert isinstance(group.error, mpicoll.MismatchError)
    assert group.allreduce(1) is None and not caplog.records


def test_pending_work_is_covered_once_it_is_finished(peers):
    class Hooked(ErrorSwallowing):
        def _on_first_error(self, error):
            told.append(error)

    told, group = [], Hooked(peers)
    group.iallreduce(mismatched(peers))
    group.iallreduce(1, op="max" if peers.rank else "min")
    group._finish_pending()
    assert told == [group.error] and "differ in shape" in str(group.error)


def test_work_from_before_configure_sets_no_error(peers):
    group = ErrorSwallowing(peers)
    stale = group.iallreduce(mismatched(peers))
    group.configure(peers)
    assert stale.wait() is None and group.error is None


@pytest.mark.parametrize("nonblocking", [False, True])
def test_a_ranks_own_bad_argument_is_raised(world, nonblocking):
    group, op = ErrorSwallowing(world), "sum" if world.rank else "total"

    def call():
        return group.iallreduce(1, op=op).wait() if nonblocking else group.allreduce(1, op=op)

    if world.rank:
        assert call() is None and isinstance(group.error, mpicoll.PeerError)
    else:
        with pytest.raises(ValueError, match="op must be one of"):
            call()
        assert group.error is None


def test_an_injected_error_is_swallowed_too(world):
    group = ErrorSwallowing(FaultInjector(world).inject("raise", call=2))
    assert [group.iallreduce(1).wait() for _ in range(3)] == [world.size, None, None]
    assert isinstance(group.error, InjectedFault)
