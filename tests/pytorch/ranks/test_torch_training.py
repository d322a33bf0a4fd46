"""torch's own layers above the backend, each beside gloo."""

import pytest
import torch
import torch.distributed as dist
from faults import raises
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_cases import (
    DOUBLE,
    LAST,
    RANK,
    SIZE,
    assert_same,
    needs_peers,
    skip_on_the_double,
    values,
)

import mpicoll.torch
from mpicoll import MismatchError, PeerError


class Model(nn.Module):
    def __init__(self, *, sparse=False, unused=False, seed=RANK):
        super().__init__()
        torch.manual_seed(seed)  # DDP has to make the ranks' weights agree
        self.embedding = nn.Embedding(7, 16, sparse=sparse)
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 2))
        self.unused = nn.Linear(2, 2) if unused else None

    def forward(self, step):
        words = values((8,), torch.int64, salt=step) + 3
        return self.layers(self.embedding(words.to(self.embedding.weight.device))).square().mean()


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    return model.state_dict()


def ddp(variant, device, group):
    model = DistributedDataParallel(
        Model(sparse=variant == "sparse", unused=variant == "unused").to(device),
        process_group=group,
        bucket_cap_mb=25 if variant == "power_sgd" else 0.001,
        find_unused_parameters=variant == "unused",
        static_graph=variant == "static",
        gradient_as_bucket_view=variant == "static",
    )
    if variant == "hook":
        model.register_comm_hook(group, default_hooks.allreduce_hook)
    if variant == "power_sgd":  # its callbacks make calls, and wait for their futures
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        # The double objects to that part, which frees a tensor while another stream reads it.
        state.use_error_feedback = not DOUBLE
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    with model.join(enable=variant == "join"):
        return train(model, 3 + RANK * (variant == "join"))


@pytest.mark.parametrize(
    "variant", ["plain", "sparse", "unused", "static", "hook", "power_sgd", "join"]
)
def test_ddp_trains_as_on_gloo(variant, device, gloo):
    if variant == "sparse":
        skip_on_the_double(device, "sparse tensors")
    assert_same(ddp(variant, device, None), ddp(variant, "cpu", gloo), rtol=1e-4, atol=1e-4)


def test_calls_from_a_hooks_callbacks_keep_one_order_on_all_ranks(device):
    issued = []

    def hook(_, bucket):
        index, gradients = bucket.index(), bucket.buffer()

        def again(_):
            dist.all_reduce(gradients, dist.ReduceOp.AVG)
            issued.append((index, "callback"))
            return gradients

        future = dist.all_reduce(gradients, dist.ReduceOp.AVG, async_op=True).get_future()
        issued.append((index, "hook"))
        if RANK == LAST:  # so that its callback runs at once, and the others' may not
            future.wait()
        return future.then(again)

    def weights(hook):
        model = DistributedDataParallel(Model().to(device), bucket_cap_mb=0.0001)
        if hook:
            model.register_comm_hook(None, hook)
        return train(model)

    assert_same(weights(hook), weights(None), rtol=1e-4, atol=1e-4)
    assert max(index for index, _ in issued) > 1
    assert issued == [(index, who) for index, _ in issued[::2] for who in ("hook", "callback")]


@needs_peers
def test_backward_issues_every_bucket_before_any_peer_has(device):
    model, world = DistributedDataParallel(Model().to(device), bucket_cap_mb=0.0001), mpicoll.init()
    train(model, steps=2)  # after which DDP has cut its buckets
    loss, seen = model(0), []

    def look(_):
        seen.extend(call.state for call in mpicoll.torch.group_of().history())
        world.barrier()

    if RANK == 0:
        model.module.embedding.weight.register_hook(look)  # the last gradient
    else:
        world.barrier()
    loss.backward()
    assert RANK or seen.count("pending") > 1


@needs_peers
def test_backward_raises_our_error(device):
    group = dist.new_group()
    model = DistributedDataParallel(Model().to(device), process_group=group)
    loss = model(0)
    mpicoll.torch.group_of(group).label = "ahead" if RANK == LAST else ""
    with raises(MismatchError, "ahead", ranks=[LAST]):
        loss.backward()
    dist.destroy_process_group(group)


@needs_peers
def test_backward_names_a_rank_that_has_left(device):
    group = dist.new_group()
    model = DistributedDataParallel(Model().to(device), process_group=group)
    loss = model(0)
    if RANK != LAST:
        with raises((PeerError, mpicoll.GroupClosedError), ranks=[LAST]):
            loss.backward()
    dist.destroy_process_group(group)


def test_fully_shard_trains_as_on_gloo(device, gloo):
    skip_on_the_double(device, "storage that can be resized")

    def weights(mesh):
        model = Model(seed=0).to(mesh.device_type)
        fully_shard(model.layers, mesh=mesh)
        train(fully_shard(model, mesh=mesh))
        return [parameter.full_tensor() for parameter in model.parameters()]

    ours = weights(init_device_mesh(device, (SIZE,)))
    assert_same(ours, weights(DeviceMesh.from_group(gloo, "cpu")), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_functional_collectives(device, gloo):
    def results(group, x):
        pending = [
            functional.all_reduce(x, "max", group),
            functional.broadcast(x, LAST, group),
            functional.all_gather_tensor(x, 0, group),
            functional.reduce_scatter_tensor(x, "sum", 0, group),
            functional.all_to_all_single(x, None, None, group),
            *functional.all_reduce_coalesced([x, x[0]], "sum", group),
        ]
        return [tensor + 0 for tensor in pending]

    x = values((2 * SIZE, 3))
    assert_same(results(dist.group.WORLD, x.to(device)), results(gloo, x))
