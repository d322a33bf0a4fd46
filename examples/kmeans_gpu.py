"""kmeans.py on GPUs, with CuPy: each rank keeps its shard on its GPU, and NCCL sums the centres.

mpicoll run -n 2 examples/kmeans_gpu.py                    # a rank for each GPU
sbatch slurm/kmeans_gpu.sbatch points.npy --clusters 5
"""

import sys

import cupy
from kmeans import MAX_STEPS, Matrix, main

import mpicoll


def fit(world: mpicoll.Group, shard: Matrix, centres: Matrix) -> tuple[int, float]:
    """Lloyd's algorithm from these centres. Return the number of steps and the inertia."""
    if world.device is None:
        sys.exit(f"rank {world.rank} has no GPU. Ask for one for each rank, or run kmeans.py")
    cupy.cuda.Device(world.device).use()
    # Measured from one of the points, so that a far origin costs `nearest` no digits.
    origin = centres[0]
    points, means = cupy.asarray(shard - origin), cupy.asarray(centres - origin)

    members = nearest(points, means)
    steps, any_moved = 0, True
    while any_moved and steps < MAX_STEPS:
        # The same calls as on the host. Their results are on the GPU too.
        sums, sizes = world.allreduce_many([members.T @ points, members.sum(axis=0)])
        means = cupy.where(sizes[:, None] > 0, sums / sizes[:, None], means)

        previous, members = members, nearest(points, means)
        any_moved = bool(world.allreduce((members != previous).any(), op="or"))
        steps += 1
    return steps, float(world.allreduce(((points - members @ means) ** 2).sum()))


def nearest(points: cupy.ndarray, means: cupy.ndarray) -> cupy.ndarray:
    """A row for each point, with 1 at its nearest mean and 0 elsewhere."""
    # The squared distance, without the point's own square, which is the same for all means.
    labels = ((means**2).sum(axis=1) - 2 * (points @ means.T)).argmin(axis=1)
    return (labels[:, None] == cupy.arange(len(means))).astype(points.dtype)


if __name__ == "__main__":
    sys.exit(main(fit))
