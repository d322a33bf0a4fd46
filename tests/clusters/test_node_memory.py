"""Shared memory where there is little of it, and where ranks may not read each other's own."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile

import pytest
from faults import IMPORTS, check
from jobs import run_python, start_script

pytestmark = pytest.mark.wide

MIB = 1 << 20
MOUNT = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
IN_A_CONTAINER = ["unshare", "--mount", "sh", "-c", MOUNT, "sh"]


def test_only_the_node_that_has_no_room_falls_back():
    job = check(
        """
        from mpi4py import MPI
        from mpicoll._engine._native import traffic

        if MPI.COMM_WORLD.rank >= 2:
            os.environ["MPICOLL_SHM_DIR"] = "/absent"
        world = mpicoll.init()
        sends = traffic()[0]
        assert world.sendrecv(world.rank, world.rank ^ 1, world.rank ^ 1) == world.rank ^ 1
        assert (traffic()[0] > sends) == (world.rank >= 2)
        assert (world.allreduce(np.ones(LARGE)) == 4).all() and world.local_size == 2
        with raises(MemoryError, "ranks 2-3", "MPICOLL_SHM_DIR"):
            world.zeros_shared(5)
        """,
        ranks=(2, 2),
    )
    assert len(job.stderr.splitlines()) == 1 and "ranks 2-3" in job.stderr, job


@pytest.mark.each_mpi
def test_a_containers_64_mib_never_give_sigbus(tmp_path):
    if subprocess.run([*IN_A_CONTAINER, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount")
    script = tmp_path / "script.py"
    script.write_text(
        IMPORTS
        + """
world = mpicoll.init()
with raises(MemoryError, "do not fit", "MPICOLL_SHM_DIR"):
    world.zeros_shared(60 << 20, "u1")
groups = [world.dup() for _ in range(24)]
for group in groups:
    assert (group.alltoall(np.ones((3, LARGE))) == 1).all()
    assert (group.sendrecv(np.ones(LARGE), (group.rank + 1) % 3, (group.rank - 1) % 3) == 1).all()
if world.rank == 0:
    print(groups[0].transport, groups[-1].transport)
"""
    )
    command = [*IN_A_CONTAINER, sys.executable, "-m", "mpicoll", "run", "-n", "3", str(script)]
    starter = ["-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *command]
    job = run_python(starter, env={"MPICOLL_TRANSPORT": None}, timeout=120)
    assert (job.returncode, job.stdout.split()) == (0, ["shm", "mpi"]), job
    assert "using MPI" in job.stderr, job


def test_a_handlers_exception_is_not_taken_for_a_lack_of_memory():
    check(
        """
        def ring(*_):
            raise TimeoutError("my alarm")

        world = mpicoll.init()
        signal.signal(signal.SIGALRM, ring)
        if world.rank == 1:
            os.posix_fallocate = lambda *_: signal.raise_signal(signal.SIGALRM)
        with raises(TimeoutError if world.rank else PeerError, "my alarm"):
            world.zeros_shared(100)
        """,
        ranks=2,
        env={"MPI4PY_RC_THREAD_LEVEL": "single"},
    )


TABLE = """
import json, os, resource, time
import numpy as np
import mpicoll

def private():
    with open("/proc/self/status") as status:
        return int(status.read().split("RssAnon:")[1].split()[0]) << 10

world = mpicoll.init()
x = np.broadcast_to(np.arange(1024.0), (16384, 1024))  # 128 MiB
before = private(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
table = world.broadcast_shared(x if world.rank == 1 else None, root=1)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
assert table.sum() == x.sum()
(line,) = [l for l in open("/proc/self/maps") if l.startswith(f"{table.ctypes.data:x}-")]
growth = [private() - before[0], peak - before[1], line.split()[4]]
os.write(1, f"<held {json.dumps(growth)}>\\n".encode())
time.sleep(600)
"""


def test_a_table_is_held_once_on_each_node_and_a_kill_leaves_nothing():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with start_script(TABLE, ranks=(2, 2), env={"MPICOLL_SHM_DIR": folder}) as job:
            job.wait_for_output("<held", count=4)
            reports = [json.loads(part.split(">")[0]) for part in job.stdout.split("<held ")[1:]]
            # A file with no name is freed with the last process that has it.
            assert os.listdir(folder) == []
            job.signal_rank(0, signal.SIGKILL)
            assert job.wait().orphans == ()
        assert os.listdir(folder) == []
    private, peaks, files = zip(*reports, strict=True)
    assert max(private) < 16 * MIB and max(peaks) < (128 + 32) * MIB, reports
    assert sorted(map(files.count, files)) == [2, 2, 2, 2], reports


REFUSE_READING = """
import ctypes, struct

def refuse_reading():
    '''A seccomp filter under which process_vm_readv fails with EPERM, as in many containers.'''
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 310), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0

def move_much(group):
    peer, ramp = 1 - group.rank, np.arange(1 << 20, dtype=float)
    received = group.alltoall(np.stack([ramp + 10 * group.rank + to for to in range(2)]))
    assert all((received[sender] == ramp + 10 * sender + group.rank).all() for sender in range(2))
    assert (group.sendrecv(ramp + group.rank, peer, peer) == ramp + peer).all()
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the call's number is that of x86-64")
def test_a_refusal_to_read_on_one_rank_holds_for_all_and_a_later_one_does_no_harm():
    check(
        REFUSE_READING
        + """
world = mpicoll.init()
move_much(world)
os.environ["MPICOLL_SINGLE_COPY"] = str(world.rank)
assert not world.dup()._placement()["single_copy"]
del os.environ["MPICOLL_SINGLE_COPY"]
if world.rank == 1:
    refuse_reading()
move_much(world)
later = world.dup()
assert later.transport == "shm" and not later._placement()["single_copy"]
move_much(later)
""",
        ranks=2,
        # The filter is one thread's.
        env={"MPI4PY_RC_THREAD_LEVEL": "single"},
    )
