"""A rank of a resilient job dies around a call on NCCL.

Over the double, unless on_hardware.sh has set TEST_OWN_GPU to use the environment's CuPy.
"""

import os

import faults
import pytest
from test_gpu_placements import over_the_double

RANKS = 3

SOURCE = """
import cupy

when, call = sys.argv[1:]
if cupy.cuda.runtime.getDeviceCount() < 3:
    # NCCL lets ranks share a GPU if it takes them for separate hosts.
    os.environ |= {"NCCL_HOSTID": f"host-{os.getpid()}", "NCCL_NET": "Socket"}
world = mpicoll.init(transport="nccl")
cupy.cuda.Device(world.device).use()
x = cupy.zeros((3, 500), "f4") + 1
assert (world.allreduce(x).get() == 3).all()
start = {
    "sum": lambda: world.iallreduce(x),
    "max": lambda: world.iallreduce(x, op="max"),
    "scan": lambda: world.iscan(x),
    "strided": lambda: world.iallreduce(x[:, 1].copy(), out=x[:, 0]),
    "alltoall": lambda: world.ialltoall(x),
}[call]
announce("ready", world.rank)

if world.rank == 1:
    wait_for("ready", ranks=range(3))
    if when != "before the call":
        # With no progress thread it launches nothing, so its peers' kernels wait for it.
        work = start()
    announce("entered")
    if when == "after the launch":
        wait_for("launched", ranks=[0, 2])
    elif when == "during the launch":
        # A peer that is stuck in its launch cannot say so. Any length of pause has to pass.
        wait_for("calling", ranks=[0, 2])
        time.sleep(2)
    die()

wait_for("entered")
usual, world.timeout = world.timeout, 60
with raises(PeerError, ranks=[1]):
    announce("calling", world.rank)
    work = start()
    work.wait_stream()
    announce("launched", world.rank)
    work.wait()

world.timeout = usual
group = world.shrink()
assert (group.allreduce(cupy.zeros(5, "f4") + 1).get() == 2).all()
assert (group.world_ranks, group.gpu_transport) == ((0, 2), "nccl")
print("<survived>")
"""


def run(when, call):
    env = {} if os.environ.get("TEST_OWN_GPU") else over_the_double(lazy_loading=1)
    env["MPI4PY_RC_THREAD_LEVEL"] = "single"
    return faults.run(SOURCE, when, call, ranks=RANKS, env=env, resilient=True, timeout=90)


def assert_survived(job):
    assert (job.returncode, job.stdout.count("<survived>")) == (0, RANKS - 1), job


@pytest.mark.parametrize("when", ["before the call", "after the launch"])
def test_the_survivors_name_the_dead_and_go_on_over_nccl(when):
    assert_survived(run(when, "sum"))


@pytest.mark.parametrize("call", ["max", "scan", "strided"])
def test_a_death_during_a_first_use_of_cupys_kernels(call):
    """These run them behind NCCL's, and loading one waits for the kernels that run."""
    assert_survived(run("during the launch", call))


def test_a_death_in_a_first_exchange_between_pairs():
    """NCCL would connect them inside that call, where it cannot be interrupted."""
    assert_survived(run("during the launch", "alltoall"))
