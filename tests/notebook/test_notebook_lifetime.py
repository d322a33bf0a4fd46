"""How a cluster starts and ends, and where it listens."""

import signal
import subprocess
import sys

import jobs
import pytest

pytest.importorskip("ipyparallel")

from kernels import NODE_ADDRESS, start_cluster, start_kernel, wait_until

import mpicoll.notebook

pytestmark = pytest.mark.wide

pytest_plugins = ["slurm_cluster"]

# Where the controller and the engines listen. The launcher has a port of its own, which MPICH's
# leaves open in the ranks. Across nodes MPI needs more, so there the ranks are left out.
LISTENING = """
import psutil
def sockets(process):
    return {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
def listening(with_ranks):
    found = set()
    for child in psutil.Process().children(recursive=True):
        if any(word.startswith("ipyparallel.") for word in child.cmdline()):
            found |= sockets(child)
    for pid in cluster.run(lambda world: os.getpid()) if with_ranks else ():
        found |= sockets(psutil.Process(pid)) - sockets(psutil.Process(pid).parent())
    return {address.ip for address in found}
"""


def leftovers(kernel):
    """The processes beside the kernel, and the folders of clusters."""
    return {*kernel.job._processes(), *kernel.folder.glob("tmp/mpicoll*")} - {kernel.pid}


@pytest.mark.parametrize("nodes", [(2,), (1, 1)], ids=["one node", "two nodes"])
@pytest.mark.each_mpi
def test_busy_engines_end_with_a_killed_kernel(nodes):
    with start_kernel() as kernel:
        with_ranks = nodes == (2,) and bool(jobs._private_network())
        if with_ranks:  # MPI's settings as a user has them
            kernel.run(f"for name in {list(jobs.LOOPBACK_SETTINGS)}: del os.environ[name]")
        start_cluster(kernel, nodes)
        kernel.run(LISTENING)
        assert kernel.value(f"listening({with_ranks})") == {
            "127.0.0.1",
            *[NODE_ADDRESS] * (len(nodes) > 1),
        }
        kernel.send("%px Path(f'in{world.rank}').touch(); world.mpi_comm.recv()")
        kernel.take_files("in0", "in1")
        assert len(leftovers(kernel)) > 4
        kernel.job.signal(signal.SIGKILL)
        wait_until(lambda: not leftovers(kernel), "the cluster outlived the kernel")


def test_stop_lets_engines_finish_their_files_and_a_dead_one_is_named():
    with start_kernel() as kernel:
        kernel.run("first = mpicoll.notebook.start(1)")
        assert "an earlier cluster still runs" in start_cluster(kernel, (2,)).stderr
        assert kernel.value("[c.run(lambda w: w.size) for c in (first, cluster)]") == [[1], [2, 2]]
        kernel.run("%px file = open(f'out{world.rank}', 'w'); file.write('buffered')")
        kernel.run("cluster.stop(); cluster.stop(); mpicoll.notebook.stop_all()")
        assert [(kernel.folder / f"out{r}").read_text() for r in range(2)] == ["buffered"] * 2
        assert "the cluster is stopped" in kernel.fail("%px 1", "ClusterClosedError")
        wait_until(lambda: not leftovers(kernel), "the cluster outlived stop()")

        start_cluster(kernel, (3,))
        crash = "%%px\nimport ctypes\nif world.rank == 1: ctypes.string_at(0)\ntime.sleep(1000)"
        shown = kernel.fail(crash, "ClusterClosedError")
        assert shown.startswith("ClusterClosedError: rank 1 was killed by SIGSEGV"), shown
        assert "in string_at" in shown
        assert "rank 1 was killed" in kernel.fail("cluster.run(print)", "ClusterClosedError")
        assert kernel.value("repr(cluster)") == "<Cluster of 3 engines on 1 node, stopped>"
        wait_until(lambda: not leftovers(kernel), "the cluster outlived its engine")


