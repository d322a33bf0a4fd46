"""torch.compile and torch.distributed.checkpoint over the backend."""

import copy
import tempfile
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_cases import LAST, RANK, SIZE, assert_same, values

import mpicoll

pytestmark = pytest.mark.usefixtures("gloo")


class Network(nn.Sequential):
    def forward(self, x):  # dynamo skips torch's own
        return self[3](self[2](self[1](self[0](x))))


def network(seed=0):
    torch.manual_seed(seed)
    return Network(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def sharded(model):
    mesh = init_device_mesh("cpu", (SIZE,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(values((5, 4), salt=step)).square().mean().backward()
        optimizer.step()
    return optimizer


def whole(model):
    return [w.full_tensor() if hasattr(w, "full_tensor") else w for w in model.parameters()]


@pytest.fixture
def folder():
    world = mpicoll.init()
    with tempfile.TemporaryDirectory() as own:
        yield world.broadcast_object(own)
        world.barrier()


@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_a_compiled_model_trains_as_the_eager_one(wrap):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    eager, compiled = wrap(network()), wrap(network())
    train(eager)
    train(torch.compile(compiled, backend=backend))
    torch.compiler.reset()
    assert graphs
    assert_same(whole(compiled), whole(eager))


def test_a_compiled_function_makes_calls_of_every_manner():
    @torch.compile(backend="aot_eager")
    def total(x):
        dist.all_reduce(traced := x * 2)
        dist.broadcast(shared := x + 1, LAST)
        dist.all_reduce(waited := x * 3, async_op=True).wait()
        future = dist.all_reduce(x * 4, async_op=True).get_future()
        return traced + shared + waited + future.then(lambda done: done.value()[0]).wait()

    assert total(torch.ones(2)).tolist() == [9 * SIZE + 2] * 2


def test_the_all_gather_that_inductor_makes_of_buckets(gloo):
    functional = torch.ops._c10d_functional
    for group in dist.group.WORLD, gloo:
        out = torch.zeros(3 * SIZE)
        functional.all_gather_into_tensor_out(values((3,)), SIZE, group.group_name, out=out)
        expected = torch.cat([values((3,), rank=peer) for peer in range(SIZE)])
        assert_same(functional.wait_tensor(out), expected)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_full_state_dicts_go_to_rank_0_and_back(wrap):
    trained, fresh = wrap(network()), wrap(network(seed=1))
    optimizers = train(trained), train(fresh, steps=0)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(trained, options=options)
    moments = get_optimizer_state_dict(trained, optimizers[0], options=options)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(fresh, {} if RANK else weights, options=options)
    set_optimizer_state_dict(fresh, optimizers[1], {} if RANK else moments, options=options)
    assert_same(whole(fresh), whole(trained))
    options = StateDictOptions(full_state_dict=True)
    ours, expected = (
        get_optimizer_state_dict(*pair, options=options)["state"]
        for pair in zip((fresh, trained), optimizers[::-1], strict=True)
    )
    assert_same(ours, expected)


@pytest.mark.parametrize("is_on_a_new_group", [False, True])
def test_training_goes_on_during_an_async_save(is_on_a_new_group, folder):
    """Rank 0's saving thread makes its calls before the step's, and the others' after them."""
    group = dist.new_group() if is_on_a_new_group else None
    model, reference = (DistributedDataParallel(network(), process_group=group) for _ in range(2))
    may_save, has_begun = threading.Event(), threading.Event()

    class Planner(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            has_begun.set()
            assert RANK == 0 or may_save.wait(120)
            return super().create_local_plan()

    state = {"weights": dict(model.named_parameters()), f"rank {RANK}": values((3,))}
    expected = copy.deepcopy(state)
    saving = dcp.async_save(state, checkpoint_id=folder, process_group=group, planner=Planner())
    assert has_begun.wait(120)
    train(model, steps=5)
    may_save.set()
    train(reference, steps=5)
    saving.result()
    assert_same(whole(model), whole(reference))
    dcp.load(state, checkpoint_id=folder, process_group=group)
    assert_same(state, expected)
    if group:
        dist.destroy_process_group(group)
