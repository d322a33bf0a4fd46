"""A small allreduce on CPU tensors, beside the same on NumPy arrays.

mpicoll run -n 2 benchmarks/tensors.py

The kinds take turns. A figure is the median over the turns of the slowest rank's time.
"""

import time

import numpy as np
import torch

import mpicoll

TURNS, REPEATS = 101, 200

world = mpicoll.init()


def microseconds(x, out):
    world.barrier()
    start = time.perf_counter()
    for _ in range(REPEATS):
        world.allreduce(x, out=out)
    return (time.perf_counter() - start) / REPEATS * 1e6


if world.rank == 0:
    print(f"{world.size} ranks, transport {world.transport}, torch {torch.__version__}")
    print(f"{'8 B allreduce':16}{'NumPy us':>10}{'tensor us':>10}")
xs = np.zeros(2, np.float32), torch.zeros(2)
for name, outs in [
    ("in place", xs),
    ("into out", (np.zeros(2, np.float32), torch.zeros(2))),
    ("no out", (None, None)),
]:
    samples = [list(map(microseconds, xs, outs)) for _ in range(TURNS)]
    on_numpy, on_tensor = np.median(world.allreduce(samples, op="max"), axis=0)
    if world.rank == 0:
        print(f"{name:16}{on_numpy:10.2f}{on_tensor:10.2f}")
