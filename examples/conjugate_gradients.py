"""Conjugate gradients whose every iterate has the same bits on any number of ranks.

mpicoll run -n 3 examples/conjugate_gradients.py [UNKNOWNS]

An allreduce of local dot products rounds differently for each split. fsum rounds once.
"""

import sys

import numpy as np

import mpicoll


def solve(world, b, tolerance=1e-10):
    """This rank's block of x in A x = b, where A has 2.01 on its diagonal and -1 beside it."""
    # Ranks beyond the number of unknowns have empty blocks, and are nobody's neighbours.
    busy = world.allreduce(min(len(b), 1))
    left = world.rank - 1 if 0 < world.rank < busy else None
    right = world.rank + 1 if world.rank + 1 < busy else None

    def times_a(v):
        padded = np.pad(v, 1)
        world.sendrecv(v[-1:], right, left, out=padded[:1])
        world.sendrecv(v[:1], left, right, out=padded[-1:])
        return 2.01 * v - padded[:-2] - padded[2:]

    x, r, p = np.zeros_like(b), b, b
    steps, rr = 0, world.fsum(r * r)
    goal = tolerance**2 * rr
    while rr > goal:  # All ranks have the same rr, so all stop at the same step.
        ap = times_a(p)
        alpha = rr / world.fsum(p * ap)
        x, r = x + alpha * p, r - alpha * ap
        previous, rr = rr, world.fsum(r * r)
        p = r + rr / previous * p
        steps += 1
    return x, steps, np.sqrt(rr)


if __name__ == "__main__":
    world = mpicoll.init()
    unknowns = int(sys.argv[1]) if sys.argv[1:] else 10_000
    b = world.scatterv(np.random.default_rng(0).normal(size=unknowns) if world.rank == 0 else None)
    x, steps, residual = solve(world, b)
    total = world.fsum(x)
    if world.rank == 0:
        print(f"{steps} steps, residual {residual}, sum of x {total}")
