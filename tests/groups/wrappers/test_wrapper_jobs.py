"""Wrappers and the conformance check in jobs where ranks are late, die or never come back."""

import sys
import textwrap

import faults
import pytest
from jobs import TESTS, run_script

sys.path.append(str(TESTS / "gpu"))
from test_gpu_placements import over_the_double

IMPORTS = """
from mpicoll import ErrorSwallowing, RoundRobin
from mpicoll.testing import FaultInjector, check_group
from proxies import Proxy
world = mpicoll.init()
"""


def check(source, *args, **options):
    return faults.check(IMPORTS + textwrap.dedent(source), *args, **options)


@pytest.mark.parametrize("ranks", faults.ONE_NODE_AND_TWO, ids=str)
def test_a_hung_rank_costs_a_round_robin_one_deadline_and_is_blamed_by_every_child(ranks):
    check(
        """
        group = FaultInjector(RoundRobin([world.dup() for _ in range(3)]))
        group.inject("hang", ranks=[2], operation="allreduce")
        group.barrier()
        if world.rank == 2:
            def release():
                wait_for("timed out", ranks=[0, 1])
                while not group._plan.hanging:
                    time.sleep(0.01)
                group.release()
            threading.Thread(target=release).start()
            with raises(CollectiveError, "rank 2 did not", ranks=[2]):
                group.allreduce(1)
        else:
            group.timeout = 3
            first = group.iallreduce(1)
            group.timeout = 600
            for work in first, group.iallreduce(2):
                with raises(CollectiveTimeout, "rank 2 did not", ranks=[2]):
                    work.wait()
            announce("timed out", world.rank)
        for _ in range(3):
            with raises(GroupClosedError, "rank 2 did not", ranks=[2]):
                group.barrier()
        """,
        ranks=ranks,
    )


def test_a_rank_that_leaves_fails_only_the_calls_that_it_never_made():
    check(
        """
        group, x = RoundRobin([world.dup(), world.dup()]), np.ones(8 * LARGE)
        first = group.iallreduce(x)
        if world.rank == 1:
            group.close()
        else:
            with raises(PeerError, "rank 1 closed the group", ranks=[1]):
                group.iallreduce(x).wait()
        assert (first.wait() == 2).all()
        """,
        ranks=2,
    )


def test_a_signal_handler_neither_takes_a_turn_nor_leaves_a_child_whole():
    check(
        """
        group = RoundRobin([world.dup(), world.dup()])

        def handler():
            with raises(RuntimeError, "signal handler"):
                group.barrier()
            announce("refused")

        def interrupt():
            raise KeyboardInterrupt

        once_waiting(handler) if world.rank else wait_for("refused")
        assert [group.allreduce(1) for _ in range(3)] == [2, 2, 2]
        if world.rank:
            works = [group.ibarrier(), group.ibarrier()]
            once_waiting(interrupt)
            with raises(KeyboardInterrupt):
                works[1].wait()
            announce("interrupted")
            assert isinstance(works[0].exception(), GroupClosedError)
        else:
            wait_for("interrupted")
            with raises(PeerError, "KeyboardInterrupt", ranks=[1]):
                while True:
                    group.barrier()
        """,
        ranks=2,
    )


@pytest.mark.parametrize("ranks", [4, (2, 2)], ids=str)
def test_nested_wrappers_shrink_even_if_a_rank_dies_between_two_children(ranks):
    check(
        """
        class DiesInShrink(FaultInjector):
            def _shrink(self):
                if world.rank == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                return super()._shrink()

        children = [world.dup(), DiesInShrink(world.dup())]
        faulty = FaultInjector(RoundRobin(children)).inject("kill", ranks=[0], call=3)
        group = ErrorSwallowing(faulty)
        group.timeout = 15
        while group.error is None:
            group.allreduce(1)
        assert group.error.ranks == (0,), group.error
        group = group.shrink()
        assert group.error is None and group.world_ranks == (1, 3)
        assert [group.allgather(world.rank).tolist() for _ in range(2)] == [[1, 3]] * 2
        check_group(group, dtypes=["i4"], sizes=[6])
        """,
        ranks=ranks,
        lost=2,
    )


