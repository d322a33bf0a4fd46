"""The heat equation on a plate whose top and bottom are joined, and whose sides are held at 0.

mpicoll run -n 4 examples/heat.py --picture heat.png       # needs matplotlib
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import mpicoll

Field = NDArray[np.float64]


def hot_bars(size: int) -> Field:
    field = np.zeros((size, size))
    field[size // 16 : size // 2, size // 4 : size // 3] = 100
    field[2 * size // 3 : 3 * size // 4, size // 3 : 15 * size // 16] = 100
    return field


def relax(u: Field) -> Field:
    """One explicit step, of all but the ghost cells."""
    middle = u[1:-1, 1:-1]
    return middle + 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * middle)


def main() -> None:
    parser = argparse.ArgumentParser(description="Spread heat over a plate, on MPI ranks.")
    parser.add_argument("--size", type=int, default=128, help="cells a side (default: 128)")
    parser.add_argument("--steps", type=int, default=200, help="default: 200")
    parser.add_argument("--picture", help="an image file for the start and the end, side by side")
    parser.add_argument("--save", help="a .npy file for the end")
    args = parser.parse_args()
    if args.size < 1 or args.steps < 0:
        parser.error("--size must be at least 1, and --steps at least 0")

    world = mpicoll.init()
    grid = world.grid((args.size, args.size), periodic=(True, False))
    start = hot_bars(args.size) if world.rank == 0 else None
    u = grid.scatter(start, halo=1)  # ghost cells beyond the sides stay 0
    for _ in range(args.steps):
        grid.fill_halo(u, halo=1)
        u[1:-1, 1:-1] = relax(u)
    end = grid.gather(u, halo=1)

    if world.rank == 0:
        print(f"hottest {end.max():.6f}, mean {end.mean():.6f}, on {grid.dims} ranks")
        if args.save:
            np.save(args.save, end)
        if args.picture:
            from matplotlib.image import imsave

            gap = np.full((args.size, 4), np.nan)
            imsave(args.picture, np.hstack([start, gap, end]), cmap="inferno", vmin=0, vmax=100)


if __name__ == "__main__":
    main()
