"""The faults of unchanged mpi4py programs are named, each in a real job."""

import re

import pytest
from faults import ONE_NODE_AND_TWO, run

from mpicoll._trace.reader import read_trace

CHECKED = ["-m", "mpicoll.mpi4py"]
START = """
from mpi4py import MPI
from mpicoll import MismatchError
from mpicoll.mpi4py._groups import MOST_GROUPS
world = MPI.COMM_WORLD
rank, size, is_odd = world.rank, world.size, world.rank == 1

def beyond_the_groups():
    global taken
    taken = [world.Dup() for _ in range(MOST_GROUPS)]
    assert taken[-1]._checker.group is None
    return taken[-1]
"""
pytestmark = pytest.mark.each_mpi


def run_checked(source, *args, ranks, env=None):
    return run(START + source, *args, ranks=ranks, env=env, flags=CHECKED, timeout=120)


def assert_passed(job):
    assert job.returncode == 0 and job.stdout.count("<finished>") == 3, job


MISMATCHES = """
def differ(what, *phrases, ranks=(1,)):
    return raises(MismatchError, f"on {name}: ranks differ in {what}.", *phrases, ranks=ranks)

ring = world.Create_cart([size], [True])
comms = {"MPI_COMM_WORLD": world, "MPI_COMM_WORLD.Create_cart.Sub": ring.Sub([True])}
comms["MPI_COMM_WORLD.Dup"] = beyond_the_groups()
for name, comm in comms.items():
    for n in (4, LARGE):
        x, out, whole = np.ones(n, "f"), np.zeros(n, "f"), np.zeros(n * size, "f")
        with differ("dtype", f"rank 1: Allreduce(dtype=int32, count={n}, op=SUM)", "ranks 0, 2: "):
            comm.Allreduce(*(a.view("i" if is_odd else "f") for a in (x, out)))
        with differ("count", f"Bcast(dtype=float32, count={n - 1}, root=0)", "script.py:"):
            comm.Bcast(x[is_odd:] if rank == 0 else out[is_odd:])
        with differ("op", "op=MAX", "op=SUM"):
            comm.Allreduce(x, out, MPI.MAX if is_odd else MPI.SUM)
        with differ("root", "root=1"):
            comm.Gather(x, whole, root=is_odd)
        assert not out.any() and not whole.any()
    x, out, whole = x[:4], out[:4], whole[: 4 * size]
    with differ("call", "rank 1: Barrier", ": comm.Barrier()", ": comm.Allgather(x, whole)"):
        if is_odd:
            comm.Barrier()
        else:
            comm.Allgather(x, whole)
    with differ("call", "rank 1: bcast(root=0)", "Bcast("):
        (comm.bcast if is_odd else comm.Bcast)(x)
    with differ("call", "rank 1: Split", "Dup"):
        comm.Split() if is_odd else comm.Dup()
    with differ("call", "Gatherv", "Gather("):
        (comm.Gatherv if is_odd else comm.Gather)(x, whole)
    with differ("op", "rank 1: allreduce(op=MIN)"):
        comm.allreduce(1, MPI.MIN if is_odd else MPI.SUM)
    with differ("root"):
        comm.bcast(1, root=2 * is_odd)
    with differ("root", "root=7"):
        comm.Bcast(x, root=7 * is_odd)
    with differ("op", "op=user-defined"):
        comm.Allreduce(x, out, MPI.Op.Create(print) if is_odd else MPI.SUM)
    with differ("dtype", "rank 1: Bcast(dtype=int32, count=4, root=0)"):
        comm.Bcast([x, MPI.INT.Create_contiguous(2).Commit()] if is_odd else x)
    with differ("count", "dtype=byte, count=15"):
        comm.Bcast([x, 15, MPI.BYTE] if is_odd else x)
    with differ("count", "sends 3 of float32 to each, expects 4 of float32", ranks=range(size)):
        comm.Allgather(x[1:], whole)
    with differ("counts", "rank 1 sends 3 of float32 to rank 0, which expects 4", ranks=[0, 1]):
        comm.Gatherv(x[is_odd:], whole)
    with differ("dtype", "4 of float32 to rank 1, which expects 4 of int32", ranks=[1, 2]):
        comm.Scatterv(whole, out.view("i" if is_odd else "f"), root=2)
    with differ("counts", ": comm.Allgatherv(", ranks=range(size)):
        comm.Allgatherv(x, [whole, [3, 4, 5] if is_odd else 4])
    with differ("counts", "rank 0 sends 1 of float32 to rank 1, which expects 2", ranks=[0, 1]):
        comm.Alltoallv([x, 1], [whole, [1 + is_odd, 1, 1]])
    with differ("dtype", ranks=range(size)):
        layout, sent = ([1] * size, [0, 4, 8]), MPI.INT if is_odd else MPI.FLOAT
        comm.Alltoallw([x, layout, [sent] * size], [out, layout, [MPI.FLOAT] * size])
    with differ("recvcounts", "recvcounts=[3, 4, 5]"):
        comm.Reduce_scatter(whole, out, [3, 4, 5] if is_odd else [4, 4, 4])
    assert not out.any() and not whole.any()
    comm.Allreduce(x, out)
    assert (out == size).all()

name = "MPI_COMM_WORLD.Create_cart"
with differ("counts", "rank 1 sends 1 of float32 to rank 0, which expects 2", ranks=range(size)):
    ring.Neighbor_allgather(x[: 2 - is_odd], out)
print("<finished>")
"""


@pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO)
def test_mismatches_are_named_with_each_ranks_line_and_show_in_the_trace(ranks, tmp_path):
    assert_passed(run_checked(MISMATCHES, ranks=ranks, env={"MPICOLL_TRACE": tmp_path}))
    trace = read_trace(tmp_path)
    calls = [c for c in trace.ranks[1].calls if c.group.name == "MPI_COMM_WORLD"]
    told = [(call.name, call.arguments, "ranks differ" in (call.error or "")) for call in calls]
    assert told[0] == ("Create_cart", "", False)
    assert ("Allreduce", "dtype=int32, shape=(4,), op=sum", True) in told
    assert ("Bcast", "dtype=uint8, shape=(15,), root=0", True) in told
    assert ("bcast", "root=2", True) in told
    assert told[-1] == ("Allreduce", "dtype=float32, shape=(4,), op=sum", False)


STALLS = """
import mpicoll.mpi4py
comms = [world.Dup(), world.Dup(), beyond_the_groups(), world]
for comm in comms:
    mpicoll.mpi4py.checked(comm, timeout=0.5)
late = "rank 1", "in wait_for"
x = np.ones(3)
announce("ready", rank)
if is_odd:
    wait_for('late')
    comms[0].Send(x + 1, 0)
else:
    wait_for("ready", ranks=range(size))
    with raises(CollectiveTimeout, "Allreduce on MPI_COMM_WORLD.Dup: rank 1 did", *late, ranks=[1]):
        comms[0].Allreduce(MPI.IN_PLACE, x)
    with raises(GroupClosedError, "Barrier on", "since rank 1 did not enter or finish Allreduce"):
        comms[0].Barrier()
    with raises(CollectiveTimeout, "finish allreduce within 0.5 s", *late, ranks=[1]):
        comms[1].allreduce(1)
    if rank == 0:
        with raises(CollectiveTimeout, "Recv on", "sent no message", *late, ranks=[1]):
            comms[0].Recv(x, 1)
        with raises(CollectiveTimeout, "recv on", "in wait_for", ranks=[1, 2]):
            world.recv()
        with raises(CollectiveTimeout, "Sendrecv on", *late, ranks=[1]):
            world.Sendrecv(x, MPI.PROC_NULL, 0, x.copy(), 1)
    announce("here", rank)
    wait_for("here", ranks=[0, 2])
    # Rank 2 is still inside when rank 0 asks.
    mpicoll.mpi4py.checked(comms[2], timeout=0.5 if rank == 0 else 600)
    if rank == 0:
        wait_for("inside")
        with raises(CollectiveTimeout, "Bcast on", "did not enter it", *late, ranks=[1]):
            comms[2].Bcast(x)
        announce("late")
        mpicoll.mpi4py.checked(comms[0], timeout=600).Recv(x, 1)  # the one that timed out left it
        assert x.tolist() == [2] * 3
    else:
        def leave_once_asked(*_):
            if mpicoll.mpi4py._waits._meetings:
                announce("inside")
            if os.path.exists(os.path.join(os.environ["TEST_EVENTS"], "late")):
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise InterruptedError
        signal.signal(signal.SIGALRM, leave_once_asked)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        with raises(InterruptedError):
            comms[2].Bcast(x)
open(os.path.join(sys.argv[1], str(rank)), "w").close()  # an abort may lose what is printed
announce("finished", rank)
wait_for("finished", ranks=range(size))
world.Abort(0)
"""


@pytest.mark.parametrize("ranks", [pytest.param(3, marks=pytest.mark.wide), (2, 1)])
def test_a_stalled_rank_is_named_by_collectives_and_receives(ranks, tmp_path):
    job = run_checked(STALLS, tmp_path, ranks=ranks)
    assert len(list(tmp_path.iterdir())) == 3 and "Traceback" not in job.stderr, job


ENDINGS = {
    "mismatch": ("world.Bcast(np.ones(2 + is_odd))", r"MismatchError: Bcast on .* differ in count"),
    "stall": (
        "mpicoll.mpi4py.checked(timeout=1)\nhang() if is_odd else world.Barrier()",
        r"(?s)CollectiveTimeout: Barrier on MPI_COMM_WORLD: rank 1 did not .* in hang",
    ),
    "raise": (
        "1 / (not is_odd)\nworld.irecv().wait()",
        r"\[rank 1\] Traceback.*\n\[rank 1\] +File .*script.py.*\n.* 1 / \(not is_odd\)",
    ),
    "raise under its own hook": (
        "sys.excepthook = sys.__excepthook__\n1 / (not is_odd)\nworld.irecv().wait()",
        "ZeroDivisionError",
    ),
    "exit": (
        "half = world.Split(rank > 0)\nis_odd or half.allgather(1)",
        "PeerError: allgather on MPI_COMM_WORLD.Split: rank 0 exited without joining allgather",
    ),
    "exit before sending": (
        "is_odd or world.recv(source=1)",
        "PeerError: recv on MPI_COMM_WORLD: rank 1 exited without sending",
    ),
}
TIERS = {("raise", 3): (), ("stall", 3): ()}
TIERS |= {(fault, (2, 1)): pytest.mark.full for fault in ("mismatch", "raise under its own hook")}


@pytest.mark.parametrize(
    ("fault", "ranks"),
    [
        pytest.param(fault, ranks, marks=TIERS.get((fault, ranks), pytest.mark.wide))
        for fault in ENDINGS
        for ranks in ONE_NODE_AND_TWO
    ],
)
def test_a_fault_ends_the_job_with_its_cause(fault, ranks):
    source, cause = ENDINGS[fault]
    job = run_checked(source, ranks=ranks, env={"MPICOLL_EXIT_TIMEOUT": "1"})
    assert job.returncode != 0 and re.search(cause, job.stderr), job
