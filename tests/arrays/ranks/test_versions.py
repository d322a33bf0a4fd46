"""A write to a tensor bumps its version, so that backward() refuses what was overwritten."""

import pytest
import torch
import torch.distributed as dist

import mpicoll.torch

pytestmark = pytest.mark.mpi


def ones(*shape):
    return torch.ones(shape)


def strided(*shape):
    return torch.ones(*shape, 2)[..., 0]


def parameter(*shape):
    return torch.nn.Parameter(ones(*shape))


def calls(group, new):
    """Each method, with its arguments and its out."""
    n, after, before = group.size, (group.rank + 1) % group.size, (group.rank - 1) % group.size
    for method in "allreduce", "reduce", "scan", "exscan", "broadcast":
        yield method, [ones(2)], new(2)
    yield "allreduce", [x := new(2)], x
    yield "broadcast", [None if group.rank else ones(2)], new(2)
    for method in "gather", "allgather":
        yield method, [ones(2)], new(n, 2)
        yield method, [ones(2)], [new(2) for _ in range(n)]
        yield method + "v", [ones(2)], new(2 * n)
    for method in "scatter", "reduce_scatter":
        yield method, [ones(n, 2)], new(2)
    yield "alltoall", [ones(n, 2)], new(n, 2)
    yield "scatterv", [ones(2 * n)], new(2)
    yield "alltoallv", [[ones(2)] * n], [new(2) for _ in range(n)]
    for method in "allreduce_many", "broadcast_many":
        yield method, [[ones(2), ones(3)]], [new(2), new(3)]
        yield method, [{"a": ones(2)}], {"a": new(2)}
    yield "sendrecv", [ones(2), after, before], new(2)
    yield "sendrecv", [None, None, None], new(2)


def versions(tree):
    tree = list(tree.values()) if isinstance(tree, dict) else tree
    tensors = tree if isinstance(tree, list) else [tree]
    return [tensor._version for tensor in tensors if isinstance(tensor, torch.Tensor)]


@pytest.mark.parametrize("new", [ones, strided, parameter])
@pytest.mark.parametrize("prefix", ["", "i"])
def test_each_out_that_is_written_and_no_input(world, new, prefix):
    for method, arguments, out in calls(world, new):
        result = getattr(world, prefix + method)(*arguments, out=out)
        is_written = (result.wait() if prefix else result) is not None
        assert {version > 0 for version in versions(out)} == {is_written}, method
        assert arguments[0] is out or not any(versions(arguments[0])), method


@pytest.mark.parametrize("new", [ones, strided])
def test_a_root_that_broadcasts_in_place_writes_nothing(world, new):
    alone, entries = new(2), {"a": new(2)}
    world.broadcast(alone, out=alone)
    world.broadcast_many(entries, out=dict(entries))
    assert {version > 0 for version in versions(alone) + versions(entries)} == {world.rank > 0}


@pytest.mark.parametrize("new", [ones, strided])
def test_a_graph_that_was_built_while_a_receive_was_pending(world, new):
    receiving = world.irecv((world.rank - 1) % world.size, out=(x := new(2)))
    loss = (parameter(2) * x).sum()
    world.barrier()
    world.send(ones(2), (world.rank + 1) % world.size)
    receiving.wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("new", [ones, strided])
def test_inference_tensors_are_written_too(world, new):
    with torch.inference_mode():
        x = new(2)
        world.allreduce(x, out=x)
    assert world.iallreduce(x, out=x).wait().tolist() == [world.size**2] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e5m2])
@pytest.mark.parametrize("async_op", [False, True])
def test_the_torch_backend(world, dtype, async_op):
    def new(*shape):
        return torch.ones(shape).to(dtype)

    n, rank = world.size, world.rank
    outputs = [new(2 * n), [new(2) for _ in range(n)], new(n), new(n), new(2), new(2)]
    operations = [
        (dist.all_gather_single, outputs[0], new(2)),
        (dist.all_gather, outputs[1], new(2)),
        (dist.all_to_all_single, outputs[2], new(n)),
        (dist.all_to_all_single, outputs[3], new(n), [1] * n, [1] * n),
        (dist.scatter, outputs[4], None if rank else [new(2)] * n, 0),
        (dist.broadcast, outputs[5], 0),
    ]
    if dtype is torch.float32:
        operations += [(dist.all_reduce, new(2)), (dist.reduce_scatter_single, new(1), new(n))]
    mpicoll.torch.init_process_group(world)
    try:
        for operation, out, *others in operations:
            before = versions(out)
            if work := operation(out, *others, async_op=async_op):
                work.wait()
            is_written = operation is not dist.broadcast or rank > 0
            changes = {a > b for a, b in zip(versions(out), before, strict=True)}
            assert changes == {is_written}, operation
    finally:
        dist.destroy_process_group()
