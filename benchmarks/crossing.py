"""What a call sends between pretend nodes, by the loopback device's counters, beside mpi4py's.

    MPIR_CVAR_CH4_NETMOD=ofi python tests/jobs.py 4,4 benchmarks/crossing.py

That gives the job a network of its own, and has MPICH use TCP between the nodes.
"""

import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import mpicoll

SMALL_CALLS, LARGE_CALLS, LARGE_BYTES = 2000, 10, 16 << 20


def loopback():
    """Bytes and packets so far."""
    (line,) = [line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line]
    return np.array(line.partition(":")[2].split()[:2], float)


def crossing(call, count):
    def counters():
        world.barrier()
        time.sleep(0.1)  # for the last acknowledgements
        read = loopback()
        time.sleep(0.1)
        return read

    call()  # which makes the connections
    before = counters()
    for _ in range(count):
        call()
    return (counters() - before) / count


def cases(group, comm):
    small, total = np.ones(2, "f4"), np.empty(2, "f4")
    large, result = np.ones(LARGE_BYTES // 4, "f4"), np.empty(LARGE_BYTES // 4, "f4")
    piece, stack = large[: large.size // group.size], result.reshape(group.size, -1)
    yield "8-byte allreduce", lambda: group.allreduce(small), lambda: comm.Allreduce(small, total)
    yield (
        "allreduce",
        lambda: group.allreduce(large, out=result),
        lambda: comm.Allreduce(large, result),
    )
    yield "broadcast", lambda: group.broadcast(large, out=large), lambda: comm.Bcast(large)
    yield (
        "allgather",
        lambda: group.allgather(piece, out=stack),
        lambda: comm.Allgather(piece, stack),
    )


world = mpicoll.init()
for placement, key in ("blocks", world.rank), ("cyclic", world.local_rank):
    group, comm = world.split(0, key=key), MPI.COMM_WORLD.Split(0, key)
    for name, *calls in cases(group, comm):
        if name.startswith("8-byte"):
            unit, figures = "packets", [crossing(call, SMALL_CALLS)[1] for call in calls]
        else:
            unit = "copies of the result"
            figures = [crossing(call, LARGE_CALLS)[0] / LARGE_BYTES for call in calls]
        if world.rank == 0:
            print(f"{placement}, {name}: {figures[0]:.2f} {unit}; mpi4py {figures[1]:.2f}")
