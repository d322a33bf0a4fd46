"""Finding the launcher, building its command, and the real jobs that the suite starts with it."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from jobs import run_python, run_script, start_script

from mpicoll._launch import mpiexec
from mpicoll._launch.mpiexec import MpiLibrary, MpiNotFoundError, find_mpiexec, launch_command

pytestmark = pytest.mark.each_mpi

HYDRA_4 = "HYDRA build details:\n    Version: 4.0.2"
HYDRA_5 = "HYDRA build details:\n    Version: 5.0.2"
OPEN_MPI_4 = "mpiexec (OpenRTE) 4.1.4"
OPEN_MPI_5 = "mpiexec (Open MPI) 5.0.11"
INTEL = "Intel(R) MPI Library for Linux* OS, Version 2021.19.2 Build 20261103"
THROTTLE = "MPIR_CVAR_CH4_PROGRESS_THROTTLE"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write a stand-in launcher. Only `on-path` and `also-on-path` are on PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}/on-path:{tmp_path}/also-on-path")
    monkeypatch.delenv("MPICOLL_MPIEXEC", raising=False)

    def write(relative_path, banner):
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\necho '{banner}'\n")
        path.chmod(0o700)
        return path

    return write


@pytest.fixture
def pretend_vendor(monkeypatch):
    """Make launch_command see this vendor's MPI, on two cores."""

    def pretend(vendor):
        monkeypatch.setattr(mpiexec, "mpi_library", lambda: MpiLibrary(vendor, "5.0", None))
        monkeypatch.setattr(mpiexec, "find_mpiexec", lambda _: Path("/mpi/bin/mpiexec"))
        monkeypatch.setattr(mpiexec, "usable_cores", lambda: 2)
        monkeypatch.setattr(mpiexec, "_whole_cores", lambda: 2)

    return pretend


def test_library_is_described_without_disturbing_a_later_start():
    source = """if True:
        import sys
        from mpicoll._launch.mpiexec import mpi_library
        before = mpi_library()
        assert "mpi4py.MPI" not in sys.modules
        from mpi4py import MPI
        assert MPI.Is_initialized()
        mpi_library.cache_clear()
        assert mpi_library() == before
        assert before.version in MPI.Get_library_version()
        assert before.vendor.split()[0] in MPI.Get_library_version()
        import os
        assert os.path.realpath(before.path) in open("/proc/self/maps").read()
    """
    job = run_python(["-c", source])
    assert job.returncode == 0, job


@pytest.mark.parametrize("library_folder", ["lib", "lib/release", "lib/x86_64-linux-gnu/mpich/lib"])
def test_launcher_beside_the_library_beats_path(install, tmp_path, library_folder):
    install("on-path/mpiexec", HYDRA_5)
    own = install("site/bin/mpiexec", HYDRA_5)
    library = MpiLibrary("MPICH", "5.0.2", f"{tmp_path}/site/{library_folder}/libmpi.so.12")
    assert find_mpiexec(library) == own


def test_debians_two_mpis_each_get_their_own_launcher(install, tmp_path):
    install("usr/bin/mpiexec", OPEN_MPI_4)
    hydra = install("usr/bin/mpiexec.mpich", HYDRA_4)
    orte = install("usr/bin/mpiexec.openmpi", OPEN_MPI_4)
    folder = tmp_path / "usr/lib/x86_64-linux-gnu"
    assert find_mpiexec(MpiLibrary("MPICH", "4.0.2", f"{folder}/libmpich.so.12")) == hydra
    assert find_mpiexec(MpiLibrary("Open MPI", "4.1.4", f"{folder}/libmpi.so.40")) == orte


def test_same_version_is_preferred_and_any_hydra_will_do(install):
    older = install("on-path/mpiexec", HYDRA_4)
    newer = install("also-on-path/mpiexec", HYDRA_5)
    assert find_mpiexec(MpiLibrary("MPICH", "5.0.2", None)) == newer
    assert find_mpiexec(MpiLibrary("MPICH", "4.3.0", None)) == older


@pytest.mark.parametrize("banner", [HYDRA_5, INTEL, OPEN_MPI_4, "something else"])
def test_another_mpis_launcher_is_refused_with_the_remedy(install, banner):
    foreign = install("on-path/mpiexec", banner)
    with pytest.raises(MpiNotFoundError, match=r"Open MPI 5\.0\.11.*MPICOLL_MPIEXEC") as raised:
        find_mpiexec(MpiLibrary("Open MPI", "5.0.11", None))
    assert str(foreign) in str(raised.value)


def test_variable_overrides_the_search(install, monkeypatch):
    install("on-path/mpiexec", OPEN_MPI_5)
    wrapper = install("on-path/site-launcher", "anything")
    library = MpiLibrary("Open MPI", "5.0.11", None)
    monkeypatch.setenv("MPICOLL_MPIEXEC", "site-launcher")
    assert find_mpiexec(library) == wrapper
    monkeypatch.setenv("MPICOLL_MPIEXEC", "absent")
    with pytest.raises(MpiNotFoundError, match="MPICOLL_MPIEXEC is 'absent'"):
        find_mpiexec(library)


