import faults
import pytest
from jobs import TESTS, run_suite

SINGLE = {"MPI4PY_RC_THREAD_LEVEL": "single"}


@pytest.mark.parametrize(
    "ranks, env", [(3, {}), ((1, 1), SINGLE)], ids=["one node", "two nodes at THREAD_SINGLE"]
)
@pytest.mark.wide
def test_on_every_rank(ranks, env, tmp_path):
    run_suite(TESTS / "data/rank_cases.py", ranks=ranks, env={**env, "TEST_EVENTS": tmp_path})


@pytest.mark.parametrize("ranks, env", [(3, {}), ((2, 1), SINGLE)], ids=["one node", "two nodes"])
def test_each_item_comes_once_or_the_loader_raises(ranks, env):
    run_suite(TESTS / "data/once_cases.py", ranks=ranks, env=env)


def test_a_split_needs_a_group_before_mpi_has_started():
    source = """
        from mpicoll.data import Loader, Pipe
        with raises(ValueError, "2 ranks", "group="):
            Loader(Pipe(range(4)).shard())
        assert "mpi4py.MPI" not in sys.modules
        mpicoll.init()
    """
    faults.check(source, ranks=2)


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
    assert "named" in job.stdout and "nobody waited" not in job.stderr and not job.orphans, job


def test_a_dispatch_that_broke_between_two_requests_is_a_peer_error():
    source = """
        from mpicoll.data import Loader, Pipe
        world = mpicoll.init()
        with Loader(Pipe(range(10**9)).dispatch(2), group=world) as loader:
            items, group = iter(loader), loader._peers._dispatch
            if world.rank == 0:
                items.close()
            else:
                next(items)
                share = loader._current._share
                while not share._reply.done():
                    share._tell(mpicoll.data.share.REMIND)
                    share.advance(0.01)
            world.barrier()
            if world.rank == 0:
                group.abort()
            else:
                while group._is_usable():
                    time.sleep(0.002)
                with raises(PeerError, "dispatch: rank 0", ranks=[0]):
                    list(items)
    """
    faults.check(source, ranks=2)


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


@pytest.mark.parametrize("env", [{}, SINGLE], ids=["threads", "THREAD_SINGLE"])
def test_a_killed_worker_is_noticed_while_fullsync_waits_for_a_late_rank(env):
    source = """
        from mpicoll.data import Loader, Pipe, WorkerError
        world = mpicoll.init()
        def stall(_):
            yield from [os.getpid()] * length
            if then == "goes on" or (world.rank == 0 and then != "mended"):
                hang()
        pipe = Pipe([0]).shard("workers").flat_map(stall).fullsync()
        with Loader(pipe, group=world, workers=1) as loader:
            for then in ("goes on", "ends", "leaves"):
                length = 1 if world.rank == 1 and then == "ends" else 3
                items = iter(loader)
                worker = next(items)
                if world.rank == 0:
                    once_waiting(os.kill, worker, signal.SIGKILL)
                    with raises(WorkerError, "SIGKILL"):
                        next(items)
                    announce(then)
                else:
                    wait_for(then)
                    if then != "leaves":
                        with raises(PeerError, "SIGKILL", ranks=[0]):
                            list(items)
            then = "mended"
            assert len(list(loader)) == 3
    """
    job = faults.check(source, ranks=2, env=env, timeout=30)
    assert not job.stderr and not job.orphans, job


def test_dispatch_warns_of_a_wait_but_not_of_a_pause():
    source = """
        from mpicoll.data import Loader, Pipe
        import logging
        os.environ["MPICOLL_WARN_AFTER"] = "600"
        world = mpicoll.init()
        os.environ["MPICOLL_WARN_AFTER"] = "1"  # for the loader's groups
        def read():
            yield from range(2)
            wait_for("resumed")
            yield from range(2, 20)
        with Loader(Pipe(read).dispatch(), group=world) as loader:
            items = iter(loader)
            assert next(items) == world.rank
            def note(record):
                warnings.append(record.getMessage())
                if "for rank 0 to deal an item" in warnings[-1]:
                    announce("resumed")
            warnings = []
            logging.getLogger("mpicoll").addFilter(note)
            world.barrier()
            time.sleep(1.5)
            world.barrier()
            assert not warnings, warnings
            world.barrier()
            assert len(list(items)) == 9
    """
    faults.check(source, ranks=2)


def test_rank_0_waits_at_its_close_for_a_rank_that_is_slow_but_moving():
    source = """
        from mpicoll.data import Loader, Pipe
        world = mpicoll.init()
        with Loader(Pipe(range(4000)).dispatch(500), group=world) as loader:
            items = iter(loader)
            world.timeout = 3
            loader._current._share._timeout = 3  # so that no collective is hurried
            if world.rank == 1:
                got = [time.sleep(0.01 * (n < 1000)) or n for n in items]
                assert got == list(range(1, 4000, 2))
    """
    faults.check(source, ranks=2)


@pytest.mark.parametrize("split", ["shard", "dispatch"])
def test_a_managed_group_goes_on_from_its_last_step_with_a_new_loader(split):
    source = f"""
        from mpicoll.data import Loader, Pipe
        managed = mpicoll.Managed(mpicoll.init())
        pipe = Pipe(range(24)).{split}().fullsync()
        loader, state, sums = None, None, []
        while True:
            managed.begin_step()
            try:
                if loader is None:
                    loader = Loader(pipe, group=managed, workers=1, seed=1)
                    if state:
                        loader.load_state_dict(state)
                    items = iter(loader)
                item = next(items, None)
            except CollectiveError as error:
                managed.report_error(error)
            else:
                if managed.step == 2 and managed.rank == 2:
                    die()
                total = managed.allreduce(item or 0)
            if not managed.should_commit():
                loader.close()
                loader = None
            elif item is None:
                break
            else:
                sums.append(total)
                state = loader.state_dict()
        loader.close()
        assert sums == [3, 12, *range(13, 48, 4)], sums
    """
    job = faults.check(source, ranks=3, lost=1)
    assert not job.orphans, job


def test_a_loader_is_not_made_in_a_failed_step():
    source = """
        from mpicoll.data import Loader, Pipe
        managed = mpicoll.Managed(mpicoll.init())
        managed.begin_step()
        if managed.rank == 1:
            managed.report_error(OSError("bad block"))
        with raises(CollectiveError, "Loader", "bad block"):
            Loader(Pipe(range(4)).shard().fullsync(), group=managed)
        assert not managed.should_commit()
        managed.begin_step()
        with Loader(Pipe(range(4)).shard().fullsync(), group=managed) as loader:
            assert list(loader) == [managed.rank, managed.rank + 2]
        assert managed.should_commit()
    """
    faults.check(source, ranks=2)
