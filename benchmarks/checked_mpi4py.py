"""What checking costs the mpi4py calls that stay on MPI: `mpicoll run -n 2 checked_mpi4py.py`."""

from statistics import median
from time import perf_counter

import numpy as np
from mpi4py import MPI

from mpicoll.mpi4py import checked

CALLS, SAMPLES = 100, 15
world = checked()
rank, size = world.rank, world.size
x, whole, counts = np.ones(4), np.ones(4 * size), [4] * size
pair = MPI.DOUBLE.Create_contiguous(2).Commit()
after, before = (rank + 1) % size, (rank - 1) % size

CASES = {
    "bcast of a small dict": lambda comm: comm.bcast({"step": 1}),
    "allreduce of a float": lambda comm: comm.allreduce(1.0),
    "Bcast of a derived datatype": lambda comm: comm.Bcast([x, pair]),
    "Allgatherv": lambda comm: comm.Allgatherv(x, [whole, counts]),
    "Sendrecv": lambda comm: comm.Sendrecv(x, after, 0, whole, before),
    "sendrecv of a float": lambda comm: comm.sendrecv(1.0, after, 0, None, before),
    "Dup and Free": lambda comm: comm.Dup().Free(),
}


def microseconds(case, comm):
    MPI.COMM_WORLD.Barrier()
    start = perf_counter()
    for _ in range(CALLS):
        case(comm)
    return (perf_counter() - start) / CALLS * 1e6


for name, case in CASES.items():
    samples = [[microseconds(case, c) for c in (world, MPI.COMM_WORLD)] for _ in range(SAMPLES)]
    ours, raw = map(median, zip(*samples, strict=True))
    if rank == 0:
        print(f"{name:28} {ours:6.1f} us checked, {raw:6.1f} unchecked")
