"""Times a notebook's cluster of 2 engines: its start, an empty call, and a rank's failure.

python benchmarks/notebook.py
"""

import os
import re
import statistics
import sys
import tempfile
import time

import ipyparallel

import mpicoll.notebook
from mpicoll._launch.mpiexec import launch_command


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def report(name, samples):
    print(f"{name}: median {statistics.median(samples):.3f} s, worst {max(samples):.3f} s")


def raise_beside(world, other):
    world.barrier()
    if world.rank == 1:
        raise RuntimeError(f"at {time.time()}")
    other(world)


def raise_to_end(cluster, other):
    try:
        cluster.run(raise_beside, other)
    except mpicoll.notebook.CellError as error:
        return time.time() - float(re.search(r"at (\d+\.\d+)", str(error))[1])
    raise AssertionError("the call did not fail")


def time_ours():
    started = time.perf_counter()
    with mpicoll.notebook.start(2) as cluster:
        report("start", [time.perf_counter() - started])
        report("empty call", [seconds(lambda: cluster.run(lambda _: None)) for _ in range(50)])
        for name, other, repeats in [
            ("in a collective", lambda world: world.barrier(), 10),
            ("asleep", lambda _: time.sleep(60), 3),
            ("in compiled code", lambda _: os.system("sleep 2.5"), 2),
        ]:
            samples = []
            for _ in range(repeats):
                samples.append(raise_to_end(cluster, other))
                cluster.run(lambda world: world.barrier())
            report(f"from the raise to the end, with the other rank {name}", samples)


def time_ipyparallel():
    argv = launch_command([], 2).argv
    with tempfile.TemporaryDirectory() as folder:
        cluster = ipyparallel.Cluster(
            engines="mpi",
            n=2,
            controller_ip="127.0.0.1",
            controller_location="127.0.0.1",
            profile_dir=folder,
            log_level=50,
        )
        cluster.config.MPILauncher.mpi_cmd = argv[: argv.index(sys.executable) - 2]
        started = time.perf_counter()
        with cluster as client:
            report("ipyparallel alone, start", [time.perf_counter() - started])
            view = client[:]
            calls = [seconds(lambda: view.apply_sync(lambda: None)) for _ in range(50)]
            report("ipyparallel alone, empty call", calls)


if __name__ == "__main__":
    time_ours()
    time_ipyparallel()
