"""Where RoundRobin helps, and what each wrapper adds to a small blocking call.

mpicoll run -n 2 benchmarks/round_robin.py
"""

import statistics
import time
from functools import partial

import numpy as np

import mpicoll

IN_FLIGHT = 16
SECONDS_A_ROW = 1.5

world = mpicoll.init()


def show(text):
    if world.rank == 0:
        print(text)


def medians(actions):
    """Seconds for each action on the slowest rank. They take turns, so drift affects all alike."""
    samples, started = [], time.perf_counter()
    while len(samples) < 6 or world.broadcast(time.perf_counter() - started) < SECONDS_A_ROW:
        times = []
        for action in actions:
            world.barrier()
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
        samples.append(world.allreduce(times, op="max"))
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def batch(group, arrays):
    mpicoll.wait_all([group.iallreduce(x, out=x) for x in arrays])


def batch_beside_a_busy_rank(group, arrays):
    """The last rank computes in Python, and looks in on its calls once a millisecond."""
    works = [group.iallreduce(x, out=x) for x in arrays]
    while world.rank == world.size - 1 and not works[-1].done():
        until = time.perf_counter() + 1e-3
        while time.perf_counter() < until:
            pass
    mpicoll.wait_all(works)


def small_calls(group, x):
    for _ in range(100):
        group.allreduce(x, out=x)


def round_robin(children):
    return mpicoll.RoundRobin([world.dup() for _ in range(children)])


nodes = world.allreduce(int(world.local_rank == 0))
show(f"{world.size} ranks on {nodes} node(s), over {world.transport}")
show(f"{IN_FLIGHT} iallreduce calls in flight: one group's time, and the speed-up by children")
show(f"{'bytes':>10}{'last rank':>11}{'one group':>14}{'2':>8}{'4':>8}")
groups = [world.dup(), round_robin(2), round_robin(4)]
for manner, action in (("waits", batch), ("computes", batch_beside_a_busy_rank)):
    for size in (8, 64 << 10, 4 << 20):
        arrays = [np.zeros(size // 4, np.float32) for _ in range(IN_FLIGHT)]
        plain, *others = medians([partial(action, group, arrays) for group in groups])
        gains = "".join(f"{plain / seconds:7.2f}x" for seconds in others)
        show(f"{size:10}{manner:>11}{plain * 1e3:11.2f} ms{gains}")

show("A blocking allreduce of 8 bytes")
named = {"plain": world, "ErrorSwallowing": mpicoll.ErrorSwallowing(world), "RoundRobin": groups[1]}
times = medians([partial(small_calls, group, np.zeros(2, np.float32)) for group in named.values()])
for name, seconds in zip(named, times, strict=True):
    show(f"{name:>16}{seconds * 1e4:9.2f} us")
