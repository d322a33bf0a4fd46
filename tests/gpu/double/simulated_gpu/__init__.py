"""A strict simulation of CUDA devices and NCCL, under the doubles of CuPy and torch.

It is a package of its own so that importing the torch double does not import CuPy.
Tests steer it through `cupy._double`, which is `simulated_gpu.control`.
"""
