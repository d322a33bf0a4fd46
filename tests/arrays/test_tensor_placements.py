"""Runs tests/ranks on real torch's CPU tensors."""

import importlib.util

import pytest
from jobs import TESTS, run_script, run_suite

pytestmark = [
    pytest.mark.wide,
    pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch"),
]

# The files whose arrays follow TEST_ARRAYS.
ON_TENSORS = [
    TESTS / f"ranks/test_{name}.py"
    for name in ("cpu_tensors", "many", "messages", "properties", "reductions", "work")
]


@pytest.mark.parametrize(
    ("ranks", "arrays"), [(2, "torch-cpu"), ((2, 1), "torch-cpu,numpy")], ids=str
)
def test_the_suite_passes_on_cpu_tensors(ranks, arrays):
    job = run_suite(*ON_TENSORS, "-rp", ranks=ranks, env={"TEST_ARRAYS": arrays})
    assert "test_results_have_no_history" in job.stdout, job


def test_bfloat16_without_ml_dtypes_and_a_rank_without_torch():
    job = run_script(
        """
        import sys

        sys.modules["ml_dtypes"] = None
        import numpy as np
        import mpicoll

        world = mpicoll.init()
        if world.rank == 0:
            import torch

            world.broadcast(torch.arange(3))
        else:
            received = world.broadcast()
            assert type(received) is np.ndarray and received.tolist() == [0, 1, 2]
            assert "torch" not in sys.modules
            import torch

        x = torch.tensor([[1.5, 2], [3, -4]], dtype=torch.bfloat16, requires_grad=True)
        out = torch.zeros(2, 2, dtype=torch.bfloat16).T
        for _ in range(2):
            assert torch.equal(world.allreduce(x), 2 * x)
            assert torch.equal(world.allreduce(x.T, out=out), 2 * x.T)
            assert torch.equal(world.alltoall(list(x)), x[[world.rank] * 2])
            assert torch.equal(world.broadcast(None if world.rank else x), x)
        print("<finished>")
        """,
        ranks=2,
        timeout=120,
        env={"MPICOLL_TRANSPORT": None},
    )
    assert (job.returncode, job.stdout.count("<finished>")) == (0, 2), job
