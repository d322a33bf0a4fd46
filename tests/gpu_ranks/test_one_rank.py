"""Groups of one rank, for which NCCL has a path of its own."""

import cupy
import numpy as np
import pytest

pytestmark = pytest.mark.mpi

# At each of these, some dtype's elements do not divide among the blocks of NCCL's kernel.
LENGTHS = (1, 2049, 4097, 8193, 32 * 8192 + 31)


@pytest.mark.parametrize("call", ["allreduce", "reduce", "reduce_scatter"])
def test_one_ranks_reduction_writes_every_element(world, call):
    with world.split(world.rank) as alone:
        blocking, starter = getattr(alone, call), getattr(alone, f"i{call}")
        # A repeated call takes a shorter path.
        manners = (blocking, blocking, lambda *args, **options: starter(*args, **options).wait())
        for dtype in ("f2", "f4", "f8", "c8"):
            for length in LENGTHS:
                values = (np.arange(length) % 100 + 1).astype(dtype)
                x = cupy.asarray(values[None] if call == "reduce_scatter" else values)
                for op in ("sum", "mean"):
                    for turn, manner in enumerate(manners):
                        out = cupy.zeros(length, dtype)
                        manner(x, op=op, out=out)
                        assert np.array_equal(out.get(), values), (dtype, length, op, turn)
