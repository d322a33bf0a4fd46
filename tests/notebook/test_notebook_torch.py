"""Training goes on in the cell after an error, with the same model and optimizer."""

import importlib.util

import pytest

pytest.importorskip("ipyparallel")

from kernels import start_cluster, start_kernel

pytestmark = [
    pytest.mark.wide,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch"),
]


@pytest.fixture(scope="module")
def kernel():
    with start_kernel() as kernel:
        start_cluster(kernel, (2,))
        kernel.run("""
            %%px
            import copy, torch, torch.distributed as dist, mpicoll.torch
            from torch import nn
            from torch.distributed.fsdp import fully_shard

            dist.init_process_group("mpicoll")
            assert os.environ["RANK"] == str(world.rank)
            failing = {}

            def fail(where):
                if world.rank in failing.get(where, ()):
                    failing.clear()
                    raise KeyError(where)

            class Trap(nn.Module):
                def forward(self, x):
                    fail("forward")
                    x.register_hook(lambda _: fail("backward"))
                    return x

            def build():
                torch.manual_seed(0)
                return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Trap(), nn.Linear(4, 4))

            def loss(model, rank):
                return model(torch.arange(12.0).view(3, 4).sin() * (rank + 1)).square().sum()

            def train(steps):
                for _ in range(steps):
                    optimizer.zero_grad()
                    loss(model, world.rank).backward()
                    fail("step")
                    optimizer.step()

            def check_gradients(weights, gradients):
                plain = build()
                nn.utils.vector_to_parameters(weights, plain.parameters())
                (loss(plain, 0) / 2 + loss(plain, 1) / 2).backward()
                expected = [weight.grad for weight in plain.parameters()]
                torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)

            model = nn.parallel.DistributedDataParallel(build(), bucket_cap_mb=1e-5)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
            train(2)
        """)
        yield kernel


@pytest.mark.parametrize(
    ("where", "ranks"), [("forward", [1]), ("backward", [0]), ("backward", [0, 1]), ("step", [1])]
)
def test_ddp_trains_on_with_equal_weights(kernel, where, ranks):
    shown = kernel.fail(f"%px failing = {{{where!r}: {ranks}}}; train(2)")
    assert f"raised KeyError: '{where}'" in shown
    outcome = kernel.run("""
        %%px
        failing.clear()
        train(2)
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        assert torch.equal(*world.allgather(weights))
        train(1)
        check_gradients(weights, [weight.grad for weight in model.parameters()])
    """)
    assert ("rank 1 with other weights" in outcome.stderr) == (where == "step"), outcome


def test_fsdp_trains_on(kernel):
    kernel.run("""
        %%px
        sharded = build()
        for part in sharded[0], sharded[3], sharded:
            fully_shard(part)
    """)
    kernel.fail("%px failing = {'backward': [1]}; loss(sharded, world.rank).backward()")
    kernel.run("""
        %%px
        failing.clear()
        sharded.zero_grad()
        loss(sharded, world.rank).backward()
        gradients = [weight.grad.full_tensor() for weight in sharded.parameters()]
        check_gradients(nn.utils.parameters_to_vector(build().parameters()).detach(), gradients)
    """)
