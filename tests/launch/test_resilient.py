"""`mpicoll run --resilient`, under programs that use nothing but MPI's point-to-point calls."""

import os
import signal
import textwrap
from pathlib import Path

import faults
import pytest
from faults import LAUNCHER_NOISE, ONE_NODE_AND_TWO
from jobs import run_python, run_script, start_script

from mpicoll import LaunchError
from mpicoll._launch import keeper, resilience
from mpicoll._launch.job import plan_job, run_job
from mpicoll._launch.supervisor import job_status

pytestmark = pytest.mark.each_mpi

PRELUDE = """
import os, signal, sys, time
from pathlib import Path
import numpy as np
from faults import LARGE, announce, hang, wait_for
from mpicoll._launch import resilience, startup

startup.start_mpi()
from mpi4py import MPI

comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank

def say(text):
    os.write(1, f"{text}\\n".encode())

def exchange(members, size):
    inbox = {peer: np.zeros(size) for peer in members if peer != rank}
    requests = [comm.Irecv(buffer, peer, 1) for peer, buffer in inbox.items()]
    requests += [comm.Isend(np.full(size, rank + 1.0), peer, 1) for peer in inbox]
    while not MPI.Request.Testall(requests):
        time.sleep(0.001)
    assert all((buffer == peer + 1).all() for peer, buffer in inbox.items())

def wait_for_death(pid):
    while os.path.exists(f"/proc/{pid}"):
        time.sleep(0.002)
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *args, ranks=3, env=None):
        return run_script(
            PRELUDE + textwrap.dedent(source),
            *args,
            ranks=ranks,
            resilient=True,
            timeout=30,
            env={"TEST_EVENTS": tmp_path, **(env or {})},
        )

    return run


SURVIVE = """
victim, connected = int(sys.argv[1]), sys.argv[2] == "connected"
survivors = [peer for peer in range(comm.size) if peer != victim]
if connected:
    exchange(range(comm.size), LARGE)
if rank == victim:
    wait_for("ready", ranks=survivors)
    sizes = (1, LARGE) if connected else ()
    unread = [comm.Isend(np.ones(size), peer, 3) for peer in survivors for size in sizes]
    Path(os.environ["TEST_EVENTS"], "pid").write_text(str(os.getpid()))
    announce("dying")
    os.kill(os.getpid(), signal.SIGKILL)
announce("ready", rank)
wait_for("dying")
wait_for_death(Path(os.environ["TEST_EVENTS"], "pid").read_text())

doomed = []
def attempt(call, *arguments):
    try:
        return call(*arguments)
    except MPI.Exception:
        return None

for size in (1, LARGE, *[1] * int(sys.argv[3]), LARGE):
    doomed.append(attempt(comm.Isend, np.ones(size), victim, 2))
    if len(doomed) < 4:
        doomed.append(attempt(comm.Irecv, np.ones(size), victim, 3))
    exchange(survivors, size)
    for request in filter(None, doomed[:5]):
        attempt(request.Test)
