"""Gradient descent that saves its state when Slurm asks it to stop, and resumes from there.

sbatch slurm/preemptible.sbatch examples/preemptible.py --steps 100000
mpicoll run -n 2 examples/preemptible.py --checkpoint fit.npz
"""

import argparse
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import mpicoll

Vector = NDArray[np.float64]
TRUE_WEIGHTS = np.linspace(-1, 1, 32)
BATCH = 256
LEARNING_RATE = 0.01
CHECKPOINT_VERSION = 1
SAVE_EVERY = 1000  # A node that fails gives no notice.


def main() -> int:
    mpicoll.watch_signals()  # First, since the signals end the process until now.

    parser = argparse.ArgumentParser(description="Fit a linear model, across requeues.")
    parser.add_argument("--steps", type=int, default=10_000, help="default: 10000")
    parser.add_argument(
        "--checkpoint",
        type=Path,
        # A requeued job keeps its id, and two jobs never share one.
        default=f"checkpoint-{os.environ.get('SLURM_JOB_ID', 'local')}.npz",
        help="on a file system that all nodes share (default: checkpoint-JOB.npz)",
    )
    args = parser.parse_args()

    world = mpicoll.init()
    state = None
    if world.rank == 0:
        try:
            state = load(args.checkpoint)
            save(args.checkpoint, *state)  # Learn now, not at the last minute, if that fails.
            print(f"starting at step {state[0]}", flush=True)
        except (OSError, ValueError) as error:
            state = None
            print(f"cannot use {args.checkpoint}: {error}", file=sys.stderr)
    if (state := world.broadcast_object(state)) is None:
        return 1

    step, weights = state
    # The answer is the same on all ranks, so all leave the loop at the same step.
    while step < args.steps and not world.stop_requested():
        weights -= LEARNING_RATE * world.allreduce(gradient(weights, step, world.rank), op="mean")
        step += 1
        if step % SAVE_EVERY == 0 and world.rank == 0:
            save(args.checkpoint, step, weights)

    is_finished = step >= args.steps
    if world.rank == 0:
        save(args.checkpoint, step, weights)
        error = np.abs(weights - TRUE_WEIGHTS).max()
        ending = "finished" if is_finished else "stopped"
        print(f"{ending} at step {step}, error {error:.10g}", flush=True)
    world.barrier()  # A rank that exits non-zero ends the others, so wait for the checkpoint.
    return 0 if is_finished else os.EX_TEMPFAIL


def gradient(weights: Vector, step: int, rank: int) -> Vector:
    # Seeded by step, so a resumed run sees the batches that an unbroken one would.
    random = np.random.default_rng([step, rank])
    inputs = random.standard_normal((BATCH, len(weights)))
    targets = inputs @ TRUE_WEIGHTS + 0.1 * random.standard_normal(BATCH)
    return inputs.T @ (inputs @ weights - targets) / BATCH


def save(path: Path, step: int, weights: Vector) -> None:
    """Replaces the old checkpoint in one move, so that a kill leaves one or the other whole."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        np.savez(file, version=CHECKPOINT_VERSION, step=step, weights=weights)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load(path: Path) -> tuple[int, Vector]:
    if not path.exists():
        return 0, np.zeros_like(TRUE_WEIGHTS)
    if zipfile.is_zipfile(path):
        with np.load(path) as saved:
            if saved.get("version") == CHECKPOINT_VERSION and {"step", "weights"} <= set(saved):
                return int(saved["step"]), saved["weights"]
    raise ValueError("it is not a checkpoint of this program. Name another with --checkpoint")


if __name__ == "__main__":
    sys.exit(main())
