"""Particles drift in a periodic box, and migrate to the rank that owns their strip of it.

mpicoll run -n 4 examples/particles.py
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import mpicoll

Particles = dict[str, NDArray[Any]]


def at_random(count: int) -> Particles:
    random = np.random.default_rng(0)
    return {
        "id": np.arange(count),
        "position": random.random((count, 2)),
        "velocity": random.normal(size=(count, 2)),
    }


def simulate(world: mpicoll.Group, particles: Particles, steps: int, dt: float) -> Particles:
    for _ in range(steps):
        position = (particles["position"] + dt * particles["velocity"]) % 1
        owner = (position[:, 0] * world.size).astype(int) % world.size  # 1.0 is at 0.0
        particles = world.exchange({**particles, "position": position}, owner)
    return particles


def main() -> None:
    world = mpicoll.init()
    start = at_random(10_000 if world.rank == 0 else 0)  # the first step deals them out
    mine = simulate(world, start, steps=100, dt=0.01)

    counts = world.gather(len(mine["id"]))
    if counts is not None:
        print(f"{counts.sum()} particles, by rank {counts.tolist()}")


if __name__ == "__main__":
    main()
