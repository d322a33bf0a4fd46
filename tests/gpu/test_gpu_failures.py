"""Failures once NCCL is running. Real jobs, over the double; each tries every path of a call."""

import textwrap

import faults
import pytest
from test_gpu_placements import over_the_double

pytestmark = pytest.mark.wide

# Without a progress thread, a rank that has entered a call launches nothing until it waits.
NO_THREADS = {"MPI4PY_RC_THREAD_LEVEL": "single"}

PRELUDE = '''
import contextlib, traceback
import cupy
from cupy import _double as double
from mpicoll._launch.startup import start_mpi

start_mpi()
from mpi4py import MPI

rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
if "across a network" in sys.argv:
    os.environ["NCCL_HOSTID"] = f"host-{rank}"  # Only there does NCCL notice a lost peer.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
cupy.cuda.Device(rank).use()
stream = cupy.cuda.Stream(non_blocking=True).use()

class ByInterface:
    """An array of another library."""
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

ALLREDUCES = {
    "foreign": lambda: world.allreduce(ByInterface(x)),
    "blocking": lambda: world.allreduce(x, out=out),
    "nonblocking": lambda: world.iallreduce(x, out=out).wait(),
}
CALLS = ALLREDUCES | {
    "grouped": lambda: world.alltoall(x),
    "message": lambda: world.sendrecv(x, (rank + 1) % size, (rank - 1) % size),
}

def launches():
    return double.nccl_calls("allReduce", "send", "recv")

def each_path(calls, warm=True):
    """Yields each call on a fresh world; then checks that it left that broken, but tidy."""
    global world, x, out
    for path, call in calls.items():
        print(f"rank {rank}: {path}", flush=True)
        world = mpicoll.init(transport="nccl")
        x, out = cupy.zeros((size, 500), "f4") + 1, cupy.zeros((size, 500), "f4")
        if warm:
            call()
            call()
            assert launches()[-1].arguments["stream"] != stream.ptr
        stream.synchronize()
        double.reset()
        MPI.COMM_WORLD.Barrier()
        yield path, call
        with raises(GroupClosedError):
            call()
        while double.live_communicators():  # The abort runs on a thread of its own.
            time.sleep(0.002)
        cupy.cuda.runtime.deviceSynchronize()
        double.assert_clean()
        MPI.COMM_WORLD.Barrier()

def assert_drained():
    for launch in launches():
        assert cupy.cuda.runtime.streamQuery(launch.arguments["stream"]) == 0

def once_launched(action):
    """Calls `action` from a signal handler. As with real NCCL, none runs inside the library."""
    def tick(_number, frame):
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        if launches() and not any("/gpu/double/" in file for file in files):
            action()
        else:
            signal.setitimer(signal.ITIMER_REAL, 0.005)

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.005)

def enter_without_launching(path):
    work = world.iallreduce(x)
    announce(path, "entered")
    wait_for(path, "failed")
    assert launches() == []
    return work
'''

on_one_host_and_several = pytest.mark.parametrize("where", ["on one host", "across a network"])


def check(source, *args, ranks, env=None):
    env = over_the_double(hang_seconds=20) | (env or {})
    job = faults.check(PRELUDE + textwrap.dedent(source), *args, ranks=ranks, env=env)
    assert "GPU double, rank" not in job.stderr, job
    return job


@on_one_host_and_several
@pytest.mark.parametrize("action", ["fail", "async"])
def test_an_nccl_error_breaks_the_group_and_names_its_rank(action, where):
    check(
        """
        for path, call in each_path(CALLS):
            double.inject("transfer", sys.argv[1], rank=1)
            expected = GroupClosedError if rank == 1 else PeerError
            with raises(expected, "NCCL_ERROR_SYSTEM_ERROR", ranks=[1]):
                call()
                # An asynchronous error may let a neighbour finish its own part.
                assert path == "message" and rank != 1
                world.barrier()
            assert_drained()
        """,
        action,
        where,
        ranks=3,
    )


@pytest.mark.parametrize(("action", "status"), [("fail", 7), ("async", 8)])
def test_a_status_that_cupy_has_no_name_for_is_nccls_failure_too(action, status):
    check(
        """
        action, status = sys.argv[1], int(sys.argv[2])
        name = {7: "NCCL_IN_PROGRESS", 8: "NCCL_ERROR_TIMEOUT"}[status]
        for _, call in each_path({name: CALLS[name] for name in ("blocking", "grouped")}):
            double.inject("transfer", action, status=status, rank=1)
            with raises(GroupClosedError if rank == 1 else PeerError, name, ranks=[1]):
                call()
        """,
        action,
        status,
        ranks=2,
    )


@pytest.mark.parametrize("connected", [True, False])
def test_an_error_inside_an_nccl_group_closes_it(connected):
    """Until their first exchange, the peers wait for rank 1 on the host, inside NCCL."""
    check(
        """
        for spoiled in ("recv", "send", "groupEnd"):
            for _, call in each_path({spoiled: CALLS["grouped"]}, warm=sys.argv[1] == "True"):
                double.inject(spoiled, "fail", rank=1)
                with raises(GroupClosedError if rank == 1 else PeerError, "NCCL", ranks=[1]):
                    call()
                assert len(double.nccl_calls("groupStart")) == len(double.nccl_calls("groupEnd"))
                assert_drained()
        """,
        connected,
        ranks=3,
    )


