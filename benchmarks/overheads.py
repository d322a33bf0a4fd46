"""What `mpicoll bench` does not show: start-up, waiting, memory, numbers, and making groups.

mpicoll run -n 2 benchmarks/overheads.py
"""

import resource
import statistics
import time

import numpy as np
from mpi4py import MPI

MPI.COMM_WORLD.Barrier()
started = time.perf_counter()
import mpicoll  # noqa: E402

imported = time.perf_counter()
world = mpicoll.init()
initialized = time.perf_counter()


def show(name, value, unit):
    worst = world.allreduce(float(value), op="max")
    if world.rank == 0:
        print(f"{name:40}{worst:9.1f} {unit}")


def peak_mebibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def microseconds(call, repeats=50):
    samples = []
    for _ in range(31):
        world.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        samples.append((time.perf_counter() - start) / repeats)
    return statistics.median(samples) * 1e6


show("import mpicoll", (imported - started) * 1e3, "ms")
show("init, after MPI's own", (initialized - imported) * 1e3, "ms")

large = np.ones(32 << 20, np.float32)
before = peak_mebibytes()
world.allreduce(large, out=large)
show("extra memory, 128 MiB in place", peak_mebibytes() - before, "MiB")

busy = time.process_time()
time.sleep(5 * (world.rank == 0))
world.barrier()
show("share of a core while waiting 5 s", (time.process_time() - busy) / 5 * 100, "%")

comm = world.mpi_comm
show("allreduce of a float", microseconds(lambda: world.allreduce(1.0)), "us")
show("    with mpi4py", microseconds(lambda: comm.allreduce(1.0)), "us")
show("dup, close", microseconds(lambda: world.dup().close(), repeats=5), "us")
managed = mpicoll.Managed(world.dup())
show(
    "begin_step, should_commit",
    microseconds(lambda: (managed.begin_step(), managed.should_commit())),
    "us",
)
