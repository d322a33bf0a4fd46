"""Times the mpicoll backend beside gloo, through the torch.distributed API, on one node.

    mpicoll run -n 2 benchmarks/torch_backend.py

Both run in the same processes, in turn. A time is the median over samples of the slowest rank's.
"""

import argparse
import functools
import os
import tempfile
from time import perf_counter

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import mpicoll
import mpicoll.torch


def all_reduce(size, group):
    x = torch.zeros(size // 4)
    return lambda: dist.all_reduce(x, group=group)


def async_all_reduce(size, group):
    x = torch.zeros(size // 4)
    return lambda: dist.all_reduce(x, group=group, async_op=True).wait()


def all_gather(size, group):
    x = torch.zeros(size // 4)
    outputs = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    return lambda: dist.all_gather(outputs, x, group=group)


def ddp_step(width, group):
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Linear(width, 10))
    model = nn.parallel.DistributedDataParallel(network, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    images, labels = torch.randn(32, 64), torch.randint(10, (32,))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


# The title, what makes one call for a process group, and the calls in a sample.
CASES = [
    ("all_reduce, 1 KiB", functools.partial(all_reduce, 1 << 10), 30),
    ("all_reduce, 1 MiB", functools.partial(all_reduce, 1 << 20), 5),
    ("all_reduce, 16 MiB", functools.partial(all_reduce, 16 << 20), 2),
    ("all_reduce, 1 KiB, async_op", functools.partial(async_all_reduce, 1 << 10), 30),
    ("all_gather, 1 KiB", functools.partial(all_gather, 1 << 10), 30),
    ("DDP step, 26 thousand weights", functools.partial(ddp_step, 128), 5),
    ("DDP step, 4.3 million weights", functools.partial(ddp_step, 2048), 2),
]


def microseconds(world, contestants, calls, samples):
    warmups = 3
    seconds = np.empty((len(contestants), warmups + samples))
    for sample in range(warmups + samples):
        for index, call in list(enumerate(contestants))[:: 1 if sample % 2 else -1]:
            world.barrier()
            start = perf_counter()
            for _ in range(calls):
                call()
            seconds[index, sample] = perf_counter() - start
    return np.median(world.allreduce(seconds[:, warmups:], op="max"), axis=1) / calls * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=21)
    samples = parser.parse_args().samples
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    world = mpicoll.init()
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(world.broadcast_object(os.path.join(folder, "store")))
        mpicoll.torch.init_process_group(store=store)
        groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
        if world.rank == 0:
            print(f"{'':30}{'mpicoll (us)':>14}{'gloo (us)':>12}{'speed-up':>10}")
        for title, make, calls in CASES:
            ours, gloo = microseconds(world, [make(group) for group in groups], calls, samples)
            if world.rank == 0:
                print(f"{title:30}{ours:14.1f}{gloo:12.1f}{gloo / ours:10.2f}", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
