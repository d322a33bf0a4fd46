"""Runs tests/ranks on real torch's CPU tensors."""

import importlib.util
import sys

import pytest
from faults import check
from jobs import TESTS, run_script, run_suite

sys.path.append(str(TESTS / "gpu"))
from test_gpu_placements import over_the_double

pytestmark = [
    pytest.mark.wide,
    pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch"),
]

# The files whose arrays follow TEST_ARRAYS.
ON_TENSORS = [
    TESTS / f"ranks/test_{name}.py"
    for name in ("cpu_tensors", "many", "messages", "properties", "reductions", "work")
] + [TESTS / "ranks/test_folds.py", TESTS / "ranks/test_fsum.py"]


@pytest.mark.parametrize(
    ("ranks", "arrays"), [(2, "torch-cpu"), ((2, 1), "torch-cpu,numpy")], ids=str
)
def test_the_suite_passes_on_cpu_tensors(ranks, arrays):
    job = run_suite(*ON_TENSORS, "-rp", ranks=ranks, env={"TEST_ARRAYS": arrays})
    assert "test_results_have_no_history" in job.stdout, job


@pytest.mark.parametrize("ranks", [3, pytest.param((2, 1), marks=pytest.mark.full)], ids=str)
def test_autograd(ranks):
    run_suite(TESTS / "arrays/ranks", ranks=ranks)


def test_autograd_on_the_doubles_cuda_tensors():
    check(
        """
        import cupy, torch

        world = mpicoll.init()
        cupy.cuda.Device(world.device).use()

        def full(value, shape=(2,)):
            return torch.from_numpy(np.full(shape, value, "f4")).cuda()

        x = full(1).requires_grad_()
        for result, shape, wanted in [
            (world.allreduce(x), (2,), 3),
            (world.iallgather(x).wait_stream(), (2, 2), 3),
            (world.ibroadcast(None if world.rank else x).wait(), (2,), None if world.rank else 3),
        ]:
            assert result.is_cuda and result.requires_grad
            gradient = result.grad_fn.apply(full(world.rank + 1, shape))[-1]
            assert (gradient and gradient.cpu().numpy().tolist()) == (wanted and [wanted] * 2)
        with raises(RuntimeError, "has no gradient"):
            world.allreduce(x, op="max").grad_fn.apply(full(1))

        outs = [full(0), full(0), full(0)]
        world.allreduce(x, out=outs[0])
        world.iallreduce_many([x], out=outs[1:2]).wait()
        world.sendrecv(x, 1 - world.rank, 1 - world.rank, out=outs[2])
        assert all(out._version for out in outs) and not x._version
        """,
        ranks=2,
        env=over_the_double(),
    )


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
