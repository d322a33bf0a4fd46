"""Distributed k-means: each rank holds a shard of the points, and all ranks share the centres.

mpicoll run -n 2 examples/kmeans.py                        # scikit-learn's digits
mpicoll run -n 4 examples/kmeans.py points.npy --clusters 5
"""

import argparse
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import mpicoll

Matrix = NDArray[np.float64]
MAX_STEPS = 300


def main(fit: Callable[[mpicoll.Group, Matrix, Matrix], tuple[int, float]]) -> int:
    parser = argparse.ArgumentParser(description="Cluster points with k-means, on MPI ranks.")
    parser.add_argument("file", nargs="?", help=".npy file, one point a row (default: digits)")
    parser.add_argument("--clusters", type=int, default=10, help="default: 10")
    parser.add_argument("--seed", type=int, default=0, help="for the first centres (default: 0)")
    args = parser.parse_args()

    world = mpicoll.init()
    points = centres = counts = None
    if world.rank == 0:
        try:
            points = load_points(args.file)
            centres = first_centres(points, args.clusters, args.seed)
            counts = uneven_counts(len(points), world.size)
            print(f"{len(points)} points of {points.shape[1]} features, in shards of {counts}")
        except (ImportError, OSError, ValueError) as error:
            print(f"cannot cluster {args.file or 'digits'}: {error}", file=sys.stderr)
    if world.broadcast_object(counts is None):  # Only rank 0 knows whether the input was bad.
        return 1

    # The other ranks pass None: shapes and dtypes travel with the data.
    shard = world.scatterv(points, counts=counts)
    steps, inertia = fit(world, shard, world.broadcast(centres))
    if world.rank == 0:
        print(f"{args.clusters} clusters after {steps} steps")
        print(f"inertia {inertia:.10g}, transport {world.gpu_transport or world.transport}")
    return 0


def fit(world: mpicoll.Group, shard: Matrix, centres: Matrix) -> tuple[int, float]:
    """Move `centres` by Lloyd's algorithm. Return the number of steps and the inertia."""
    labels = squared_distances(shard, centres).argmin(axis=1)
    steps, any_moved = 0, True
    while any_moved and steps < MAX_STEPS:
        sums = np.zeros_like(centres)
        np.add.at(sums, labels, shard)
        world.allreduce(sums, out=sums)  # In place.
        sizes = world.allreduce(np.bincount(labels, minlength=len(centres)))  # A new array.
        filled = sizes > 0
        centres[filled] = sums[filled] / sizes[filled, None]

        previous, labels = labels, squared_distances(shard, centres).argmin(axis=1)
        any_moved = bool(world.allreduce((labels != previous).any(), op="or"))
        steps += 1
    return steps, float(world.allreduce(((shard - centres[labels]) ** 2).sum()))


def squared_distances(points: Matrix, centres: Matrix) -> Matrix:
    return np.stack([((points - centre) ** 2).sum(axis=1) for centre in centres], axis=1)


def first_centres(points: Matrix, clusters: int, seed: int) -> Matrix:
    """k-means++: draw each centre in proportion to its squared distance from the earlier ones."""
    if not 1 <= clusters <= len(points):
        raise ValueError(f"{len(points)} points cannot make {clusters} clusters")
    random = np.random.default_rng(seed)
    chosen = [random.choice(len(points))]
    nearest = np.full(len(points), np.inf)
    while len(chosen) < clusters:
        nearest = np.minimum(nearest, ((points - points[chosen[-1]]) ** 2).sum(axis=1))
        if not nearest.any():
            raise ValueError(f"{len(chosen)} distinct points cannot make {clusters} clusters")
        chosen.append(random.choice(len(points), p=nearest / nearest.sum()))
    return points[chosen]


def uneven_counts(total: int, ranks: int) -> list[int]:
    """Split in the ratio 1 : 2 : 3 ..., to show that shards need not be equal."""
    shares = np.arange(ranks + 1).cumsum()
    return [int(count) for count in np.diff(total * shares // shares[-1])]


def load_points(path: str | None) -> Matrix:
    if path is None:
        from sklearn.datasets import load_digits

        return np.asarray(load_digits().data, dtype=np.float64)
    with open(path, "rb") as file:
        try:
            points = np.lib.format.read_array(file)
        except ValueError as error:
            raise ValueError(f"expected a .npy file of numbers ({error})") from None
    if points.ndim != 2 or points.size == 0:
        raise ValueError(f"expected one point a row, got an array of shape {points.shape}")
    if points.dtype.kind not in "biuf":
        raise ValueError(f"expected real numbers, got {points.dtype}")
    if not np.isfinite(points).all():
        raise ValueError("the points contain NaN or infinity")
    return points.astype(np.float64)


if __name__ == "__main__":
    sys.exit(main(fit))