def test_mpich_is_throttled_only_when_ranks_share_this_hosts_cores(pretend_vendor):
    pretend_vendor("MPICH")
    argv = ["/mpi/bin/mpiexec", "-n", "2", sys.executable, "a.py"]
    assert launch_command(["a.py"], 2, env={}) == (argv, {})
    assert launch_command(["a.py"], 3, env={}).env[THROTTLE] == "1"
    assert launch_command(["a.py"], 3, env={THROTTLE: "0"}).env[THROTTLE] == "0"
    assert THROTTLE not in launch_command(["a.py"], 3, env={"SLURM_JOB_ID": "1"}).env
    assert THROTTLE not in launch_command(["a.py"], 3, launcher_args=["-f", "hosts"], env={}).env


@pytest.mark.parametrize("user", [0, 1000])
def test_open_mpi_is_allowed_root_only_as_root(pretend_vendor, monkeypatch, user):
    pretend_vendor("Open MPI")
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert ("--allow-run-as-root" in launch_command(["a.py"], 2, env={}).argv) == (user == 0)


def test_open_mpi_keeps_its_binding_unless_ranks_outnumber_cores(pretend_vendor):
    pretend_vendor("Open MPI")
    assert "--oversubscribe" not in launch_command(["a.py"], 2, env={}).argv
    assert "--oversubscribe" in launch_command(["a.py"], 3, env={}).argv


def test_intel_is_kept_to_shared_memory_only_on_one_host(pretend_vendor):
    pretend_vendor("Intel MPI")
    local = launch_command(["a.py"], 2, env={"PATH": "/bin"})
    assert local.env == {"PATH": "/mpi/bin:/bin", "I_MPI_FABRICS": "shm"}
    spread = launch_command(["a.py"], 2, launcher_args=["-hosts=a,b"], env={})
    assert "I_MPI_FABRICS" not in spread.env
    assert "localhost" not in spread.argv


def test_no_ranks_is_refused():
    with pytest.raises(ValueError, match="at least 1, got 0"):
        launch_command(["a.py"], 0)


@pytest.mark.parametrize(
    ("ranks", "node_sizes"), [(3, [3, 3, 3]), ((2, 2), [2, 2, 2, 2]), ((3, 1), [3, 3, 3, 1])]
)
def test_ranks_see_their_nodes_and_reach_each_other(ranks, node_sizes):
    source = """
        import os
        import numpy as np
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        assert os.environ["GREETING"] == "hello"
        for length in (1, 1 << 18):
            sent, received = np.full(length, world.rank), np.full((world.size, length), -1)
            requests = [world.Irecv(row, peer) for peer, row in enumerate(received)]
            MPI.Request.Waitall(requests + [world.Isend(sent, peer) for peer in range(world.size)])
            assert (received.T == np.arange(world.size)).all()
        sizes = world.gather(world.Split_type(MPI.COMM_TYPE_SHARED).size)
        if sizes:
            print(sizes)
    """
    job = run_script(source, ranks=ranks, env={"GREETING": "hello"})
    assert job.returncode == 0, job
    assert json.loads(job.stdout) == node_sizes


def test_time_limit_fails_the_test_and_leaves_no_rank_even_a_stopped_one():
    source = """
        import os, signal, time
        from mpi4py import MPI
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pids = MPI.COMM_WORLD.gather(os.getpid())
        if pids:
            print(f"ready {pids}", flush=True)
        time.sleep(60)
    """
    with start_script(source, ranks=(1, 1)) as running:
        running.wait_for_output("ready")
        pids = [running.rank_pid(0), running.rank_pid(1)]
        running.signal_rank(1, signal.SIGSTOP)
        with pytest.raises(pytest.fail.Exception, match="did not end") as failure:
            running.wait(timeout=0.1)
    assert f"ready {pids}" in str(failure.value)
    assert not any(Path(f"/proc/{pid}/exe").exists() for pid in pids)


@pytest.mark.parametrize(
    ("env", "expected"),
    [({}, "0"), ({"MV2_ENABLE_AFFINITY": "1"}, "1"), ({"MV2_CPU_MAPPING": "0:1"}, None)],
)
def test_mvapich_keeps_its_threads_unless_the_user_has_it_bind(pretend_vendor, env, expected):
    pretend_vendor("MVAPICH")
    command = mpiexec.launch_command([], 2, launcher_args=["-bind-to", "core"], env=env)
    assert command.env.get("MV2_ENABLE_AFFINITY") == expected


def test_init_keeps_mvapichs_threads_under_any_launcher():
    source = """if True:
        import os, mpi4py, mpicoll
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        MPI.Get_library_version = lambda: "MVAPICH2 Version      :\\t2.3.7"
        mpicoll.init()
        print(os.environ["MV2_ENABLE_AFFINITY"])
    """
    job = run_python(["-c", source], env={"MV2_ENABLE_AFFINITY": None})
    assert (job.returncode, job.stdout) == (0, "0\n"), job


@pytest.mark.parametrize(
    "args",
    [["-c", "import mpicoll; mpicoll.init()"], ["-m", "mpicoll", "bench"]],
    ids=["init", "cli"],
)
def test_without_a_library_the_remedy_names_crays_module(args):
    job = run_python(args, env={"MPI4PY_LIBMPI": "/absent/libmpi.so"})
    assert job.returncode == 1 and "cray-mpich-abi" in job.stderr, job