@pytest.mark.wide
def test_the_check_ends_alike_on_all_ranks_when_they_fall_out_of_step():
    check(
        """
        def fails(*arguments, **options):
            raise OSError("no route")

        def verdict(group, operation, *phrases, **options):
            operations = [operation, "gather"]
            try:
                check_group(group, operations=operations, dtypes=["i8"], sizes=[6], **options)
            except AssertionError as error:
                assert all(phrase in str(error) for phrase in (operation, *phrases)), error
                assert set(world.allgather_object(str(error))) == {str(error)}
                return error.report
            raise SystemExit("it passed")

        # With no deadline, the others would wait for ever in the call that rank 2 never makes.
        raising = Proxy(world.dup(), "alltoall", fails)
        report = verdict(raising, "alltoall", "rank 2 raised OSError: no route", timeout=None)
        assert report.outcomes["gather"].cases == 0 and "not run" in str(report)

        local = Proxy(world.dup(), "allreduce", lambda call, x, **options: x.copy())
        verdict(local, "allreduce", "rank 2 got a result with", timeout=None)

        class NoBarrier(FaultInjector):
            def barrier(self):
                pass
        verdict(NoBarrier(world), "barrier", "had not entered the barrier")

        class NoScan(FaultInjector):
            scan = fails
        report = verdict(NoScan(world.dup()), "scan", "rank 0 raised", "also failed on ranks 1-2")

        aborting = FaultInjector(world.dup()).inject("abort", ranks=[1], call=2)
        verdict(aborting, "scatter", "rank 1 raised GroupClosedError")
        """,
        ranks=3,
    )


def test_the_check_names_a_rank_that_dies():
    check(
        """
        group = FaultInjector(world).inject("kill", ranks=[1], operation="scan")
        with raises(AssertionError, "scan: rank 1 never reported back"):
            check_group(group, operations=["scan"], dtypes=["i8"], sizes=[6])
        world.shrink()
        """,
        ranks=3,
        lost=1,
    )


@pytest.mark.gpu_double
@pytest.mark.parametrize("arrays", ["cupy", "torch-cuda"])
@pytest.mark.wide
def test_conformance_on_gpu_arrays(arrays):
    job = run_script(
        """
        import sys
        import cupy, mpicoll
        from mpicoll.testing import check_group

        world = mpicoll.init(transport="nccl")
        nested = mpicoll.ErrorSwallowing(mpicoll.RoundRobin([world.dup(), world.dup()]))
        options = {"arrays": sys.argv[1], "dtypes": ["f2", "i4"], "sizes": [0, 6]}
        check_group(nested, **options)
        assert nested.gpu_transport == "nccl"

        # The stream is ordered after the earlier call too, though another child has that.
        with cupy.cuda.Device(world.device):
            x, y = cupy.asarray([1] * 5), cupy.asarray([1] * 5)
            works = [nested.iallreduce(x, out=x), nested.iallreduce(y)]
            assert (works[1].wait_stream() + x).get().tolist() == [4] * 5
            mpicoll.wait_all(works)
        if world.rank == 0:  # whose GPU a Dummy takes
            check_group(mpicoll.Dummy(), **options)
        cupy._double.assert_clean()
        """,
        arrays,
        ranks=2,
        env=over_the_double(),
        timeout=300,
    )
    assert job.returncode == 0 and "GPU double, rank" not in job.stderr, job


def test_two_threads_cannot_cross_on_a_round_robin():
    check(
        """
        from concurrent.futures import ThreadPoolExecutor

        for method in "barrier", "ibarrier", "dup":
            group = RoundRobin([world.dup(), world.dup()])
            if world.rank:
                wait_for("refused", method)
                with raises(CollectiveError, "two threads", ranks=[0]):
                    group.allreduce(1)
                    group.barrier()
                continue
            with ThreadPoolExecutor(1) as pool:
                first = pool.submit(group.allreduce, 1)
                while not group.history():
                    time.sleep(0.002)
                assert group.sendrecv(5, 0, 0) == 5
                with raises(GroupClosedError, "two threads"):
                    getattr(group, method)()
                announce("refused", method)
                assert "two threads" in str(first.exception())
        """,
        ranks=2,
    )