def test_a_late_peer_is_named_at_the_deadline():
    check(
        """
        for path, call in each_path(CALLS):
            if rank == 0:
                world.timeout = 0.1
            else:
                wait_for(path, "failed")
            with raises(CollectiveTimeout if rank == 0 else CollectiveError, "rank 1", ranks=[1]):
                call()
            assert_drained()
            announce(path, "failed")
        """,
        ranks=2,
    )


def test_a_peer_that_enters_but_never_launches_is_named_at_the_deadline():
    check(
        """
        for path, call in each_path({name: CALLS[name] for name in ("foreign", "blocking")}):
            if rank == 0:
                wait_for(path, "entered")
                world.timeout = 0.2
            else:
                call = enter_without_launching(path).wait
            with raises(CollectiveTimeout, "rank 1", ranks=[1]):
                call()
            assert rank == 1 or launches()
            assert_drained()
            announce(path, "failed")
        """,
        ranks=2,
        env=NO_THREADS,
    )


def test_buffers_outlive_a_timeout_while_the_device_is_still_busy():
    check(
        """
        for path, call in each_path({name: CALLS[name] for name in ("foreign", "blocking")}):
            world.timeout = 0.2
            with double.held_stream(stream.ptr) if rank == 1 else contextlib.nullcontext():
                with raises(CollectiveTimeout):
                    call()
                # These would take the memory of a kernel that has yet to run, had it been freed.
                x = out = None
                gc.collect()
                others = [cupy.zeros((size, 500), "f4") + 7 for _ in range(4)]
            cupy.cuda.runtime.deviceSynchronize()
            assert all((other.get() == 7).all() for other in others)
            x, out = others[:2]
        """,
        ranks=2,
    )


def test_ctrl_c_while_the_device_waits_breaks_the_group():
    check(
        """
        for path, call in each_path(ALLREDUCES):
            if rank == 0:
                wait_for(path, "entered")
                with raises(KeyboardInterrupt):
                    once_launched(lambda: signal.raise_signal(signal.SIGINT))
                    call()
                announce(path, "failed")
            else:
                with raises(PeerError, "KeyboardInterrupt", ranks=[0]):
                    enter_without_launching(path).wait()
            assert_drained()
        """,
        ranks=2,
        env=NO_THREADS,
    )


@pytest.mark.parametrize("cause", ["abort", "ctrl-c"])
def test_what_an_aborted_kernel_sends_is_never_taken_for_a_result(cause):
    """An abort makes a kernel skip its waits, so its peers may finish, on whatever it held."""
    check(
        """
        from cupy.cuda import nccl
        from mpicoll._faults.group_state import GroupState

        if rank == 0 or sys.argv[1] == "ctrl-c":
            # As if it all happened in an instant, with no routine look at the other ranks between.
            tend = GroupState.tend
            GroupState.tend = lambda state: tend(state) if state.ended else None
        plain_abort = nccl.NcclCommunicator.abort

        def abort_after_sending_garbage(comm):
            double.bytes_behind(x.data.ptr, x.nbytes)[:] = 0x55
            hold.close()
            cupy.cuda.runtime.deviceSynchronize()
            announce(path, "sent")
            wait_for(path, "returned")
            plain_abort(comm)

        def give_up():
            wait_for(path, "launched")
            world.abort() if sys.argv[1] == "abort" else signal.raise_signal(signal.SIGINT)

        def look_away():
            announce(path, "launched")
            wait_for(path, "sent")

        for path, call in each_path(ALLREDUCES):
            if rank == 1:
                nccl.NcclCommunicator.abort = abort_after_sending_garbage
                with contextlib.ExitStack() as hold, raises((GroupClosedError, KeyboardInterrupt)):
                    hold.enter_context(double.held_stream(stream.ptr))
                    once_launched(give_up)
                    call()
                nccl.NcclCommunicator.abort = plain_abort
            else:
                with raises(PeerError, ranks=[1]):
                    once_launched(look_away)
                    print("a wrong result:", call().get()[0, 0])
                announce(path, "returned")
        """,
        cause,
        ranks=2,
        env=NO_THREADS,
    )


@pytest.mark.parametrize(
    ("path", "stuck", "call"),
    [
        ("foreign", "allReduce", "allreduce"),
        ("blocking", "allReduce", "allreduce"),
        ("message", "groupEnd", "sendrecv"),
    ],
)
def test_a_rank_stuck_inside_nccl_ends_the_job(path, stuck, call):
    source = """
        for _, call in each_path({sys.argv[1]: CALLS[sys.argv[1]]}):
            if rank == 1:
                world.timeout = 1
                double.inject(sys.argv[2], "stuck")
            call()
            hang()
        """
    job = faults.run(PRELUDE + textwrap.dedent(source), path, stuck, ranks=2, env=over_the_double())
    assert job.returncode != 0, job
    assert f"{call} on group 'world': rank 1 of the job is stuck inside NCCL" in job.stderr, job
    assert job.orphans == (), job


