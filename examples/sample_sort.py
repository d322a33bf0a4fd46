"""Sorts keys that are spread over the ranks, and leaves an equal share on each.

mpicoll run -n 4 examples/sample_sort.py
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import mpicoll

SAMPLES_A_RANK = 64


def sample_sort(world: mpicoll.Group, keys: NDArray[Any]) -> NDArray[Any]:
    """This rank's block of `np.sort` of all keys, as by `np.array_split`."""
    samples = np.sort(world.allgatherv(keys[:: len(keys) // SAMPLES_A_RANK + 1]))
    cuts = np.arange(1, world.size) * len(samples) // world.size
    splitters = samples[cuts] if len(samples) else samples
    bucket = world.exchange(keys, np.searchsorted(splitters, keys))
    return world.redistribute(np.sort(bucket), 0, 0)  # the buckets were only roughly equal


def main() -> None:
    world = mpicoll.init()
    keys = np.random.default_rng(world.rank).exponential(size=100_000)
    block = sample_sort(world, keys)

    ends = world.gather(block[[0, -1]])
    for rank, (first, last) in enumerate([] if ends is None else ends):
        print(f"rank {rank} has the keys from {first:.4f} to {last:.4f}")


if __name__ == "__main__":
    main()
