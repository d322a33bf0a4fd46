"""A task farm: rank 0 hands out the next task to whichever worker is free.

    mpicoll run -n 4 examples/task_farm.py

A task that raises is reported, and its worker goes on to the next.
"""

import traceback

import numpy as np

import mpicoll

TASKS = [(size, seed) for size in (40, 10, 0, 30, 20) for seed in range(3)]


def smallest_eigenvalue(size, seed):
    """Of a random symmetric matrix. One of size 0 has none, and raises."""
    matrix = np.random.default_rng(seed).normal(size=(size, size))
    return float(np.linalg.eigvalsh(matrix + matrix.T)[0])


def attempt(task):
    try:
        return task, smallest_eigenvalue(*task), None
    except Exception as error:
        return task, None, traceback.format_exception_only(error)[-1].strip()


def hand_out(world, tasks):
    """Yields each task's outcome. None tells a worker to stop."""
    tasks, busy = iter(tasks), 0
    free = list(range(1, world.size))
    while free or busy:
        for worker in free:
            task = next(tasks, None)
            world.send_object(task, worker)
            busy += task is not None
        free = []
        if busy:
            outcome, worker = world.recv_object(mpicoll.ANY_SOURCE, return_source=True)
            free, busy = [worker], busy - 1
            yield outcome
    yield from map(attempt, tasks)  # any that are left: it has no workers


def main(world):
    if world.rank > 0:
        while (task := world.recv_object(0)) is not None:
            world.send_object(attempt(task), 0)
        return None
    return sorted(hand_out(world, TASKS))


if __name__ == "__main__":
    for task, value, error in main(mpicoll.init()) or ():
        print(task, f"failed with {error}" if error else f"{value:.6f}")