def test_a_start_that_fails_says_why_and_leaves_nothing():
    with start_kernel() as kernel:
        start = "mpicoll.notebook.start(2, {})"
        shown = kernel.fail(start.format("env={'MPICOLL_TIMEOUT': 'soon'}"), "LaunchError")
        assert "MPICOLL_TIMEOUT must be a number" in shown
        assert "start_timeout" in kernel.fail(start.format("start_timeout=0.01"), "LaunchError")
        wait_until(lambda: not leftovers(kernel), "a failed start left something")


def test_a_plain_script_with_one_engine(tmp_path):
    (tmp_path / "beside.py").write_text("def describe(w): return w.size, w.timeout, w.transport")
    (tmp_path / "script.py").write_text(
        "import sys, beside, mpicoll\n"
        "cluster = mpicoll.notebook.start(1, timeout=77, transport='mpi')\n"
        "cluster.run(lambda world: print('hello'))\n"
        "print(cluster.run(beside.describe), 'mpi4py.MPI' in sys.modules)\n"
    )
    job = jobs.run_python(
        [tmp_path / "script.py"], timeout=120, env={"IPYTHONDIR": tmp_path / "ipython"}
    )
    assert job.stdout == "[rank 0] hello\n[(1, 77.0, 'mpi')] False\n", job
    assert (job.returncode, job.stderr, job.orphans) == (0, "", ()), job


@pytest.mark.parametrize("step", [[], ["srun", "-N1", "-n1"]], ids=["salloc", "in a step"])
def test_in_a_slurm_allocation_over_two_nodes(slurm, step):
    def in_allocation(argv, env):
        allocate = ["salloc", "--nodes=2", "--ntasks-per-node=2"]
        return slurm.start([*allocate, *step, *argv], timeout=None, env=env)

    with start_kernel(in_allocation) as kernel:
        kernel.run("cluster = mpicoll.notebook.start(4, timeout=None)")
        kernel.run("%px import os")
        hosts = kernel.value("cluster.run(lambda world: (os.uname().nodename, world.local_size))")
        assert sorted(hosts) == [("n1", 2), ("n1", 2), ("n2", 2), ("n2", 2)]
        shown = kernel.fail("%px assert world.rank != 3; world.barrier()")
        assert shown.startswith("CellError: rank 3 raised AssertionError"), shown
        sent = kernel.send("%px open(f'in{world.rank}', 'w'); world.recv((world.rank + 1) % 4)")
        kernel.take_files("in0", "in1", "in2", "in3")
        kernel.interrupt()
        assert kernel.finish(sent).error == "KeyboardInterrupt"
        assert kernel.value("cluster.run(lambda world: int(world.allreduce(1)))") == [4] * 4

        def steps():
            return slurm.ask("squeue", "--steps", "--format=%j").count("mpicoll-")

        assert steps() == 1
        if step:
            shown = kernel.fail("%px if world.rank == 2: os.abort()", "ClusterClosedError")
            assert "rank 2 was killed by SIGABRT" in shown
        else:
            kernel.run("%%px --noblock\nwhile True: os.system('sleep 1')")
            kernel.run("cluster.stop()")
        wait_until(lambda: not steps(), "the step outlived the cluster")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ranks": 0}, ValueError, "at least 1"),
        ({"ranks": 2.0}, TypeError, "number of engines"),
        ({"timeout": -1}, ValueError, "timeout must be above 0"),
        ({"transport": "tcp"}, ValueError, "transport must be one of"),
        ({"launcher_args": "-x A"}, TypeError, "must be a list"),
        ({"start_timeout": None}, ValueError, "start_timeout"),
        ({"address": "nowhere"}, ValueError, "IPv4 address"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        mpicoll.notebook.start(**{"ranks": 2, **arguments})


def test_without_the_extra_the_error_names_it():
    source = "import sys; sys.modules['ipyparallel'] = None; import mpicoll.notebook"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert 'needs ipyparallel: pip install "mpicoll[notebook]"' in done.stderr
