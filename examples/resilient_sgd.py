"""Least squares by data-parallel SGD that loses a rank in mid-run, and finishes.

mpicoll run --resilient -n 4 examples/resilient_sgd.py
"""

import argparse
import os
import signal

import numpy as np

import mpicoll

BATCH, FEATURES, RATE = 64, 16, 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--victim", type=int, default=0, help="the rank that dies; -1 for none")
    parser.add_argument("--at", type=int, default=80, help="the step in which it dies")
    options = parser.parse_args()

    world = mpicoll.init(timeout=30)
    truth = np.linspace(-1, 1, FEATURES)
    weights = np.zeros(FEATURES)
    group = mpicoll.Managed(
        world, state_dict=weights.copy, load_state_dict=lambda state: np.copyto(weights, state)
    )

    while group.step < options.steps:
        group.begin_step()
        # The batch depends on the step alone and is dealt to whoever is left, so a step that is
        # redone sees the same data.
        batch = np.random.default_rng(group.step).normal(size=(BATCH, FEATURES))
        mine = batch[group.rank :: group.size]
        gradient = mine.T @ (mine @ weights - mine @ truth) / BATCH
        if (world.rank, group.step) == (options.victim, options.at):
            os.kill(os.getpid(), signal.SIGKILL)
        group.allreduce(gradient, out=gradient)
        if group.should_commit():  # nothing may change the state before this
            weights -= RATE * gradient

    group.close()
    if group.rank == 0:
        error = np.abs(weights - truth).max()
        print(f"{group.step} steps, {group.size} of {world.size} ranks left, error {error:.3e}")


if __name__ == "__main__":
    main()
