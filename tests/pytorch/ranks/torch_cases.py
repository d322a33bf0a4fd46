"""What the tests of the torch.distributed backend share."""

import importlib.util
import sys

import pytest
import torch
import torch.distributed as dist

import mpicoll

RANK, SIZE = mpicoll.init().rank, mpicoll.init().size
LAST = SIZE - 1
HAS_CUDA = torch.cuda.is_available() and importlib.util.find_spec("cupy") is not None
# What tests steer the GPU double with, if the CUDA tensors are its.
DOUBLE = (
    importlib.import_module("simulated_gpu.control") if "simulated_cuda" in sys.modules else None
)

needs_peers = pytest.mark.skipif(SIZE == 1, reason="needs several ranks")

IS_OLD_TORCH = not hasattr(dist, "all_gather_single")  # before 2.13
if IS_OLD_TORCH:
    ALL_GATHER_SINGLE = dist.all_gather_into_tensor
    REDUCE_SCATTER_SINGLE = dist.reduce_scatter_tensor
    PREMUL_SUM = dist._make_nccl_premul_sum
    UNSORTED = {}
else:
    ALL_GATHER_SINGLE = dist.all_gather_single
    REDUCE_SCATTER_SINGLE = dist.reduce_scatter_single
    PREMUL_SUM = dist.ReduceOp.PREMUL_SUM
    UNSORTED = {"sort_ranks": False}


def values(shape, dtype=torch.float32, *, rank=RANK, salt=0):
    """They differ by rank and index, and are small enough to add and multiply exactly."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    real, imaginary = torch.randint(-3, 4, (2, *shape), generator=generator)
    if dtype == torch.bool:
        return real > 0
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype).clone()


def skip_on_the_double(device, lacking):
    if DOUBLE and device == "cuda":
        pytest.skip(f"the simulated CUDA has no {lacking}")


def assert_same(ours, expected, **tolerances):
    torch.testing.assert_close(ours, expected, check_device=False, **tolerances)