survivors_comm = comm.Create_group(comm.Get_group().Incl(survivors))
assert survivors_comm.allreduce(1) == len(survivors)
resilience.report_left([victim])
say("survived")
announce("done", rank)
wait_for("done", ranks=survivors)
"""


@pytest.mark.parametrize("ranks", [4, (2, 2)], ids=str)
@pytest.mark.parametrize(("victim", "history"), [(0, "connected"), (3, "strangers")])
def test_survivors_go_on_talking_even_to_the_dead(run, ranks, victim, history):
    job = run(SURVIVE, victim, history, 200, ranks=ranks)
    assert job.returncode == 0, job
    assert job.stdout.count("survived") == 3, job
    assert f"rank {victim} was killed by signal 9" in job.stderr, job
    assert job.orphans == ()


def test_a_job_with_no_death_is_silent_and_leaves_nothing(run, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    job = run(
        """
        assert resilience.is_resilient()
        exchange(range(comm.size), LARGE)
        for line in Path("/proc/self/maps").read_text().splitlines():
            if line.split()[-1].startswith("/dev/shm/"):
                say(line.split()[-1])
        """,
        env={"TMPDIR": temporary},
    )
    assert (job.returncode, LAUNCHER_NOISE.sub("", job.stderr), job.orphans) == (0, "", ()), job
    assert [path for path in job.stdout.split() if Path(path).exists()] == []
    assert list(temporary.glob(".mpicoll*")) == []


@pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)
def test_lost_ranks_are_killed_once_the_others_have_finished(run, ranks):
    job = run(
        """
        announce("up", rank)
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        if rank == 2:
            hang()
        wait_for("up", ranks=range(3))
        resilience.report_lost([0, 2])
        say("finished")
        """,
        ranks=ranks,
    )
    assert (job.returncode, job.stdout, job.orphans) == (0, "finished\n", ()), job
    assert "killing ranks 0, 2" in job.stderr, job


@pytest.mark.parametrize(
    ("statuses", "lost", "expected"),
    [
        ([0, 0], [], 0),
        ([-9, 0, -11], [0, 2], 0),
        ([-9, 0, -11], [0], 139),
        ([-9, 0, 7], [], 7),
        ([1, 0], [0], 0),
        ([-9, 0, 7], [0], 7),
        ([-9, -9], [], 137),
        ([0, -9], [0], 137),
        ([0, 0], [0, 1], 1),
    ],
)
def test_status_of_the_job(statuses, lost, expected):
    assert job_status(dict(enumerate(statuses)), set(lost)) == expected


@pytest.mark.parametrize(("fates", "expected"), [("kill 0 7", 7), ("kill 0 0", 137)])
def test_the_job_fails_unless_the_survivors_finish(run, fates, expected):
    job = run(
        """
        announce("up", rank)
        wait_for("up", ranks=range(3))
        if sys.argv[1 + rank] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(int(sys.argv[1 + rank]))
        """,
        *fates.split(),
    )
    assert (job.returncode, job.orphans) == (expected, ()), job


@pytest.mark.parametrize("ranks", ONE_NODE_AND_TWO, ids=str)
def test_mpi_abort_still_ends_the_job(run, ranks):
    job = run("comm.Abort(3) if rank == 2 else hang()", ranks=ranks)
    assert job.returncode != 0 and job.orphans == (), job


def test_a_stopped_rank_that_nobody_gave_up_on_fails_the_job(run):
    job = run(
        """
        announce("up", rank)
        wait_for("up", ranks=range(3))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        """,
        env={"MPICOLL_EXIT_TIMEOUT": "0.2"},
    )
    assert (job.returncode, job.orphans) == (1, ()), job
    assert "all have ended but rank 1" in job.stderr, job


def test_a_rank_that_came_back_into_the_world_counts_again():
    job = faults.run(
        """
        world = mpicoll.init()
        if world.rank == 2:
            world.close()
        else:
            with raises(PeerError):
                world.barrier()
            with world.shrink() as rest:
                assert rest.allreduce(1) == 2
        assert mpicoll.init().allreduce(1) == 3
        if world.rank == 2:
            die()
        """,
        ranks=3,
        resilient=True,
    )
    assert job.returncode == 137 and "no rank went on without rank 2" in job.stderr, job


def test_mpi_finalize_waits_for_no_dead_rank():
    faults.check(
        """
        from mpi4py import MPI

        world = mpicoll.init()
        if world.rank == 1:
            die()
        with raises(PeerError):
            world.barrier()
        rest = world.shrink()
        assert rest.allreduce(1) == 2
        MPI.Finalize()
        assert MPI.Is_finalized()
        with raises(GroupClosedError):
            rest.barrier()
        """,
        ranks=3,
        lost=1,
    )


@pytest.mark.parametrize("start", ["mpicoll.init()", "from mpi4py import MPI"])
def test_a_death_before_mpi_has_started_ends_the_job(start):
    job = run_script(
        f"""
        import mpicoll
        from mpicoll._launch import keeper

        if keeper.own_rank() == 1:
            raise SystemExit(5)
        {start}
        """,
        ranks=2,
        resilient=True,
        env={"MPICOLL_EXIT_TIMEOUT": "0.2"},
    )
    assert (job.returncode, job.orphans) == (5, ()), job
    assert "rank 1 ended before MPI had started" in job.stderr, job


WAIT = """
signal.signal(signal.SIGUSR1, lambda *_: say("got USR1"))
folder = os.environ["MPICOLL_STATUS_FOLDER"]
if rank != 0:
    while not Path(folder, "ended.0.0").exists():
        time.sleep(0.002)
    say(f"ready {rank} {os.getpid()} {folder}")
    hang()
"""


@pytest.mark.parametrize(
    ("number", "ranks"),
    [(signal.SIGINT, 3), (signal.SIGTERM, 3), (signal.SIGTERM, (2, 1)), (signal.SIGKILL, 3)],
    ids=str,
)
def test_a_signal_still_ends_the_whole_job_as_a_failure(number, ranks):
    with start_script(PRELUDE + WAIT, ranks=ranks, resilient=True) as running:
        running.wait_for_output("ready", count=2)
        running.signal(number)
        job = running.wait()
    assert job.returncode != 0 and job.orphans == (), job
    assert not Path(job.stdout.splitlines()[0].split()[-1]).exists()


def test_signals_reach_the_ranks_and_not_only_their_keepers():
    with start_script(PRELUDE + WAIT, ranks=3, resilient=True) as running:
        running.wait_for_output("ready", count=2)
        assert f"ready 1 {running.rank_pid(1)} " in running.stdout
        running.signal(signal.SIGUSR1)
        running.wait_for_output("got USR1", count=2)
        running.signal_rank(1, signal.SIGKILL)
        parent = Path(f"/proc/{running.rank_pid(2)}/stat").read_text().split()[3]
        os.kill(int(parent), signal.SIGTERM)
        job = running.wait()
    assert job.returncode == 137 and job.stdout.count("got USR1") == 2, job
    assert "rank 1 was killed by signal 9" in job.stderr, job
    assert "rank 2 was killed by signal 15" in job.stderr, job


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "^cma,knem,xpmem"),
        ("^tcp,cma", "^tcp,cma,knem,xpmem"),
        ("rc,sm,knem", "rc,posix,sysv"),
    ],
)
def test_ucx_keeps_the_users_transports_but_single_copy(given, expected):
    plan = plan_job([], 2, env={"UCX_TLS": given}, resilient=True)
    assert plan.command.env["UCX_TLS"] == expected


def test_a_folder_that_is_not_writable_or_not_shared_is_explained(tmp_path):
    folder = tmp_path / "absent" / "status"
    with pytest.raises(LaunchError, match="writable directory"):
        run_job(plan_job([], 2, resilient=True)._replace(status_folder=folder))
    job = run_python(["-I", keeper.__file__, folder, 1, "true"])
    assert job.returncode == 1 and "all of its nodes share" in job.stderr, job


def test_in_a_plain_launch_reports_do_nothing(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    resilience.report_lost([1])
    assert not resilience.is_resilient() and list(tmp_path.iterdir()) == []
