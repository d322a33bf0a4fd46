"""The fused calls on 200 small arrays, against a loop of blocking mpi4py calls over the same ones.

mpicoll run -n 2 benchmarks/many.py

Both sides run at THREAD_SINGLE, and take turns. The loop's arguments are made beforehand, with
their MPI datatypes. A figure is the median over the turns of the slowest rank's time.
"""

import statistics
import time

import mpi4py
import numpy as np

mpi4py.rc.thread_level = "single"

from mpi4py import MPI  # noqa: E402

import mpicoll  # noqa: E402

COUNT, TURNS, REPEATS = 200, 41, 10
SHAPES = [(4,), (16,), (8, 8), (3, 3, 4), (100,)]

world = mpicoll.init()
comm = world.mpi_comm


def microseconds(*calls):
    samples = np.empty((TURNS, len(calls)))
    for turn, index in np.ndindex(samples.shape):
        calls[index]()
        comm.Barrier()
        start = time.perf_counter()
        for _ in range(REPEATS):
            calls[index]()
        samples[turn, index] = (time.perf_counter() - start) / REPEATS * 1e6
    return [statistics.median(column) for column in world.allreduce(samples, op="max").T]


def compare(dtypes):
    xs = [
        np.full(SHAPES[index % len(SHAPES)], world.rank + index, dtypes[index % len(dtypes)])
        for index in range(COUNT)
    ]
    outs, raw_outs = ([np.zeros_like(x) for x in xs] for _ in range(2))
    named, named_outs = ({f"layer{i}": x for i, x in enumerate(group)} for group in (xs, outs))
    types = [MPI.Datatype.fromcode(x.dtype.char) for x in xs]
    pairs = [([x, t], [out, t]) for x, out, t in zip(xs, raw_outs, types, strict=True)]
    targets = [target for _, target in pairs]

    def allreduce_each(allreduce=comm.Allreduce):
        for source, target in pairs:
            allreduce(source, target)

    def allreduce_each_into_new(allreduce=comm.Allreduce, empty_like=np.empty_like):
        results = list(map(empty_like, xs))
        for (source, _), result, datatype in zip(pairs, results, types, strict=True):
            allreduce(source, (result, datatype))

    def broadcast_each(broadcast=comm.Bcast):
        for target in targets:
            broadcast(target)

    for name, fused, loop in [
        ("allreduce_many, list", lambda: world.allreduce_many(xs, out=outs), allreduce_each),
        (
            "allreduce_many, dict",
            lambda: world.allreduce_many(named, out=named_outs),
            allreduce_each,
        ),
        ("allreduce_many, no out", lambda: world.allreduce_many(xs), allreduce_each),
        ("  the loop allocates too", lambda: world.allreduce_many(xs), allreduce_each_into_new),
        ("broadcast_many, list", lambda: world.broadcast_many(outs, out=outs), broadcast_each),
    ]:
        ours, raw = microseconds(fused, loop)
        assert all(map(np.array_equal, outs, raw_outs))
        if world.rank == 0:
            print(f"{name:24}{len(dtypes):7}{ours:10.1f}{raw:10.1f}{raw / ours:7.1f}")


if world.rank == 0:
    print(f"{MPI.get_vendor()[0]}, {world.size} ranks, transport {world.transport}")
    print(f"{'call':24}{'dtypes':>7}{'fused us':>10}{'loop us':>10}{'ratio':>7}")
compare(["float32"])
compare(["float32", "float64", "int64"])
