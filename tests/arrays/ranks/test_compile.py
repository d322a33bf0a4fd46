"""torch.compile leaves a Group call out of its graph, and runs it as written."""

import pytest
import torch

pytestmark = pytest.mark.mpi


def test_a_compiled_function_makes_calls(world):
    @torch.compile(backend="eager")
    def total(x):
        return (world.allreduce(x * 2) + world.iallreduce(x).wait()).sum()

    assert total(torch.ones(2)).item() == 6 * world.size
    total(x := torch.ones(2, requires_grad=True)).backward()
    assert x.grad.tolist() == [3 * world.size] * 2
