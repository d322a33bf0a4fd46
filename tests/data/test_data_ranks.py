import faults
import pytest
from jobs import TESTS, run_suite

SINGLE = {"MPI4PY_RC_THREAD_LEVEL": "single"}


@pytest.mark.parametrize(
    "ranks, env", [(3, {}), ((1, 1), SINGLE)], ids=["one node", "two nodes at THREAD_SINGLE"]
)
def test_on_every_rank(ranks, env, tmp_path):
    run_suite(TESTS / "data/rank_cases.py", ranks=ranks, env={**env, "TEST_EVENTS": tmp_path})


def test_rank_0_deals_to_the_end_though_it_exits_with_its_loader_open():
    source = """
        from mpicoll.data import Loader, Pipe
        world = mpicoll.init()
        loader = Loader(Pipe(range(100)).dispatch(2), group=world, workers=1)
        items = iter(loader)
        if world.rank == 0:
            assert next(items) == 0
            atexit.register(announce, "exiting")
        else:
            wait_for("exiting")
            assert list(items) == list(range(1, 100, 2))
    """
    job = faults.check(source, ranks=2, env=SINGLE)
    assert not job.stderr and not job.orphans, job


def test_a_rank_that_exits_with_its_loop_open_does_not_fail_the_others():
    source = """
        from mpicoll.data import Loader, Pipe
        world = mpicoll.init()
        pipe = Pipe(range(90)).map(lambda n: np.full(9000, n)).dispatch(2)
        items = iter(Loader(pipe, group=world))
        assert next(items)[0] == world.rank
        world.barrier()
        if world.rank == 1:
            atexit.register(announce, "exiting")
        else:
            wait_for("exiting")
            assert [x[0] for x in items] == list(range(3 + world.rank, 90, 3))
    """
    job = faults.check(source, ranks=3, env=SINGLE)
    assert not job.stderr, job


@pytest.mark.parametrize("last", ["dispatch(2)", "shard().fullsync()"])
def test_a_rank_that_exits_from_its_loop_is_named(last):
    source = f"""
        from mpicoll.data import Loader, Pipe
        world = mpicoll.init()
        with Loader(Pipe(range(10**9)).{last}, group=world, workers=1) as loader:
            if world.rank == 0:
                for _ in loader:
                    sys.exit("stopping")
            with raises(PeerError, "rank 0", ranks=[0]):
                list(loader)
            print("named")
    """
    job = faults.run(source, ranks=2)
    assert "named" in job.stdout and not job.orphans, job


def test_a_late_rank_is_named_and_a_killed_one_leaves_no_process():
    source = """
        from mpicoll.data import Loader, Pipe
        world = mpicoll.init()
        loader = Loader(Pipe(range(10**9)).shard().fullsync(), group=world, workers=2)
        world.timeout = 3
        items = iter(loader)
        if world.rank == 1:
            wait_for("named")
            os.kill(os.getpid(), signal.SIGKILL)
        with raises(CollectiveTimeout, "fullsync: ", ranks=[1]):
            next(items)
        print("named")
        announce("named")
        hang()
    """
    job = faults.run(source, ranks=2)
    assert job.returncode != 0 and "named" in job.stdout and not job.orphans, job