def test_a_rank_stuck_inside_cuda_with_the_gil_ends_the_job():
    """CuPy's eventQuery keeps it, and may wait for a lock that the load of a kernel holds."""
    source = """
        import ctypes

        for _, call in each_path({"blocking": CALLS["blocking"]}):
            if rank == 1:
                world.timeout = 1
                cupy.cuda.runtime.eventQuery = lambda _: ctypes.PyDLL(None).sleep(600)
            call()
            hang()
        """
    job = faults.run(PRELUDE + textwrap.dedent(source), ranks=2, env=over_the_double())
    assert job.returncode != 0, job
    assert "allreduce on group 'world': rank 1 of the job is stuck inside" in job.stderr, job
    assert job.orphans == (), job


def test_ctrl_c_at_any_line_leaves_the_launch_order_and_nccl_free():
    """As in a notebook, which keeps the traceback, and goes on with another group."""
    check(
        """
        from mpicoll._gpu import order

        package, kept = os.path.dirname(mpicoll.__file__), []
        where = tuple(os.path.join(package, part) for part in ("_gpu", "_calls/adapter"))

        def strike_at(countdown):
            def trace(frame, event, _):
                nonlocal countdown
                if not frame.f_code.co_filename.startswith(where):
                    return None
                if event == "call" or frame.f_code.co_name in ("enlist", "adapt", "post_all"):
                    if (countdown := countdown - 1) == 0:
                        raise KeyboardInterrupt
                return trace
            sys.settrace(trace)

        x = cupy.zeros((1, 6), "f4") + 1
        for call in (lambda g: g.iallreduce(x[:, ::2]).wait(), lambda g: g.allreduce_many([x])):
            for countdown in range(1, 1000):
                group = mpicoll.from_mpi(MPI.COMM_SELF, transport="nccl", timeout=20)
                strike_at(countdown)
                try:
                    call(group)
                    break
                except KeyboardInterrupt as error:
                    kept.append(error)
                finally:
                    sys.settrace(None)
                    group.close()
                assert order.is_empty() and not double.violations()
            assert 20 < countdown < 999
        """,
        ranks=1,
        env=NO_THREADS,
    )


def test_a_job_exits_while_a_graph_holds_its_communicator():
    job = check(
        """
        world = mpicoll.init(transport="nccl")
        x = cupy.zeros(5, "f4") + 1
        stream.begin_capture()
        world.allreduce(x, out=x)
        graph = stream.end_capture()
        graph.launch()
        assert x.get()[0] == 2
        """,
        ranks=2,
    )
    assert (job.stderr, job.orphans) == ("", ()), job


def test_with_nccls_implicit_order_calls_launch_where_the_program_makes_them():
    """Rank 0 is early, so its launch would else come after that of the other library."""
    check(
        """
        from cupy.cuda import nccl

        world = mpicoll.init(transport="nccl")
        other = nccl.NcclCommunicator(
            size, world.broadcast_object(None if rank else nccl.get_unique_id()), rank
        )
        x, y = cupy.zeros(5, "f4") + 1, cupy.zeros(5, "f4") + 1
        theirs = y.data.ptr, y.data.ptr, 5, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
        other.allReduce(*theirs)
        stream.synchronize()
        double.reset()
        time.sleep(0.3 * rank)
        work = world.iallreduce(x)
        other.allReduce(*theirs)
        assert (work.wait().get()[0], y.get()[0]) == (2, 4)
        assert [each.comm == other.comm for each in launches()] == [False, True]
        double.reset()
        works = [world.isend(x, 1 - rank), world.irecv(1 - rank)]
        assert mpicoll.wait_all(works)[1].get()[0] == 1 and launches() == []
        other.abort()
        """,
        ranks=2,
        env={"NCCL_LAUNCH_ORDER_IMPLICIT": "1"},
    )


@pytest.mark.parametrize("ranks", faults.ONE_NODE_AND_TWO, ids=str)
def test_a_job_exits_cleanly_with_nccl_groups_open_and_work_pending(ranks):
    job = check(
        """
        world = mpicoll.init(device=rank)
        x = cupy.zeros(500, "f4") + 1
        world.sendrecv(x, (rank + 1) % size, (rank - 1) % size)  # connects each pair
        half = mpicoll.from_mpi(world.mpi_comm.Split(rank % 2))
        for group in (world, half):
            work = group.iallreduce(x)
            work.add_done_callback(lambda work: print("<done>" * (work.exception() is None)))
        if rank == 0:
            assert work.wait().get()[0] == 2 and half.gpu_transport == "nccl"
        """,
        ranks=ranks,
    )
    assert (job.stdout.count("<done>"), job.stderr, job.orphans) == (6, "", ()), job
