"""Shared by the tests that run on every rank with a GPU, real or double."""

import importlib.util
import os

import cupy
import pytest

double = getattr(cupy, "_double", None)

needs_double = pytest.mark.skipif(double is None, reason="looks inside the double")
needs_torch = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
USES_NCCL = os.environ.get("MPICOLL_TRANSPORT") != "mpi"
needs_nccl = pytest.mark.skipif(not USES_NCCL, reason="about NCCL")


def neighbours(group):
    return (group.rank + 1) % group.size, (group.rank - 1) % group.size


def late(value, length=1000):
    """An array of the value, which a chain of kernels on the current stream has yet to write."""
    x = cupy.zeros(length, "f4")
    for _ in range(2 if double else 200):
        x = x * 1
    return x + value
